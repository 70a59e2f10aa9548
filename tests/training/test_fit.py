import copy
import pickle

import numpy as np
import parts
import pytest
from parts import fit
from reference import assert_same_state

import cynn

X, Y = parts.blobs()


def create_trainer_pair(*arguments, **options):
    first = parts.trainer(*arguments, **options)
    return first, copy.deepcopy(first)


def test_fit_converges_and_records_history(capsys):
    trainer = parts.trainer()
    options = {"validation": parts.blobs(seed=1), "metrics": ["accuracy", lambda p, y: len(y)]}
    history = trainer.fit(X, Y, epochs=20, **options)
    assert list(history) == ["loss", "val_loss", "val_accuracy", "val_<lambda>", "lr"]
    assert history["val_accuracy"][-1] > 0.9 and history["val_<lambda>"] == [90] * 20
    x, y = options["validation"]
    assert history["val_loss"][-1] == pytest.approx(trainer.loss(trainer.network.predict(x), y))
    assert "epoch 20/20: loss=" in capsys.readouterr().err
    fit(trainer)
    assert capsys.readouterr() == ("", "")


def test_metrics_on_one_output():
    trainer = parts.trainer(cynn.Linear(1, 1), cynn.MeanSquaredError())
    trainer.network.weight = 1
    metrics = {"custom": lambda prediction, y: abs(prediction - y).mean()}
    assert trainer.evaluate([[1], [5]], [1, 4], metrics=metrics)["custom"] == 0.5
    assert trainer.evaluate([[0.2], [0.9]], [0, 1], metrics="accuracy")["accuracy"] == 1
    with pytest.raises(ValueError, match="regression"):
        fit(trainer, [[1], [5]], [1, 4], metrics="accuracy")
    assert trainer.steps == 0


def test_history_plot():
    pytest.importorskip("matplotlib").use("agg")
    figure = fit(parts.trainer(), epochs=3, validation=0.2, metrics="accuracy").plot()
    assert [(a.get_ylabel(), len(a.lines)) for a in figure.axes] == [("loss", 2), ("accuracy", 1)]


def test_fit_matches_step_loop():
    first, second = create_trainer_pair()
    history = fit(first, batch_size=40, shuffle=False)
    losses = [second.step(X[i : i + 40], Y[i : i + 40]) for i in (0, 40, 80)]
    assert history["loss"] == [pytest.approx(np.average(losses, weights=[40, 40, 10]))]
    assert_same_state(first.network, second.network)


def test_transform_receives_each_row_once_per_shuffled_epoch():
    training_rows, x = [], np.repeat(np.arange(90, dtype=np.uint8)[:, None], 2, 1)

    def append_noise(x, y, rng):
        training_rows.append(x[:, 0].copy())
        x += 1
        return np.hstack([x, rng.normal(size=x.shape)]), y

    trainer = parts.trainer()
    fit(trainer, x, Y, transform=append_noise, epochs=2, batch_size=45)
    first, second = np.reshape(training_rows, (2, 90))
    assert sorted(first) == sorted(second) == list(x[:, 0]) != list(first) != list(second)


def test_validation_split_is_stable_across_calls():
    training_rows, validation_rows, trainer = set(), [], parts.trainer(loss=cynn.MeanSquaredError())
    y = np.repeat(np.arange(90.0)[:, None], 3, 1)
    for _ in range(2):
        fit(
            trainer, X, y, validation=0.2,
            metrics=lambda p, y: validation_rows.append(set(y[:, 0])) or 0,
            transform=lambda x, y, rng: training_rows.update(y[:, 0]) or (x, y),
        )  # fmt: skip
    assert (
        validation_rows[0] == validation_rows[1] == set(range(90)) - training_rows
        and len(training_rows) == 72
    )


