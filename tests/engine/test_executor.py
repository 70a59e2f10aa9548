"""The plan cache, and calls from several threads."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import parts
import pytest

import cynn
from cynn.graph import planner

X, Y = parts.blobs()


@pytest.fixture
def plans(monkeypatch):
    """The list of the plans that have been built."""
    built, build = [], planner._Planner.build
    monkeypatch.setattr(planner._Planner, "build", lambda self: built.append(0) or build(self))
    return built


def test_many_lengths_are_planned_once(plans):
    network = cynn.Sequential(cynn.Conv1d(2, 4, 3), cynn.ReLU(), cynn.GlobalAvgPool())
    trainer = cynn.Trainer(network, cynn.CrossEntropy(), cynn.Adam())
    for _ in range(2):
        for length in range(3, 259):
            network.predict(np.ones((2, length, 2)))
            trainer.step(np.ones((2, length, 2)), [0, 1])
    assert len(plans) == 2 * 256


def test_toggling_trainable_reuses_plans_and_spares_other_trainers(plans):
    trainer, other = parts.trainer(), parts.trainer()
    for trainable in [True, False] * 3:
        trainer.network[0].trainable, weight = trainable, trainer.network[0].weight.copy()
        trainer.step(X, Y)
        other.step(X, Y)
        assert (trainer.network[0].weight != weight).any() == trainable
    assert len(plans) == 3


def test_the_least_recently_used_plan_is_evicted(plans, reused_buffers):
    layer = cynn.ReLU()
    network = cynn.Sequential(layer, cynn.Tanh())
    batches = [
        np.ones((1, 2**21 + index), np.float32) for index in range(12)
    ]  # 16 MB and more each
    for batch in batches:
        network.forward(batch)
        network.forward(batches[0])
    assert len(plans) == 12 and network._runtime.executor.nbytes <= 128 << 20
    network.forward(batches[1])
    assert len(plans) == 13


def test_plans_that_share_a_workspace_do_not_disturb_each_other(rng):
    network = cynn.Sequential(cynn.Conv1d(2, 8, 3), cynn.BatchNorm(8), cynn.MaxPool1d())
    batches = [rng.normal(size=(rows, length, 2)) for rows, length in [(1, 9), (50, 400), (7, 30)]]
    expected = [network.astype(np.float32).predict(batch) for batch in batches]
    for index in 0, 1, 0, 2, 1, 2:
        np.testing.assert_array_equal(network.predict(batches[index]), expected[index])


def test_an_inner_layer_runs_backward_after_its_container(rng):
    network = parts.mlp(cynn.Dropout(0.5), cynn.Residual(cynn.BatchNorm(8)), cynn.Tanh())
    reference, next_grad = network.astype(np.float32), rng.normal(size=(90, 3))
    reference.forward(X)
    expected = reference.backward(X, next_grad)
    network.forward(X)
    for layer, x in reversed(
        list(zip(network, [X, *(inner.out for inner in network)], strict=False))
    ):
        next_grad = layer.backward(x, next_grad)
    np.testing.assert_array_equal(next_grad, expected)
    np.testing.assert_equal(network.gradients(), reference.gradients())
    with pytest.raises(ValueError, match="last forward"):
        network[2].backward(network[0].out, network[2].out)


def test_results_outlive_later_calls():
    network = cynn.Sequential(cynn.Flatten(), parts.mlp(cynn.Tanh()), cynn.Flatten())
    x, next_grad = X.copy(), np.ones((90, 3), np.float32)
    network.forward(x)
    network.backward(x, next_grad)
    hidden, expected = network[1][0].out, network[1][0].predict(X)
    x[...] = next_grad[...] = 0
    np.testing.assert_array_equal(network[0].out, X)
    network.forward(2 * X)
    np.testing.assert_array_equal(hidden, expected)
    np.testing.assert_array_equal(network[2].grad, 1)
    np.testing.assert_allclose(network[1][2].grad, np.ones((90, 3)) @ network[1][2].weight, 1e-5)


def test_threads_with_mixed_batch_sizes_get_results_or_the_documented_error():
    """On a free-threaded Python, an unguarded cache crashes the process here."""
    trainer, loss = (
        cynn.Trainer(parts.mlp(cynn.Tanh()), cynn.CrossEntropy(), cynn.SGD(0)),
        cynn.Huber(),
    )
    network, frozen = trainer.network, trainer.network.freeze(4)
    expected = network.predict(X)

    def run_calls(seed):
        for rows in np.random.default_rng(seed).integers(1, 90, 300):
            x, y = X[:rows], Y[:rows]
            mean = trainer.loss(expected[:rows], y)
            assert loss(x, x) == 0 and frozen.jacobian(x).shape == (rows, 3, 4)
            np.testing.assert_allclose(network.predict(x), expected[:rows], atol=1e-5)
            if rows % 8 == 0:
                assert trainer.evaluate(x, y)["loss"] == pytest.approx(mean, 1e-4)
            with contextlib.suppress(RuntimeError):
                assert trainer.step(x, y) == pytest.approx(mean, 1e-4)
            with contextlib.suppress(RuntimeError):
                network.forward(x)
                network.update(trainer.optimizer)
                assert network[0].out.shape[1] == 8

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_calls, range(4)))
