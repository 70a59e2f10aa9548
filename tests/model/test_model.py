"""`Input`, `Model` and the `Tensor` operators, through each interface."""

import copy
import pickle

import numpy as np
import parts
import pytest
from reference import assert_close, assert_same_state

import cynn
from cynn.testing import check_gradients

X, LABELS = parts.blobs()
RETURNS = X.sum(1)
TARGETS = {"action": LABELS, "value": RETURNS}


def create_two_heads():
    observation = cynn.Input(4, name="observation")
    hidden = cynn.Tanh()(cynn.Linear(4, 16)(observation))
    heads = {
        "action": cynn.Softmax()(cynn.Linear(16, 3)(hidden)),
        "value": cynn.Linear(16, 1)(hidden),
    }
    return cynn.Model(observation, heads)


def create_trainer(**options):
    losses = {"value": cynn.MeanSquaredError(), "action": cynn.CrossEntropy()}
    return cynn.Trainer(create_two_heads(), losses, cynn.Adam(0.02), **options)


def test_the_loss_is_the_weighted_sum():
    trainer = create_trainer(loss_weights={"value": 0.5})
    out = trainer.network.predict(X)
    expected = -np.log(out["action"][np.arange(90), LABELS]).mean()
    expected += 0.5 * np.square(out["value"][:, 0] - RETURNS).mean()
    assert trainer.evaluate(X, TARGETS)["loss"] == pytest.approx(expected, 1e-5)
    assert trainer.step(X, TARGETS) == pytest.approx(expected, 1e-5)


def test_fit_with_metrics_for_each_output_resumes_with_the_same_bits(tmp_path):
    trainer = create_trainer(loss_weights={"value": 0.5})
    options = {"metrics": {"action": "accuracy", "value": ["mae"]}, "validation": 0.2}
    history = parts.fit(trainer, X, TARGETS, epochs=40, **options)
    assert history["val_action_accuracy"][-1] > 0.85 and history["val_value_mae"][-1] < 0.5
    cynn.save(trainer, tmp_path / "trainer")
    copies = cynn.load(tmp_path / "trainer"), pickle.loads(pickle.dumps(trainer))
    expected = parts.fit(trainer, X, TARGETS, **options)
    for resumed in copies:
        assert parts.fit(resumed, X, TARGETS, **options) == expected


def test_batches_and_transform_keep_the_structure():
    def transform(x, y, rng):
        assert list(y) == ["action", "value"]
        return x, y

    trainer = create_trainer()
    reference = copy.deepcopy(trainer)
    trainer.fit([(X, TARGETS)], transform=transform, verbose=False)
    reference.step(X, TARGETS)
    assert_same_state(trainer.network, reference.network)


def test_an_output_without_a_loss_is_not_trained():
    model = create_two_heads()
    before = copy.deepcopy(model)
    cynn.Trainer(model, {"value": cynn.Huber()}, cynn.AdamW()).step(X, {"value": RETURNS})
    assert_same_state(model.layers[2], before.layers[2])
    assert (model.layers[0].weight != before.layers[0].weight).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.step(X, LABELS), r"y must be a dict with the keys \['action', 'value'\]"),
        (lambda t: t.step(X, TARGETS | {"value": RETURNS[:5]}), "same number of rows"),
        (lambda t: t.fit(X, TARGETS | {"value": RETURNS * np.nan}), r"y\['value'\]\[0\]"),
        (lambda t: t.network.predict(X[:, :3]), r"observation.*\(4,\).*\(3,\)"),
        (lambda t: cynn.Trainer(t.network, {"reward": cynn.Huber()}, cynn.Adam()), "reward"),
    ],
)
def test_wrong_structures_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(create_trainer())


def test_models_nest_and_chain_by_key():
    action, value = cynn.Input(3), cynn.Input(1)
    tail = cynn.Model({"value": value, "action": action}, action * value)
    trunk = create_two_heads()
    out, x = trunk.predict(X), cynn.Input(4)
    for network in cynn.Sequential(trunk, tail), cynn.Model(x, tail(trunk(x))):
        assert_close(network.predict(X), out["action"] * out["value"], 1e-6)


def test_each_layer_has_its_own_out_and_grad():
    x, shared = cynn.Input(4), cynn.Linear(4, 4)
    left, right = cynn.Tanh(), cynn.Sigmoid()
    hidden = shared(shared(x))
    model = cynn.Model(x, left(hidden) + 2 * right(hidden))
    model.backward(X, np.ones_like(model.forward(X)))
    assert_close(left.out, np.tanh(shared.out), 1e-6)
    assert_close(right.grad, 2 * right.out * (1 - right.out), 1e-6)
    assert list(model.parameters()) == ["0.weight", "0.bias"]


