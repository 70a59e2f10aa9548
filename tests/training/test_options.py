"""Label smoothing, ignored labels, `lr_scale`, `load_state` and `minimize`."""

import copy

import numpy as np
import parts
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, assert_same_state

import cynn
from cynn.testing import check_gradients

X, Y = parts.blobs()


@given(st.sampled_from([0, 0.1, 1]), st.sampled_from([None, -100, 2]), st.integers(1, 3), st.data())
def test_cross_entropy_options_match_pytorch(smoothing, ignore_index, threads, data):
    torch = pytest.importorskip("torch")
    cynn.set_num_threads(threads)
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    rows, steps = data.draw(st.sampled_from([(3, 1), (5, 7), (700, 40)]))
    x, labels = rng.normal(size=(rows, steps, 4)), rng.integers(6, size=(rows, steps))
    labels[0, 0] = 0
    if ignore_index is not None:
        labels[1:][rng.random((rows - 1, steps)) < np.linspace(0, 1, rows - 1)[:, None]] = (
            ignore_index
        )
    layer = cynn.Linear(4, 6).astype(np.float64)
    weight = torch.tensor(layer.weight, requires_grad=True)
    logits = torch.tensor(x) @ weight.T
    logits.retain_grad()
    expected = torch.nn.functional.cross_entropy(
        logits.transpose(1, 2),
        torch.tensor(labels),
        label_smoothing=smoothing,
        ignore_index=-1 if ignore_index is None else ignore_index,
    )
    expected.backward()

    loss = cynn.CrossEntropy(label_smoothing=smoothing, ignore_index=ignore_index)
    value, gradient = loss.compute(layer.predict(x), labels)
    assert_close(gradient / rows, logits.grad.numpy(), 1e-10)
    trainer = cynn.Trainer(layer, loss, cynn.SGD(1))
    values = value, trainer.evaluate(x, labels)["loss"], trainer.step(x, labels)
    assert values == pytest.approx([expected.item()] * 3, 1e-10)
    assert_close(layer.weight, (weight - weight.grad).detach().numpy(), 1e-10)


def test_label_smoothing_of_probabilities(rng):
    loss, logits, y = (
        cynn.CrossEntropy(label_smoothing=0.2),
        rng.normal(size=(5, 4)),
        np.eye(4)[Y[:5]],
    )
    assert loss(logits, y) == pytest.approx(cynn.CrossEntropy()(logits, 0.8 * y + 0.05))
    check_gradients(loss, logits, y)


def test_a_batch_of_ignored_labels_changes_nothing():
    trainer = cynn.Trainer(parts.mlp(), cynn.CrossEntropy(ignore_index=-1), cynn.SGD(1))
    before = copy.deepcopy(trainer.network)
    assert trainer.step(X, np.full(90, -1)) == 0
    assert_same_state(trainer.network, before)
    with pytest.raises(ValueError, match=r"y\[0\] is -2"):
        trainer.step(X, np.full(90, -2))


@pytest.mark.parametrize(
    "create_optimizer", [lambda lr: cynn.SGD(lr, momentum=0.5), cynn.AdamW, parts.Momentum]
)
@pytest.mark.parametrize("by_hand", [False, True])
def test_lr_scale_multiplies_the_learning_rate(create_optimizer, by_hand, tmp_path):
    original = cynn.Sequential(cynn.Sequential(cynn.Linear(4, 8), cynn.Tanh()), cynn.Linear(8, 3))

    def train(network, lr):
        if by_hand:
            network.backward(X, cynn.CrossEntropy().gradient(network.forward(X), Y))
            network.update(create_optimizer(lr))
        else:
            cynn.Trainer(network, cynn.CrossEntropy(), create_optimizer(lr)).step(X, Y)
        return network

    slow, fast = (train(copy.deepcopy(original), lr) for lr in (0.025, 0.1))
    original[0].lr_scale = 0.25
    cynn.save(original, tmp_path / "network")
    mixed = train(cynn.load(tmp_path / "network"), 0.1)
    assert_same_state(mixed[0], slow[0])
    assert_same_state(mixed[1], fast[1])


def test_load_state_is_all_or_nothing():
    source, target = parts.mlp(cynn.BatchNorm(8)), parts.mlp(cynn.BatchNorm(8))
    before, state = copy.deepcopy(target), source.state()
    for invalid, message in [
        ({name: state[name] for name in list(state)[:-1]}, r"lacks \['2.bias'\]"),
        (state | {"3.bias": 0}, r"unexpected names \['3.bias'\]"),
        (state | {"2.bias": np.ones(4)}, r"'2.bias' has shape \(4,\), expected \(3,\)"),
        (state | {"2.bias": np.full(3, 1e300)}, "float32 range"),
    ]:
        with pytest.raises(ValueError, match=message):
            target.load_state(invalid)
        assert_same_state(target, before)
    target.load_state(state)
    assert_same_state(target, source)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-7)])
def test_minimize_finds_the_weighted_least_squares_solution(dtype, tolerance, rng):
    pytest.importorskip("scipy")
    x, y, weights = rng.normal(size=(200, 3)), rng.normal(size=200), rng.random(200)
    layer = cynn.Linear(3, 1).astype(dtype)
    trainer = cynn.Trainer(layer, cynn.MeanSquaredError(), cynn.Adam())
    result = trainer.minimize(x, y, max_iterations=100, sample_weight=weights)
    root = weights**0.5
    expected = np.linalg.lstsq(np.c_[x, np.ones(200)] * root[:, None], y * root)[0]
    np.testing.assert_allclose(np.r_[layer.weight[0], layer.bias], expected, atol=10 * tolerance)
    assert result.loss == pytest.approx(trainer.evaluate(x, y, sample_weight=weights)["loss"], 1e-5)


def test_minimize_sets_running_statistics_and_skips_untrainable_layers():
    pytest.importorskip("scipy")
    network = parts.mlp(cynn.BatchNorm(8), cynn.Tanh())
    network[0].trainable, before = False, copy.deepcopy(network[0])
    trainer = cynn.Trainer(network, cynn.CrossEntropy(), cynn.Adam())
    result = trainer.minimize(X, Y, max_iterations=5)
    assert_same_state(network[0], before)
    assert trainer.evaluate(X, Y)["loss"] == pytest.approx(result.loss, 1e-3)
    with pytest.raises(ValueError, match="Dropout"):
        parts.trainer().minimize(X, Y)


@pytest.mark.parametrize("momentum", [0.9, 0.9999])
def test_minimize_leaves_the_statistics_of_its_data(momentum, rng):
    pytest.importorskip("scipy")
    net = cynn.Sequential(cynn.BatchNorm(1, momentum=momentum), cynn.Linear(1, 1))
    x = rng.normal(100, 1, (64, 1))
    cynn.Trainer(net, cynn.MeanSquaredError(), cynn.Adam()).minimize(x, x - 100)
    assert net[0].running_mean == pytest.approx(x.mean(0))
    assert net.predict(x) == pytest.approx(x - 100, abs=1e-3)
