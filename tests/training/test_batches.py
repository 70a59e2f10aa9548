import copy
import gc
import tracemalloc

import numpy as np
import parts
import pytest
from parts import fit
from reference import assert_same_state

import cynn

X, Y = parts.blobs()
BATCHES = [(X[start : start + 40], Y[start : start + 40]) for start in (0, 40, 80)]


def create_data_loader():
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    return torch.utils.data.DataLoader(dataset, 40)


@pytest.mark.parametrize(
    "create_batches",
    [
        lambda: BATCHES,
        lambda: tuple(BATCHES),
        lambda: [list(batch) for batch in BATCHES],
        lambda: lambda: BATCHES,
        create_data_loader,
    ],
)
def test_batches_match_arrays(create_batches):
    actual = parts.trainer()
    expected = copy.deepcopy(actual)
    options = {"epochs": 3, "metrics": "accuracy", "schedule": "cosine"}
    history = fit(expected, batch_size=40, shuffle=False, validation=(X, Y), **options)
    batches = create_batches()
    for name, values in actual.fit(batches, validation=batches, verbose=False, **options).items():
        assert values == pytest.approx(history[name])
    assert_same_state(actual.network, expected.network)
    assert actual.evaluate(batches)["loss"] == pytest.approx(history["val_loss"][-1])


def fit_batches(trainer, batches, **options):
    return trainer.fit(batches, verbose=False, **options)


def test_weights_and_transform_match_step():
    def double_in_place(x, y, rng):
        x *= 2
        return x, y

    actual = parts.trainer()
    expected = copy.deepcopy(actual)
    fit_batches(actual, ((x, y, y - 0.5) for x, y in BATCHES), transform=double_in_place)
    for x, y in BATCHES:
        expected.step(2 * x, y, y - 0.5)
    assert_same_state(actual.network, expected.network)


def test_validation_as_nested_lists_is_not_read_as_batches():
    trainer = parts.trainer(optimizer=cynn.SGD(0), network=parts.mlp())
    expected = trainer.evaluate(X[:2], Y[:2])["loss"]
    for validation in [X[:2].tolist(), Y[:2].tolist()], (list(X[:2]), list(Y[:2])), [X[:2], Y[:2]]:
        assert fit(trainer, validation=validation)["val_loss"] == [expected]


@pytest.mark.parametrize(
    "bad_batch",
    [
        (X[:4] * np.nan, Y[:4]),
        (X[:4], Y[:4] + 5),
        (X[:4], Y[:3]),
        (X[:0], Y[:0]),
        (X[:4, :2], Y[:4]),
        (X[:4], Y[:4], [1, np.inf, 1, 1]),
        (X[:4],),
        {"x": X, "y": Y},
    ],
)
def test_a_bad_batch_is_named_and_changes_nothing(bad_batch):
    actual = parts.trainer()
    expected = copy.deepcopy(actual)
    with pytest.raises(ValueError, match=r"^batch 2\b"):
        fit_batches(actual, [*BATCHES[:2], bad_batch, BATCHES[2]])
    for batch in BATCHES[:2]:
        expected.step(*batch)
    assert_same_state(actual.network, expected.network)
    with pytest.raises(ValueError, match=r"^validation batch 3\b"):
        fit_batches(actual, BATCHES, validation=[*BATCHES, bad_batch])


def test_an_exhausted_iterator_raises():
    trainer = parts.trainer()
    with pytest.raises(ValueError, match="exhausted"):
        fit_batches(trainer, iter(BATCHES), epochs=2)
    assert (trainer.epochs, trainer.steps) == (1, 3)
    with pytest.raises(ValueError, match=r"validation .* exhausted"):
        fit_batches(trainer, BATCHES, validation=iter(BATCHES), epochs=2)


@pytest.mark.parametrize(
    "options",
    [
        {"validation": 0.2},
        {"class_weight": "balanced"},
        {"sample_weight": Y},
        {"metrics": "accuracy"},
    ],
)
def test_unsupported_options_raise_before_training(options):
    trainer = parts.trainer()
    with pytest.raises(ValueError, match=next(iter(options))):
        fit_batches(trainer, iter(BATCHES), **options)
    assert trainer.steps == 0


def test_a_missing_y_is_named():
    with pytest.raises(ValueError, match="y is missing"):
        fit_batches(parts.trainer(), X)


def test_batches_may_differ_in_length(rng):
    network = cynn.Sequential(cynn.Linear(2, 3), cynn.GlobalAvgPool())
    batches = [(rng.normal(size=(4, length, 2)), Y[:4]) for length in range(2, 7)]
    history = fit_batches(parts.trainer(network), batches, metrics="accuracy")
    correct = [network.predict(x).argmax(1) == y for x, y in batches]
    assert history["accuracy"] == [np.mean(correct)]


def test_memory_does_not_grow_with_the_batch_count():
    trainer, used_bytes = parts.trainer(), []

    def generate_batches():
        for index in range(3001):
            if index in (500, 3000):
                gc.collect()
                used_bytes.append(tracemalloc.get_traced_memory()[0])
            yield X[:8].astype(np.float64), Y[:8].copy()

    tracemalloc.start()
    try:
        fit_batches(trainer, generate_batches)
    finally:
        tracemalloc.stop()
    assert used_bytes[1] - used_bytes[0] < 20_000