class Square(cynn.Layer):
    def _forward(self, x):
        self.x = x
        return x * x

    def _backward(self, x, next_grad):
        return 2 * self.x * next_grad


def test_a_shared_python_layer_keeps_what_each_call_saved():
    x, square = cynn.Input(4), Square()
    check_gradients(cynn.Model(x, square(np.sin(square(x)))), X[:3])


def test_shared_and_copied_dropout_layers_have_independent_masks():
    x, dropout, ones = cynn.Input(500), cynn.Dropout(0.5), np.ones((400, 500))
    copies = cynn.Sequential(*(copy.deepcopy(cynn.Sequential(dropout)) for _ in range(3)))
    for network in copies, cynn.Model(x, dropout(dropout(dropout(x)))):
        assert network.forward(ones).mean() == pytest.approx(1, abs=0.03)


def test_a_shared_batch_norm_updates_its_statistics_for_each_call():
    x, norm, reference = cynn.Input(4), cynn.BatchNorm(4), cynn.BatchNorm(4)
    cynn.Model(x, norm(x) + norm(2 * x)).forward(X)
    for batch in X, 2 * X:
        reference.forward(batch)
    assert_same_state(norm, reference)


def test_open_axes():
    x = cynn.Input((None, None, 2))
    pooled = cynn.MaxPool2d(2)(cynn.Conv2d(2, 3, 3)(x))
    means = pooled.mean((1, 2))
    assert (pooled.shape, means.shape) == ((None, None, None, 3), (None, 3))
    model = cynn.Model(x, means)
    frozen = pickle.loads(pickle.dumps(model.freeze()))
    assert (frozen.sample_shape, frozen.output_shape) == ((None, None, 2), (3,))
    for shape in (2, 5, 9, 2), (3, 30, 4, 2), (11, 7, 2):
        images = np.random.default_rng(0).normal(size=shape)
        assert_close(frozen.predict(images), model.predict(images), 1e-5)


@pytest.mark.parametrize(
    "operator",
    [
        lambda x: x[0], lambda x: x[:2], lambda x: x[None], lambda x: x[::-1], lambda x: x[[0, 1]],
        lambda x: x[..., 0, 0, 0], lambda x: x[:, [0], None, [1]], lambda x: x.sum(),
        lambda x: x.mean(0), lambda x: x.sum((0, 1)), lambda x: x.transpose(1, 0, 2),
        lambda x: x.transpose(), lambda x: x.reshape(2, -1), lambda x: x + x[:, 0],
        lambda x: x + np.ones((2, 3, 4)), lambda x: cynn.concatenate([x, x], 0),
    ],
)  # fmt: skip
def test_whatever_would_mix_rows_is_refused(operator):
    with pytest.raises(ValueError, match="mix"):
        operator(cynn.Input((3, 4)))


@pytest.mark.parametrize(
    "operator",
    [
        lambda x: x[..., 1], lambda x: x[:, 1, -1], lambda x: x[:, None, ..., ::-2],
        lambda x: x[:, [0, 2], [1, 1]], lambda x: x[:, :, np.array([True, False, True, True])],
        lambda x: x[:, :, None] - x[:, None], lambda x: np.arange(4) - x,
        lambda x: x[:, :1] / np.ones((3, 1)),
        lambda x: np.sum(x, axis=(1, 2)), lambda x: np.mean(x, axis=-1, keepdims=True),
        lambda x: x.reshape(x.shape[0], -1), lambda x: x.clip(np.zeros(4), 1),
        lambda x: np.square(x) ** 0.5,
        lambda x: np.clip(x, None, 0.5), lambda x: abs(x) ** x,
        lambda x: np.float32(2) * np.tanh(x),
    ],
)  # fmt: skip
def test_operators_follow_numpy(operator, rng):
    x, batch = cynn.Input((3, 4)), rng.normal(size=(5, 3, 4))
    assert_close(
        cynn.Model(x, operator(x)).astype(np.float64).predict(batch), operator(batch), 1e-12
    )


def test_backward_of_a_constant_minus_a_tensor():
    x, ones = cynn.Input(32), np.ones((2, 32))
    model = cynn.Model(x, np.arange(32) - x)
    model.forward(ones)
    assert np.array_equal(model.backward(ones, ones), -ones)


def test_construction_errors():
    x, other, layer = cynn.Input(4), cynn.Input(4, name="other"), cynn.ReLU()
    with pytest.raises(TypeError, match="predict or forward"):
        layer(X)
    with pytest.raises(ValueError, match="Input 'other'"):
        cynn.Model(x, x + other)
    with pytest.raises(ValueError, match="Model"):
        cynn.Sequential(layer, layer)
    with pytest.raises(ValueError, match=r"\(None, 4\) and \(None, 2\)"):
        x * other[:, :2]


