"""Validation splits, schedules and early stopping across calls of fit, and interruptions."""

import copy
import pickle
import signal
import sys
from pathlib import Path

import numpy as np
import parts
import pytest
from parts import fit
from reference import assert_same_state

import cynn

X, Y = parts.blobs()
WRONG_Y = (Y + 1) % 3


def get_validation_rows(trainer, **options):
    row_indices = []

    def record_rows(prediction, y):
        row_indices.extend(y[:, 0].astype(int))
        return 0

    y = np.repeat(np.arange(90.0)[:, None], 3, 1)
    fit(trainer, X, y, validation=0.2, metrics=record_rows, **options)
    return row_indices


def convert_to_released_form(trainer):
    """Return a copy of `trainer` restored from the state that cynn 0.1.0 stored."""
    build, arguments, state = copy.deepcopy(trainer).__reduce__()
    released = build(*arguments)
    released.__setstate__({k: state[k] for k in ("steps", "epochs", "seed", "clip_norm", "best")})
    return released


def interrupt_fit(trainer, checkpoint, epoch, *arguments, **options):
    """Return the checkpoint of a run that is interrupted after `epoch`."""

    def interrupt(trainer, history):
        if trainer.epochs > epoch:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trainer.fit(
            *arguments, checkpoint=checkpoint, callbacks=interrupt, verbose=False, **options
        )
    return cynn.load(checkpoint)


def test_only_validation_seed_changes_the_split():
    first, second = (parts.trainer(loss=cynn.Huber(), rng=seed) for seed in (1, 2))
    rows = get_validation_rows(first)
    assert rows == get_validation_rows(second) == get_validation_rows(first, rng=3)
    assert rows == get_validation_rows(first, validation_seed=0)
    assert rows != get_validation_rows(first, validation_seed=1)
    assert rows == get_validation_rows(pickle.loads(pickle.dumps(first)))


