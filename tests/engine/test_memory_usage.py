"""Memory allocated by training and prediction."""

import gc
import tracemalloc
import weakref

import numpy as np
import parts
import pytest

import cynn
from cynn.testing import check_gradients

USES = {
    "forward": lambda net, x: net.forward(x),
    "backward": lambda net, x: net.backward(x, net.forward(x)),
    "inner results": lambda net, x: (net.backward(x, net.forward(x)), net[0].out, net[1].grad),
    "output as input": lambda net, x: net.forward(net.predict(x)),
    "fit": lambda net, x: parts.fit(parts.trainer(net, cynn.MeanSquaredError()), x, x),
    "check_gradients": check_gradients,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("create_last_layer", [cynn.Softmax, lambda: parts.Dense(4, 4)])
def test_used_network_is_freed_while_its_results_live(use, create_last_layer, rng):
    network = cynn.Sequential(cynn.Linear(4, 4), cynn.Tanh(), create_last_layer())
    results = USES[use](network, rng.normal(size=(5, 4)).astype(np.float32))
    references = [weakref.ref(layer) for layer in (network, *network)]
    del network
    gc.collect()
    assert [reference() for reference in references] == [None] * 4, results


def test_steps_do_not_leak_memory():
    trainer, (x, y) = parts.trainer(), parts.blobs(70)

    def measure_memory_after(steps):
        for step in range(steps):
            trainer.step(x[: 2 + step % 68], y[: 2 + step % 68])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        start = measure_memory_after(1000)
        assert measure_memory_after(100_000) - start < 20_000
    finally:
        tracemalloc.stop()


def test_fit_and_predict_do_not_copy_the_dataset():
    x, y = np.zeros((20_000, 1000), np.uint8), np.zeros(20_000, int)
    trainer = parts.trainer(parts.mlp(inputs=1000))
    tracemalloc.start()
    trainer.fit(x, y, validation=0.3, metrics="accuracy", verbose=False)
    trainer.network.predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes  # a float32 copy would take four times that
