import tracemalloc

import numpy as np
import parts
import pytest
from parts import fit

import cynn

X, Y = parts.blobs()


def create_identity_trainer(loss=None, *last_layers):
    linear = cynn.Linear(1, 1)
    linear.weight, linear.bias = 1, 0
    network = cynn.Sequential(linear, *last_layers)
    return cynn.Trainer(network, loss or cynn.MeanSquaredError(), cynn.SGD(0))


class SquaredError(cynn.Loss):
    def _forward(self, prediction, y):
        return ((prediction - y.reshape(prediction.shape)) ** 2).reshape(len(y), -1).mean(1)

    def _backward(self, prediction, y):
        return 2 * (prediction - y.reshape(prediction.shape))


def test_y_true_gets_the_targets():
    metrics = {
        "first": lambda y_true, y_pred: y_true.sum() - y_pred.sum(),
        "second": lambda y_pred, y_true: y_true.sum() - y_pred.sum(),
        "keyword": lambda y_pred, *, y_true: y_true.sum() - y_pred.sum(),
        "unnamed": lambda prediction, y: y.sum() - prediction.sum(),
    }
    results = create_identity_trainer().evaluate([[1], [2]], [5, 5], metrics=metrics)
    assert [results[name] for name in metrics] == [7] * 4


@pytest.mark.parametrize("weights", [None, [1, 2, 0, 5]])
def test_scikit_learn_metrics(weights):
    r2_score = pytest.importorskip("sklearn.metrics").r2_score
    x, y = [[0.5], [1], [1.5], [2]], [0, 1, 2, 4]
    results = create_identity_trainer().evaluate(x, y, metrics=r2_score, sample_weight=weights)
    assert results["r2_score"] == pytest.approx(r2_score(y, x, sample_weight=weights))


def test_built_in_metrics_are_weighted():
    trainer, x, y = create_identity_trainer(), [[1], [100]], [0, 0]
    metrics = ["mse", "mae", "rmse"]
    assert trainer.evaluate(x, y, metrics=metrics, sample_weight=[1, 0]) == dict.fromkeys(
        ["loss", *metrics], 1
    )
    results = trainer.evaluate([[1], [0]], [1, 1], metrics="accuracy", sample_weight=[3, 1])
    assert results["accuracy"] == 0.75
    assert fit(trainer, x, y, metrics="mse", sample_weight=[1, 0])["mse"] == [1]
    assert fit(trainer, x, y, metrics="mse", validation=(x, y, [1, 0]))["val_mse"] == [1]
    assert fit(trainer, x, y, metrics="mse", validation=[(x, y, [1, 0])])["val_mse"] == [1]


def test_a_validation_fraction_keeps_its_weights():
    y = np.arange(50) % 2
    history = fit(
        create_identity_trainer(), np.zeros((50, 1)), y, validation=0.5, metrics="mae",
        sample_weight=1 - y,
    )  # fmt: skip
    assert history["val_mae"] == [0]


def test_class_weights_do_not_change_metrics():
    trainer = parts.trainer()
    history = fit(trainer, metrics="accuracy", class_weight=[1, 1, 9])
    assert history["accuracy"] == [np.mean(trainer.network.predict(X).argmax(1) == Y)]


@pytest.mark.parametrize("loss", [SquaredError(), cynn.Poisson()])
@pytest.mark.parametrize("shape", [(2, 1), (2, 3, 1)])
def test_accuracy_refuses_to_guess_a_threshold(loss, shape):
    trainer = create_identity_trainer(loss)
    for method in trainer.fit, trainer.evaluate:
        with pytest.raises(ValueError, match=r"logit.*probability"):
            method(np.ones(shape), np.ones(shape), metrics="accuracy")
    assert trainer.steps == 0


@pytest.mark.parametrize("target_shape", [(2, 2), (2, 2, 1)])
def test_a_final_sigmoid_determines_the_threshold(target_shape):
    x, y = np.reshape([0.2, -0.2, 3, -3], (2, 2, 1)), np.reshape([1, 0, 1, 1], target_shape)
    trainer = create_identity_trainer(SquaredError(), cynn.Sigmoid())
    assert trainer.evaluate(x, y, metrics="accuracy")["accuracy"] == 0.75


def test_a_dict_renames_built_in_metrics():
    history = fit(parts.trainer(), validation=0.2, metrics={"acc": "accuracy"})
    assert list(history) == ["loss", "val_loss", "val_acc", "lr"]


@pytest.mark.parametrize("metrics", [{"acc": "acuracy"}, {"acc": 3}, "mae", {"loss": "accuracy"}])
def test_invalid_metrics_raise_before_training(metrics):
    trainer = parts.trainer()
    with pytest.raises(ValueError, match=r"metric|mae"):
        fit(trainer, metrics=metrics)
    assert trainer.steps == 0


def test_evaluate_holds_one_block_of_outputs(rng):
    row_count, class_count = 4000, 4000
    trainer = parts.trainer(cynn.Linear(4, class_count))
    x = rng.normal(size=(row_count, 4)).astype(np.float32)
    y = np.concatenate([trainer.network.predict(block).argmax(1) for block in np.split(x, 20)])
    y[-1000:] = (y[-1000:] + 1) % class_count
    tracemalloc.start()
    try:
        accuracy = trainer.evaluate(x, y, metrics="accuracy")["accuracy"]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert accuracy == 0.75 and peak_bytes < 4 * row_count * class_count / 2
