import copy

import numpy as np
import parts
import pytest
from parts import fit
from reference import assert_same_state

from cynn.disk_arrays import is_disk_array
from cynn.training import data

X, Y = parts.blobs(600)


@pytest.fixture(params=["h5py", "chunked h5py", "zarr"])
def store(request, tmp_path, monkeypatch):
    """A function that writes an array to disk. `read_sizes` has the rows of each read of x."""
    monkeypatch.setattr(data, "BLOCK_VALUES", 200)
    library = pytest.importorskip(request.param.split()[-1])
    array_class = library.Array if request.param == "zarr" else library.Dataset
    read_rows, files = array_class.__getitem__, []

    def record_read(array, rows):
        result = read_rows(array, rows)
        if result.ndim == 2:
            write_array.read_sizes.append(len(result))
        return result

    def write_array(array):
        path, chunks = tmp_path / str(len(list(tmp_path.iterdir()))), (25, *array.shape[1:])
        if request.param == "zarr":
            return library.create_array(path, data=array, chunks=chunks)
        files.append(library.File(path, "w"))
        chunks = chunks if request.param == "chunked h5py" else None
        return files[-1].create_dataset("array", data=array, chunks=chunks)

    write_array.read_sizes = []
    monkeypatch.setattr(array_class, "__getitem__", record_read)
    monkeypatch.setattr(array_class, "__array__", lambda *_, **__: pytest.fail("read whole"))
    yield write_array
    for file in files:
        file.close()


def test_results_match_arrays_in_memory(store):
    x, y = store(X.astype(np.float64)), store(Y)
    assert is_disk_array(x) and not is_disk_array(X)
    actual = parts.trainer()
    expected = copy.deepcopy(actual)
    options = {"validation": 0.2, "metrics": "accuracy", "class_weight": {0: 2}, "patience": 1}
    history = fit(expected, X, Y, **options)
    for name, values in fit(actual, x, y, **options).items():
        assert values == pytest.approx(history[name], 1e-12)
    assert_same_state(actual.network, expected.network)
    assert actual.evaluate(x, y, metrics="accuracy") == expected.evaluate(X, Y, metrics="accuracy")
    assert max(store.read_sizes) <= len(X) / 8


def test_a_large_array_is_shuffled_in_one_pass(store, monkeypatch):
    monkeypatch.setattr(data, "BUFFER_BYTES", 64 * 24)  # 64 rows
    x, seen_rows = store(np.repeat(np.arange(600, dtype=np.float32)[:, None], 4, 1)), []

    def record_rows(x, y, rng):
        seen_rows.append(x[:, 0].astype(int))
        assert (y == Y[seen_rows[-1]]).all()
        return x, y

    fit(parts.trainer(), x, Y, transform=record_rows)
    order = np.concatenate(seen_rows)
    assert sorted(order) == list(range(600)) and abs(np.corrcoef(order, range(600))[0, 1]) < 0.2
    assert min(rows.std() for rows in seen_rows) > 100
    assert sum(store.read_sizes) < 8 * 600


def test_a_nan_is_located_before_training(store):
    x, trainer = X.copy(), parts.trainer()
    x[577, 3] = np.nan
    with pytest.raises(ValueError, match=r"x\[577, 3\] is NaN, infinite or outside the float32"):
        fit(trainer, store(x), Y, validation=0.3)
    assert trainer.steps == 0
