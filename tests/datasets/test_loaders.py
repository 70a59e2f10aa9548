import contextlib
import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cynn import datasets


def encode_idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


IMAGES = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)


def test_load_digits_shape_and_range():
    x, y = datasets.load_digits()
    assert (x.shape, x.dtype, x.max(), set(y)) == ((1797, 8, 8, 1), np.float32, 1, set(range(10)))


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_gzip_is_detected_from_content(tmp_path, suffix, compress):
    for split in "train", "t10k":
        (tmp_path / f"{split}-images-idx3-ubyte{suffix}").write_bytes(compress(encode_idx(IMAGES)))
        (tmp_path / f"{split}-labels.idx1-ubyte{suffix}").write_bytes(
            compress(encode_idx(IMAGES[:, 0, 0]))
        )
    for images, labels in datasets.load_idx_folder(tmp_path):
        np.testing.assert_equal((images[..., 0], labels), (IMAGES, [0, 12]))


@pytest.mark.parametrize(
    "content",
    [
        b"",
        encode_idx(IMAGES)[:-1],
        encode_idx(IMAGES) + b"x",
        b"\0\0\x08\x02" + b"\xff" * 8,
        b"<html>",
    ],
)
def test_malformed_idx_files_raise(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match="not a valid IDX file"):
        datasets.read_idx(tmp_path / "file")


@given(st.integers(0, 60), st.binary(max_size=3), st.sampled_from([1, 99]))
def test_corrupted_file_loads_or_raises_value_error(tmp_path, offset, patch, length):
    content = bytearray(gzip.compress(encode_idx(IMAGES), mtime=0))
    content[offset : offset + length] = patch
    (tmp_path / "file").write_bytes(content)
    with contextlib.suppress(ValueError):
        np.testing.assert_array_equal(datasets.read_idx(tmp_path / "file"), IMAGES)


def test_exact_names_take_precedence_over_copies(tmp_path):
    for split in "train", "t10k":
        for suffix, images in (".gz", IMAGES), (" (1).gz", IMAGES + 1), (" (2).gz", IMAGES + 2):
            (tmp_path / f"{split}-images-idx3-ubyte{suffix}").write_bytes(encode_idx(images))
        (tmp_path / f"{split}-labels-idx1-ubyte (1).gz").write_bytes(encode_idx(IMAGES[:, 0, 0]))
    for images, _ in datasets.load_idx_folder(tmp_path):
        np.testing.assert_array_equal(images[..., 0], IMAGES)
    (tmp_path / "train-images-idx3-ubyte.gz").unlink()
    with pytest.raises(ValueError, match=r"\(1\).*\(2\).*rename"):
        datasets.load_idx_folder(tmp_path)
