import contextlib
import json
import zipfile
from pathlib import Path

import numpy as np
import parts
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_same_state

import cynn
from cynn.testing import cases

DATA = Path(__file__).parents[1] / "data"


def rewrite_manifest(source, target, transform):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(
                name, transform(old.read(name).decode()) if name == "cynn.json" else old.read(name)
            )
    return target


@pytest.fixture
def saved_path(tmp_path):
    trainer = parts.trainer()
    trainer.step(*parts.blobs())
    cynn.save(trainer, tmp_path / "saved")
    return tmp_path / "saved"


@given(cases(), st.sampled_from([np.float32, np.float64]), st.booleans())
def test_round_trip(tmp_path, case, dtype, training):
    net, x = case[0].astype(dtype), case[1]
    net.set_train_mode(training)
    cynn.save(net, tmp_path / "no suffix")
    assert [path.name for path in tmp_path.iterdir()] == ["no suffix"]
    np.testing.assert_array_equal(cynn.load(tmp_path / "no suffix").forward(x), net.forward(x))


def test_archive_is_valid_npz(saved_path):
    with np.load(saved_path) as archive:
        assert archive["state/0.weight"].shape == (8, 4)
        assert json.loads(archive["cynn.json"])["version"] == 2


def test_format_1_loads():
    trainer, expected = cynn.load(DATA / "version1.cynn"), np.load(DATA / "version1.npz")
    np.testing.assert_allclose(trainer.network.predict(expected["x"]), expected["out"], atol=1e-5)
    trainer.fit(expected["x"], expected["y"], batch_size=4, verbose=False)
    np.testing.assert_allclose(trainer.network.predict(expected["x"]), expected["next"], atol=1e-4)


def test_load_requires_custom_classes(tmp_path):
    net = parts.mlp(parts.Dense(8, 8))
    cynn.save(net, tmp_path / "net")
    with pytest.raises(ValueError, match=r"'Dense'.*classes="):
        cynn.load(tmp_path / "net")
    assert_same_state(cynn.load(tmp_path / "net", [parts.Dense]), net)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 3', "upgrade cynn"),
        ("cynn.ReLU", "os.system", "os.system"),
        ('"in_features": 4', '"in_features": 200000000', "exceeds the element count"),
        ('"in_features": 4', '"in_features": 3', r"'weight'.*\(8, 4\), expected"),
        ('"p": 0.2', '"p": ' + "[" * 200 + "]" * 200, "nest"),
        ('"p": 0.2', '"p": ' + "[" * 100_000, "not a valid"),
        ('"p": 0.2', '"p": 0.2' + " " * 2**26, "limit"),
    ],
    ids=range(7),
)
def test_invalid_manifest_raises(saved_path, tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        cynn.load(
            rewrite_manifest(saved_path, tmp_path / "edited", lambda text: text.replace(old, new))
        )


def test_other_file_formats_raise(tmp_path):
    np.savez(tmp_path / "arrays.npz", a=np.ones(3))
    (tmp_path / "empty").touch()
    for name in "arrays.npz", "empty":
        with pytest.raises(ValueError, match="not a valid cynn file"):
            cynn.load(tmp_path / name)


@given(st.data())
def test_corrupted_archive_loads_unchanged_or_raises(saved_path, tmp_path, data):
    content = bytearray(saved_path.read_bytes())
    offset = data.draw(st.integers(0, len(content) - 1))
    content[offset : offset + data.draw(st.sampled_from([1, 4, 10**6]))] = data.draw(
        st.binary(max_size=4)
    )
    (tmp_path / "damaged").write_bytes(content)
    with contextlib.suppress(ValueError):
        assert_same_state(cynn.load(tmp_path / "damaged").network, cynn.load(saved_path).network)


@pytest.mark.parametrize("signal_handler", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "killed"])
def test_failed_save_preserves_existing_file(saved_path, python, signal_handler):
    before = saved_path.read_bytes()
    code = f"""
        import resource, signal, sys, cynn
        sys.dont_write_bytecode = True
        signal.signal(signal.SIGXFSZ, signal.{signal_handler})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        cynn.save(cynn.Linear(500, 500), "saved")
    """
    process = python(code, check=False)
    assert (
        "File too large" in process.stderr
        if signal_handler == "SIG_IGN"
        else process.returncode < 0
    )
    assert saved_path.read_bytes() == before


def test_save_follows_symlink_and_preserves_mode(saved_path, tmp_path):
    saved_path.chmod(0o600)
    (tmp_path / "link").symlink_to(saved_path)
    cynn.save(cynn.ReLU(), tmp_path / "link")
    assert (
        isinstance(cynn.load(saved_path), cynn.ReLU) and saved_path.stat().st_mode & 0o777 == 0o600
    )
