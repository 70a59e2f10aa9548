"""Any input gives the correct result, or an error that leaves the state unchanged."""

import numpy as np
import parts
import pytest
from reference import assert_same_state

import cynn


def convert_array(array_format, x, directory):
    if array_format == "memory map":
        np.save(directory / "x.npy", x)
        return np.load(directory / "x.npy", mmap_mode="r")
    if array_format == "DataFrame":
        return pytest.importorskip("pandas").DataFrame(x).astype({0: "Int64", 1: "float64"})
    converters = {
        "read-only": lambda: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        "unaligned": lambda: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        "Fortran": lambda: np.asfortranarray(x),
        "strided": lambda: np.repeat(x, 2, 1)[:, ::2],
        "list": x.tolist,
    }
    return converters[array_format]() if array_format in converters else x.astype(array_format)


@pytest.mark.parametrize(
    "array_format",
    [
        "read-only",
        "unaligned",
        "Fortran",
        "strided",
        "list",
        "memory map",
        "DataFrame",
        "u1",
        "i8",
        "f8",
        "f2",
        ">f4",
        "O",
    ],
)
def test_array_formats_give_identical_results(array_format, tmp_path):
    x, y = parts.blobs()
    x = abs(x * 3).round()

    def compute_results(x):
        cynn.manual_seed(0)
        trainer = parts.trainer()
        net = trainer.network
        trainer.step(x, y)
        history = trainer.fit(x, y, epochs=2, validation=0.2, verbose=False)
        out = net.forward(x)
        frozen = net.freeze(4)
        return history, net.backward(x, out), net.predict(x), frozen.predict(x), frozen.jacobian(x)

    converted = convert_array(array_format, x, tmp_path)
    np.testing.assert_equal(compute_results(converted), compute_results(x))
    np.testing.assert_array_equal(np.asarray(converted, float), x)


@pytest.mark.parametrize(
    "convert",
    [
        np.int32,
        np.uint8,
        np.float64,
        list,
        lambda y: y[:, None],
        lambda y: np.eye(3, dtype=bool)[y],
    ],
)
def test_label_formats_give_identical_results(convert):
    x, y = parts.blobs()
    first, second = (parts.trainer(parts.mlp().astype("f4"), rng=0) for _ in range(2))
    second.network[0].weight, second.network[1].weight = (layer.weight for layer in first.network)
    options = {"verbose": False, "metrics": "accuracy", "class_weight": {0: 2}}
    assert first.fit(x, y, **options) == second.fit(x, convert(y), **options)
    assert_same_state(first.network, second.network)


@pytest.mark.parametrize(
    ("name", "bad_value"),
    [("y", -1), ("y", 1.5), ("y", 3), ("y", np.nan), ("x", np.nan), ("x", 1e300)],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_invalid_row_is_reported_before_any_update(name, bad_value):
    data = dict(zip("xy", (array.astype(float) for array in parts.blobs()), strict=True))
    data[name][77] = bad_value
    trainer = parts.trainer()
    before = trainer.network.astype(np.float32)
    for call in trainer.step, trainer.fit, trainer.evaluate:
        with pytest.raises(ValueError, match=rf"{name}\[77\b"):
            call(data["x"], data["y"])
    with pytest.raises(ValueError, match=rf"{name}\[77\b"):
        x = data["x"] if name == "y" else parts.blobs()[0]  # `x` may be the validation array itself
        trainer.fit(x, parts.blobs()[1], validation=(data["x"], data["y"]))
    assert_same_state(trainer.network, before)


@pytest.mark.parametrize(("rows", "labels"), [(0, 0), (5, 4)])
def test_empty_or_mismatched_batches_raise(rows, labels):
    for call in parts.trainer().step, parts.trainer().fit:
        with pytest.raises(ValueError, match=rf"\({rows}, 4\) and \({labels},\)"):
            call(np.ones((rows, 4)), np.zeros(labels))


def test_losses_do_not_broadcast_targets():
    loss = cynn.MeanSquaredError()
    assert loss([[1], [2], [3]], [1, 2, 3]) == 0
    for prediction, y in ((3, 2), (3,)), ((3, 2), (3, 1)), ((3, 1), (3, 3)), ((3, 1), (1, 1)):
        with pytest.raises(ValueError, match="MeanSquaredError expects"):
            loss(np.ones(prediction), np.ones(y))
    with pytest.raises(ValueError, match=r"y\[1\] is -1"):
        cynn.BinaryCrossEntropy()([[0], [0]], [1, -1])


def test_row_offsets_exceed_int32(tmp_path):
    x = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(2**15 + 3, 2**16))
    x[-1, -1] = 7
    trainer = cynn.Trainer(cynn.Linear(2**16, 1), cynn.MeanSquaredError(), cynn.SGD(0))
    trainer.network.weight = 1
    rows = np.array([0, len(x) - 1])  # the row gather of `fit`, without reading all 8 GB
    assert (
        trainer._run_batches([x, np.zeros(len(x))], None, rows, np.array([0, 2]), np.ones(1)) == 49
    )


def test_invalid_columns_are_named():
    table = pytest.importorskip("pandas").DataFrame(
        {"a": [1, None], "b": [1.5, 2], "c": ["m", "f"]}
    )
    with pytest.raises(ValueError, match=r"\['c'\].*encode"):
        cynn.Standardize.from_data(table)
    with pytest.raises(ValueError, match="'a' of x holds NaN"):
        cynn.Standardize.from_data(table[["b", "a"]].convert_dtypes())