@pytest.mark.parametrize("filename", ["table_trainer.cynn", "table_trainer.pickle"])
def test_a_released_trainer_keeps_its_split(filename, tmp_path):
    path = Path(__file__).parents[1] / "data" / "released" / filename
    trainer = cynn.load(path) if path.suffix == ".cynn" else pickle.loads(path.read_bytes())
    with np.load(path.with_suffix(".npz")) as arrays:
        x, y = arrays["x"], arrays["y"]
    order = np.random.default_rng(trainer._seed).permutation(len(x))
    rows = np.sort(order[: -(-len(x) // 4)])
    for _ in range(2):
        history = fit(trainer, x, y, validation=0.25)
        assert history["val_loss"] == [trainer.evaluate(x[rows], y[rows])["loss"]]
        cynn.save(trainer, tmp_path / "checkpoint")
        trainer = cynn.load(tmp_path / "checkpoint")


@pytest.mark.parametrize("arguments", [(X, Y), (lambda: iter([(X, Y)]),)])
@pytest.mark.parametrize("schedule", [cynn.schedules.cosine(3), cynn.schedules.step(3, 0)])
def test_a_finished_schedule_raises(arguments, schedule):
    trainer = parts.trainer()
    trainer.fit(*arguments, epochs=3, schedule=schedule, verbose=False)
    step_count = trainer.steps
    with pytest.raises(ValueError, match='schedule="cosine"'):
        trainer.fit(*arguments, epochs=3, schedule=schedule)
    assert trainer.steps == step_count


def test_a_warmup_from_zero_is_allowed():
    assert fit(parts.trainer(), schedule=lambda epoch: epoch)["lr"] == [0]


def test_cosine_spans_each_call():
    trainer = parts.trainer()
    for _ in range(2):
        assert fit(trainer, epochs=3, schedule="cosine")["lr"] == pytest.approx(
            [0.01, 0.0075, 0.0025]
        )


def test_cosine_resumes_after_an_interruption(tmp_path):
    expected = parts.trainer()
    resumed = interrupt_fit(
        copy.deepcopy(expected), tmp_path / "run", 2, X, Y, epochs=5, schedule="cosine"
    )
    restarted = copy.deepcopy(resumed)
    fit(expected, epochs=5, schedule=cynn.schedules.cosine(5))
    fit(resumed, epochs=5 - resumed.epochs, schedule="cosine")
    assert_same_state(resumed.network, expected.network)
    assert fit(restarted, epochs=4, schedule="cosine")["lr"][0] == 0.01


def split_batches(x, y):
    return [(x[start : start + 30], y[start : start + 30]) for start in (0, 30, 60)]


@pytest.mark.parametrize("form", ["arrays", "released", "batches"])
def test_the_best_epoch_applies_only_to_its_own_data(form, tmp_path):
    def get_arguments(x, y):
        return (split_batches(x, y),) if form == "batches" else (x, y)

    expected = parts.trainer()
    options = {"validation": (X, WRONG_Y), "patience": 4, "epochs": 20}
    resumed = interrupt_fit(
        copy.deepcopy(expected), tmp_path / "run", 3, *get_arguments(X, Y), **options
    )
    resumed = convert_to_released_form(resumed) if form == "released" else resumed
    fine_tuned = copy.deepcopy(resumed)
    for trainer in expected, resumed:
        assert trainer.fit(*get_arguments(X, Y), verbose=False, **options).best_epoch == 1
    assert_same_state(resumed.network, expected.network)

    options["validation"] = 5 * X, WRONG_Y
    history = fine_tuned.fit(*get_arguments(5 * X, Y), verbose=False, **options)
    assert history.best_epoch > 3 and len(history.epochs) >= 5


@pytest.mark.parametrize("is_released", [False, True])
def test_fine_tuning_without_validation_is_not_undone(is_released, tmp_path):
    trainer = interrupt_fit(parts.trainer(), tmp_path / "run", 15, X, Y, epochs=20, patience=9)
    trainer = convert_to_released_form(trainer) if is_released else trainer
    assert fit(trainer, X, WRONG_Y, epochs=2, patience=9).best_epoch == 17


@pytest.mark.parametrize("change", ["training data", "monitor", "step"])
def test_other_changes_discard_the_best_epoch(change, tmp_path):
    options = {"validation": (X, WRONG_Y), "metrics": "accuracy", "patience": 4, "epochs": 9}
    trainer = interrupt_fit(parts.trainer(), tmp_path / "run", 3, X, Y, **options)
    if change == "step":
        trainer.step(X, Y)
        trainer = copy.deepcopy(trainer)
    if change == "monitor":
        options |= {"monitor": "val_accuracy", "monitor_mode": "min"}
    assert fit(trainer, X + (change == "training data"), Y, **options).best_epoch > 3


@pytest.mark.parametrize(
    ("scores", "mode", "best_epoch", "epoch_count"),
    [
        ([1, 3, 2, 2, 9], "max", 2, 4),
        ([1, 3, 2, 0, 0], "min", 1, 3),
        ([np.nan, 1, np.nan, np.nan, 0], "min", 2, 4),
        ([np.nan] * 5, "min", None, 2),
    ],
)
def test_monitor(scores, mode, best_epoch, epoch_count):
    score_iterator = iter(scores)
    metrics = {"score": lambda *_: next(score_iterator)}
    history = fit(
        parts.trainer(), epochs=5, validation=0.2, metrics=metrics, patience=2,
        monitor="val_score", monitor_mode=mode,
    )  # fmt: skip
    assert (history.best_epoch, len(history.epochs)) == (best_epoch, epoch_count)


def test_accuracy_is_maximized_by_default():
    history = fit(parts.trainer(), epochs=5, metrics="accuracy", monitor="accuracy", patience=5)
    assert history.best_epoch == 1 + np.argmax(history["accuracy"]) > 1


@pytest.mark.parametrize(
    "options",
    [
        {"monitor": "val_loss", "patience": 1},
        {"monitor": "score", "patience": 1},
        {"monitor_mode": "up", "patience": 1},
        {"monitor": "loss"},
    ],
)
def test_an_invalid_monitor_raises_before_training(options):
    trainer = parts.trainer()
    with pytest.raises(ValueError, match="monitor"):
        fit(trainer, metrics={"score": lambda *_: 0}, **options)
    assert trainer.steps == 0


def test_sigint_at_any_call_leaves_a_usable_trainer():
    """Signal handlers run at function calls, so each call and return in cynn is tried."""
    initial = parts.trainer(parts.mlp())
    options = {"epochs": 2, "batch_size": 90, "validation": (X, WRONG_Y), "patience": 5}
    valid_networks = [initial.network]
    fit(
        copy.deepcopy(initial),
        callbacks=lambda trainer, _: valid_networks.append(copy.deepcopy(trainer.network)),
        **options,
    )
    valid_outputs = [network.predict(X).tobytes() for network in valid_networks]

    def run_until_event(trainer, event_index):
        event_count = 0

        def count_event(frame, event, argument):
            nonlocal event_count
            is_loop = Path(frame.f_code.co_filename).stem in ("trainer", "fitting", "stopping")
            if is_loop and event in ("call", "c_return"):
                event_count += 1
                if event_count == event_index:
                    signal.default_int_handler(signal.SIGINT, frame)

        sys.setprofile(count_event)
        try:
            fit(trainer, **options)
        finally:
            sys.setprofile(None)
        return event_count

    for event_index in range(1, 1 + run_until_event(copy.deepcopy(initial), None)):
        trainer = copy.deepcopy(initial)
        with pytest.raises(KeyboardInterrupt):
            run_until_event(trainer, event_index)
        assert trainer.network.predict(X).tobytes() in valid_outputs
        assert len(fit(trainer, batch_size=90).epochs) == 1


def test_sigint_during_the_restore_completes_it():
    class InterruptingArray:
        def __init__(self, array):
            self.array, self.has_raised = array, False

        def __array__(self, dtype=None, copy=None):
            if not self.has_raised:
                self.has_raised = True
                raise KeyboardInterrupt
            return self.array

    def install_interrupt(trainer, history):
        if trainer.epochs == 1:
            best_networks.append(copy.deepcopy(trainer.network))
            trainer._best.state["0.bias"] = InterruptingArray(trainer._best.state["0.bias"])

    trainer, best_networks = parts.trainer(), []
    with pytest.raises(KeyboardInterrupt):
        fit(trainer, epochs=3, validation=(X, WRONG_Y), patience=5, callbacks=install_interrupt)
    assert_same_state(trainer.network, best_networks[0])
    assert fit(trainer).epochs == [4]


def test_a_nested_fit_raises():
    with pytest.raises(RuntimeError, match="already being trained"):
        fit(parts.trainer(), callbacks=lambda trainer, _: fit(trainer))