def test_a_shape_error_names_the_path_and_both_shapes():
    network = cynn.Sequential(cynn.ReLU(), cynn.Residual(parts.mlp(cynn.Linear(5, 8))))
    with pytest.raises(ValueError, match=r'layer "1\.body\.1": linear 5 -> 8 expects 5 .*\(8,\)'):
        network.predict(X)


@pytest.mark.parametrize(
    "layer", [cynn.BatchNorm(4), cynn.Dropout(), cynn.Conv1d(4, 2, 1), cynn.MaxPool1d(), Square()]
)
def test_gradient_refuses_a_layer_by_name(layer):
    x = cynn.Input((2, 4))
    with pytest.raises(ValueError, match=type(layer).__name__):
        cynn.gradient(cynn.Sequential(cynn.Tanh(), layer)(x), x)


def test_gradient_with_respect_to_an_inner_tensor():
    x = cynn.Input(4)
    inner = cynn.Identity()(x)
    model = cynn.Model(x, cynn.gradient(inner * inner * x, inner))
    assert_close(model.predict(X), 2 * X * X, 1e-6)
    with pytest.raises(ValueError, match="not computed from"):
        cynn.gradient(x, inner)


def test_gradient_shares_common_nodes_and_drops_unused_ones():
    x = cynn.Input(4)
    energy = parts.mlp(cynn.Tanh(), outputs=1)(x)
    once, twice = (
        cynn.Model(x, [cynn.gradient(energy, x) for _ in range(count)]).freeze()._snapshot
        for count in (1, 2)
    )
    operations = [node.operation for node in once.trace(((4,),)).nodes]
    assert len(twice.trace(((4,),)).nodes) == len(operations)
    assert not any(isinstance(operation, cynn.Tanh) for operation in operations)


def test_summary_marks_shared_and_untrainable_layers():
    x, shared, head = cynn.Input(4), cynn.Linear(4, 4), cynn.Sequential(cynn.Linear(4, 1))
    head.trainable = False
    summary = cynn.Model(x, head(shared(shared(x)))).summary()
    assert (summary.parameters, summary.trainable_parameters, summary.flops) == (25, 20, 72)
    assert [(line.parameters, line.note) for line in summary.lines] == [
        (25, ""), (20, ""), (20, "shared"), (5, "not trainable"), (5, "not trainable"),
    ]  # fmt: skip


class Siamese(cynn.Model):
    def __init__(self, width):
        self.encoder = cynn.Linear(4, width)
        a, b = cynn.Input(4), cynn.Input(4)
        super().__init__([a, b], ((self.encoder(a) - self.encoder(b)) ** 2).sum(1))


def test_a_subclass_is_copied_and_saved(tmp_path):
    model, x = Siamese(3), [X, X[::-1]]
    cynn.save(model, tmp_path / "model")
    for duplicate in copy.deepcopy(model), cynn.load(tmp_path / "model", [Siamese]):
        assert duplicate.encoder is duplicate.layers[0]
        np.testing.assert_array_equal(duplicate.predict(x), model.predict(x))


@pytest.mark.parametrize("batch_count", [None, 1, 2, 3, 4])
def test_validation_with_several_inputs_and_outputs(batch_count, rng):
    a, b = cynn.Input(2), cynn.Input(2)
    model = cynn.Model([a, b], [cynn.Linear(2, 2)(a + b), cynn.Linear(2, 2)(a - b)])
    x, y = tuple(rng.normal(size=(2, 8, 2))), tuple(rng.normal(size=(2, 8, 2)))
    trainer = cynn.Trainer(model, cynn.MeanSquaredError(), cynn.Adam())
    validation = [(x, y)] * batch_count if batch_count else (x, y)
    history = trainer.fit(x, y, validation=validation, verbose=False)
    assert history["val_loss"] == pytest.approx([trainer.evaluate(x, y)["loss"]])


def test_a_table_that_feeds_several_inputs_is_checked_for_row_order(rng):
    pandas = pytest.importorskip("pandas")
    a, b = cynn.Input(()), cynn.Input(())
    model = cynn.Model({"a": a, "b": b}, cynn.Linear(1, 1)((a + b)[:, None]))
    table = pandas.DataFrame(rng.random((8, 2)), columns=["a", "b"])
    with pytest.raises(ValueError, match="order"):
        cynn.Trainer(model, cynn.MeanSquaredError(), cynn.Adam()).fit(table, table["a"][::-1])