@pytest.mark.parametrize("exit_reason", ["patience", "epochs", "exception"])
def test_early_stopping_restores_best_epoch_on_any_exit(exit_reason):
    trainer, snapshots = parts.trainer(), []

    def record_snapshot(trainer, history):
        snapshots.append(copy.deepcopy(trainer.network))
        if exit_reason == "exception" and trainer.epochs == 3:
            raise KeyboardInterrupt

    try:
        epochs = 3 if exit_reason == "epochs" else 50
        history = fit(
            trainer,
            epochs=epochs,
            validation=(X, (Y + 1) % 3),
            patience=4,
            callbacks=record_snapshot,
        )
        assert history.best_epoch == 1
    except KeyboardInterrupt:
        assert exit_reason == "exception"
    assert len(snapshots) == (5 if exit_reason == "patience" else 3)
    assert_same_state(trainer.network, snapshots[0])


def test_callback_stops_training():
    assert fit(
        parts.trainer(), epochs=9, callbacks=[lambda t, h: np.equal(t.epochs, 2)]
    ).epochs == [1, 2]


def test_sample_weights_are_normalized_by_dataset_mean():
    first, second = create_trainer_pair(parts.mlp(), optimizer=cynn.SGD(0.1))
    fit(first, X[:4], Y[:4], sample_weight=[0, 0, 7, 7], batch_size=2, shuffle=False)
    second.step(X[2:4], Y[2:4], weights=[2, 2])
    assert_same_state(first.network, second.network)
    for invalid_weights in [0] * 4, [1, -1, 1, 1], [1, np.nan, 1, 1], [1] * 3:
        with pytest.raises(ValueError, match="weight"):
            fit(first, X[:4], Y[:4], sample_weight=invalid_weights)
    assert first.step(X, Y, -np.ones(90)) < 0


@pytest.mark.parametrize("class_weight", [{np.True_: 2, 2.0: 2}, [1, 2, 2], "balanced"])
def test_class_weights_match_sample_weights(class_weight):
    (first, second), y = create_trainer_pair(), np.array([0, 0, 1, 2] * 22)
    fit(first, X[:88], y, class_weight=class_weight)
    fit(second, X[:88], y, sample_weight=1 + (y > 0))
    assert_same_state(first.network, second.network)


def test_schedules():
    cosine = cynn.schedules.cosine(5, warmup=1, final=0.2)
    assert list(map(cosine, [0, 1, 3, 5, 9])) == pytest.approx([0.01, 1, 0.6, 0.2, 0.2])
    assert cynn.schedules.exponential(0.25)(0.5) == cynn.schedules.step(2, 0.5)(3.9) == 0.5
    first, second = create_trainer_pair()
    history = fit(first, epochs=2, batch_size=45, shuffle=False, schedule=lambda epoch: 1 + epoch)
    for step in range(4):
        second.optimizer.lr = 0.01 * (1 + step / 2)
        second.step(X.reshape(2, 45, 4)[step % 2], Y.reshape(2, 45)[step % 2])
    assert_same_state(first.network, second.network)
    assert history["lr"] == [0.01, 0.02] and first.optimizer.lr == 0.01


def test_clip_norm_bounds_global_norm():
    first, second = create_trainer_pair(parts.mlp(), optimizer=cynn.SGD(1), clip_norm=0.5)
    first.step(100 * X, Y)
    pairs = zip(
        *(trainer.network.parameters().values() for trainer in (first, second)), strict=True
    )
    assert sum(((a - b) ** 2).sum() for a, b in pairs) == pytest.approx(0.25, 1e-4)


def test_nontrainable_layers_are_not_updated():
    trainer = parts.trainer(optimizer=cynn.AdamW(0.1))
    fit(trainer)
    before = copy.deepcopy(trainer.network)
    trainer.network[1:2].trainable = False
    fit(trainer)
    trainer.network.forward(X)
    assert_same_state(trainer.network[1], before[1])
    assert (trainer.network[0].weight != before[0].weight).all()
    trainer.network.trainable = False
    with pytest.raises(ValueError, match="no trainable"):
        fit(trainer)


