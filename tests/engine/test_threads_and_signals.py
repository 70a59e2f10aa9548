"""Threads, forks and signals."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import parts
import pytest
import threadpoolctl
from reference import assert_same_state

import cynn

requires_openmp = pytest.mark.skipif(not cynn.build_info()["openmp"], reason="built without OpenMP")


def build_wide_network():
    return cynn.Sequential(
        cynn.Linear(4, 300),
        cynn.BatchNorm(300),
        cynn.Tanh(),
        cynn.Linear(300, 300),
        cynn.Linear(300, 3),
    )


@pytest.mark.parametrize(
    "build",
    [
        build_wide_network,
        lambda: build_wide_network().freeze(4),
        lambda: parts.mlp(parts.Dense(8, 8)),
    ],
)
def test_concurrent_predict_matches_serial(build):
    net, batches = build(), [parts.blobs(rows, rows)[0] for rows in (1, 3, 64, 500) * 20]
    serial = list(map(net.predict, batches))
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_equal(list(pool.map(net.predict, batches)), serial)


def test_concurrent_training_raises():
    entered, finish = threading.Event(), threading.Event()

    class BlockingLayer(parts.Dense):
        def _backward(self, x, next_grad):
            entered.set()
            finish.wait(60)
            return super()._backward(x, next_grad)

    trainer, data = parts.trainer(parts.mlp(BlockingLayer(8, 8))), parts.blobs()
    head = parts.trainer(trainer.network[:1])
    with ThreadPoolExecutor() as pool:
        first = pool.submit(trainer.step, *data)
        entered.wait(60)
        for call in trainer.step, head.step, lambda x, _: trainer.network.forward(x):
            with pytest.raises(RuntimeError, match="already being trained"):
                call(*data)
        finish.set()
        first.result()
    assert trainer.steps == 1


@pytest.mark.parametrize("threads", [2, 5])
def test_training_is_bitwise_deterministic(threads):
    cynn.set_num_threads(threads)
    first = parts.trainer(build_wide_network())
    second = copy.deepcopy(first)
    for trainer in first, second:
        trainer.fit(*parts.blobs(999), epochs=3, batch_size=200, verbose=False)
    assert_same_state(first.network, second.network)


@requires_openmp
def test_thread_limits(python):
    cynn.set_num_threads(3)
    assert cynn.get_num_threads() == 3
    with threadpoolctl.threadpool_limits(1):
        assert cynn.get_num_threads() == 1
    assert python("import cynn; print(cynn.get_num_threads())", OMP_NUM_THREADS="1") == "1\n"


def test_forked_child_does_not_deadlock(python):
    code = """
        import os, signal, cynn, numpy as np
        cynn.set_num_threads(2)
        net, x = cynn.Linear(500, 500), np.ones((200, 500))
        trainer = cynn.Trainer(net, cynn.Huber(), cynn.Adam())
        trainer.step(x, x)
        expected = net.predict(x)
        if os.fork() == 0:
            signal.alarm(120)
            same = np.array_equal(net.predict(x), expected)
            trainer.step(x, x)
            os._exit(not same)
        print(os.wait()[1])
    """
    assert python(code) == "0\n"


def test_trainer_is_usable_after_sigint(python):
    code = """
        import os, signal, threading, numpy as np, parts
        signal.signal(signal.SIGINT, signal.default_int_handler)
        trainer, (x, y) = parts.trainer(), parts.blobs(3000)
        timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT])
        start = lambda trainer, history: timer.start() if trainer.epochs == 1 else None
        try:
            trainer.fit(x, y, epochs=10**9, callbacks=start, verbose=False)
        except KeyboardInterrupt:
            print(trainer.step(x, y) < 1)
    """
    assert python(code) == "True\n"
