import re
import runpy
import struct
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "unet.py"


def write_idx(path, array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    path.write_bytes(header + array.astype(np.uint8).tobytes())


def test_unet_example_removes_noise(tmp_path, monkeypatch, capsys, rng):
    pytest.importorskip("matplotlib").use("agg")
    for prefix, count in ("train", 320), ("t10k", 20):
        images = np.kron(rng.integers(0, 256, (count, 2, 2)), np.ones((4, 4)))
        write_idx(tmp_path / f"{prefix}-images-idx3-ubyte", images)
        write_idx(tmp_path / f"{prefix}-labels-idx1-ubyte", np.zeros(count))
    figure = tmp_path / "figure.png"
    monkeypatch.setattr("sys.argv", ["unet", str(tmp_path), "--epochs=10", f"--figure={figure}"])
    runpy.run_path(str(EXAMPLE))
    match = re.search(r"([\d.]+) dB before, ([\d.]+) dB after", capsys.readouterr().out)
    assert float(match[2]) > float(match[1]) + 3
    assert figure.read_bytes().startswith(b"\x89PNG")