@pytest.mark.parametrize(
    ("head", "loss"),
    [
        (cynn.Softmax, cynn.CrossEntropy),
        (cynn.LogSoftmax, cynn.CrossEntropy),
        (cynn.Sigmoid, cynn.BinaryCrossEntropy),
    ],
)
def test_loss_absorbs_output_activation(head, loss):
    body = parts.mlp()
    network_with_head = cynn.Sequential(
        copy.deepcopy(body), cynn.Sequential(head(), cynn.Identity())
    )
    options = {"validation": 0.3, "metrics": "accuracy", "rng": 0, "epochs": 3}
    first, second = (
        fit(parts.trainer(n, loss()), X, np.eye(3)[Y], **options) for n in (body, network_with_head)
    )
    assert first == second


def test_inverse_standardize_standardizes_targets():
    y, body = X[:, :3] * [1e6, 1, 1e-3] + 5, parts.mlp()
    scale = cynn.Standardize.from_data(y)
    network_with_head = cynn.Sequential(copy.deepcopy(body), scale.inverse())
    first, second = (
        fit(parts.trainer(net, cynn.MeanSquaredError()), X, targets, validation=0.2, rng=0)
        for net, targets in [(body, scale.predict(y)), (network_with_head, y)]
    )
    assert first == second


def save_and_load(trainer, directory):
    cynn.save(trainer, directory / "trainer")
    return cynn.load(directory / "trainer", [parts.Dense, parts.LogLoss, parts.Momentum])


@pytest.mark.parametrize("build", [parts.trainer, parts.python_trainer])
@pytest.mark.parametrize(
    "duplicate",
    [save_and_load, lambda t, _: copy.deepcopy(t), lambda t, _: pickle.loads(pickle.dumps(t))],
)
def test_resumed_run_is_bitwise_identical(build, duplicate, tmp_path):
    options = {"validation": 0.2, "schedule": cynn.schedules.cosine(6)}
    options["transform"] = lambda x, y, rng: (x + rng.normal(size=x.shape), y)
    uninterrupted = build()
    interrupted = copy.deepcopy(uninterrupted)
    fit(uninterrupted, epochs=6, **options)
    fit(interrupted, epochs=3, **options)
    resumed, before = duplicate(interrupted, tmp_path), copy.deepcopy(interrupted.network)
    fit(resumed, epochs=3, **options)
    assert_same_state(resumed.network, uninterrupted.network)
    assert_same_state(interrupted.network, before)
    assert resumed.steps == uninterrupted.steps


def test_checkpoint_resumes_early_stopping(tmp_path):
    uninterrupted, interrupted = create_trainer_pair()
    options = {"validation": (X, (Y + 1) % 3), "patience": 5, "epochs": 50}
    fit(uninterrupted, checkpoint=tmp_path / "uninterrupted", **options)
    assert_same_state(cynn.load(tmp_path / "uninterrupted").network, uninterrupted.network)
    with pytest.raises(ZeroDivisionError):
        crash = lambda trainer, _: 1 / (trainer.epochs - 5)  # noqa: E731
        fit(
            interrupted, checkpoint=tmp_path / "run", checkpoint_every=2, callbacks=crash, **options
        )
    resumed = cynn.load(tmp_path / "run")
    assert resumed.epochs == 4
    assert fit(resumed, **options).epochs == [5, 6]
    assert_same_state(resumed.network, uninterrupted.network)
    with pytest.raises(FileNotFoundError):
        fit(resumed, checkpoint=tmp_path / "missing" / "run")
    assert resumed.epochs == 6


def test_class_weights_reject_multilabel_targets():
    with pytest.raises(ValueError, match="one integer label"):
        fit(parts.trainer(loss=cynn.BinaryCrossEntropy()), X, X[:, :3] > 0, class_weight=[1, 2, 3])


def test_loss_absorbs_sigmoid_before_channels_first(rng):
    net = cynn.Sequential(cynn.Conv1d(2, 3, 1), cynn.Sigmoid(), cynn.ChannelsFirst())
    x, y, loss = rng.normal(size=(4, 5, 2)), rng.random((4, 3, 5)), cynn.BinaryCrossEntropy()
    expected = loss(net[::2].predict(x), y)
    assert parts.trainer(net, loss).step(x, y) == pytest.approx(expected)
