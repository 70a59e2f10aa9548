"""Format version 2: metadata, several objects, sharing, strict JSON and migration."""

import json
import math
import pickle
import zipfile
from pathlib import Path

import numpy as np
import parts
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_same_state

import cynn
from cynn.state import CODECS, check_arrays
from cynn.storage import decoding
from cynn.storage.classes import is_built_in

X, Y = parts.blobs()

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
keys = st.sampled_from(["$ref", "$float", "$dict", "a/b", "", "\0", 3, None, ("a", 1)])
values = st.recursive(
    scalars, lambda items: st.lists(items) | st.tuples(items, items) | st.dictionaries(keys, items)
)


class Block(cynn.Sequential):
    def __init__(self, body, width):
        body.trainable = False
        self.head = cynn.Linear(width, 3)
        super().__init__(body, cynn.Sequential(cynn.Dropout(0.5), self.head))


class Configured(cynn.Layer):
    def __init__(self, option):
        self.option = option


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.cynn"


def reject_constant(name):
    raise AssertionError(f"{name} is not JSON")


@given(values)
def test_values_round_trip_as_strict_json(path, value):
    cynn.save(Configured(value), path, metadata={"$value": value})
    with zipfile.ZipFile(path) as archive:
        json.loads(archive.read("cynn.json"), parse_constant=reject_constant)
    assert repr(cynn.read_metadata(path)) == repr({"$value": value})
    assert repr(cynn.load(path, Configured).config()) == repr({"option": value})


def test_metadata_is_read_without_arrays_or_classes(path):
    layer = parts.Dense(4, 3)
    cynn.save(layer, path, metadata={"loss": np.float32(0.5), "worst": -math.inf})
    path.write_bytes(path.read_bytes().replace(b"NUMPY", b"numpy"))
    assert cynn.read_metadata(path) == {"loss": 0.5, "worst": -math.inf}
    with pytest.raises(ValueError, match="not a valid cynn file"):
        cynn.load(path, parts.Dense)


def test_metadata_defaults_to_empty(path):
    cynn.save(cynn.ReLU(), path)
    assert cynn.read_metadata(path) == {}
    assert cynn.read_metadata(Path(__file__).parents[1] / "data" / "version1.cynn") == {}


@pytest.mark.parametrize("metadata", [{"a": np.ones(2)}, {"a": cynn.ReLU()}, [1]])
def test_invalid_metadata_raises(path, metadata):
    with pytest.raises(ValueError, match="metadata must"):
        cynn.save(cynn.ReLU(), path, metadata=metadata)
    assert not path.exists()


@pytest.mark.parametrize("saved", [np.ones(999), {"a": cynn.Adam()}, [cynn.ReLU()], {"a": {}}])
def test_unsupported_argument_is_named_by_type(path, saved):
    with pytest.raises(ValueError, match=r"save takes .*; got \w+$"):
        cynn.save(saved, path)


def test_dict_keeps_layers_and_optimizer_shared(path):
    trunk, optimizer = cynn.Sequential(cynn.Linear(4, 4), cynn.Dropout(0.2)), cynn.Adam(0.01)
    saved = {
        name: parts.trainer(cynn.Sequential(trunk, cynn.Linear(4, 3)), optimizer=optimizer)
        for name in ("$actor", "a/critic")
    }
    saved |= {"trunk": trunk, "float64": cynn.Linear(2, 2).astype(np.float64)}
    for name in "$actor", "a/critic":
        saved[name].step(X, Y)
    cynn.save(saved, path)
    loaded = cynn.load(path)
    actor, critic = loaded["$actor"], loaded["a/critic"]
    assert list(loaded) == list(saved)
    assert actor.network[0] is critic.network[0] is loaded["trunk"]
    assert actor.optimizer is critic.optimizer
    assert loaded["float64"].dtype == np.float64
    for name in "$actor", "a/critic":
        assert loaded[name].step(X, Y) == saved[name].step(X, Y)
        assert_same_state(loaded[name].network, saved[name].network)


def test_layer_created_by_a_constructor_stays_shared(path):
    block = Block(cynn.Linear(4, 5), 5)
    block.trainable = True
    cynn.save({"head": block.head, "slice": block[1:], "block": block, "body": block[0]}, path)
    loaded = cynn.load(path, Block)
    assert loaded["head"] is loaded["block"].head is loaded["slice"][0][1]
    assert loaded["body"] is loaded["block"][0]
    assert loaded["body"].trainable
    np.testing.assert_array_equal(loaded["block"].forward(X), block.forward(X))


def test_layer_repeated_in_a_config_stays_shared(path):
    activation = cynn.Tanh()
    cynn.save(Configured([activation, {"$x": activation}]), path)
    first, mapping = cynn.load(path, Configured).config()["option"]
    assert first is mapping["$x"]


def test_optimizer_state_of_other_networks_is_omitted(path):
    optimizer = cynn.Adam()
    trainers = [parts.trainer(parts.mlp(), optimizer=optimizer) for _ in range(2)]
    for trainer in trainers:
        trainer.step(X, Y)
    cynn.save(trainers[0], path)
    assert len(cynn.load(path).optimizer._state) == 4


def test_unexported_class_of_a_cynn_module_is_built_in(path):
    cls = type("InternalOperator", (cynn.Layer,), {"__module__": "cynn.layers.base"})
    cynn.save(Configured([cls()]), path)
    assert type(cynn.load(path, Configured).option[0]) is cls


def test_built_in_class_names_are_unique():
    classes = [codec.base_class for codec in CODECS]
    for cls in classes:
        classes += filter(is_built_in, cls.__subclasses__())
    assert len({cls.__name__ for cls in classes}) == len(set(classes))


def test_expected_type(path):
    cynn.save(parts.mlp(), path)
    assert len(cynn.load(path, expected_type=cynn.Sequential)) == 2
    with pytest.raises(ValueError, match="contains a Sequential, expected a Trainer"):
        cynn.load(path, expected_type=cynn.Trainer)


def test_stored_parameters_may_widen_but_not_narrow():
    single, double = {"mean": np.ones(2, np.float32)}, {"mean": np.ones(2)}
    check_arrays("parameter", single, double)
    with pytest.raises(ValueError, match="dtype float64"):
        check_arrays("parameter", double, single)


@pytest.mark.parametrize("limit", ["MAX_OBJECTS", "MAX_LAYER_MEMBERSHIPS"])
def test_limits_apply_to_save_and_load(path, monkeypatch, limit):
    cynn.save(parts.mlp(), path)
    monkeypatch.setattr(decoding, limit, 2)
    with pytest.raises(ValueError, match="exceeds"):
        cynn.save(parts.mlp(), path)
    with pytest.raises(ValueError, match="exceeds"):
        cynn.load(path)


def test_repeated_array_references_cannot_multiply_the_state(path):
    trainer = parts.trainer()
    trainer.step(X, Y)
    cynn.save(trainer, path)
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(entries["cynn.json"])
    document["objects"] += [item for item in document["objects"] if "Adam" in item["class"]] * 9
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (entries | {"cynn.json": json.dumps(document)}).items():
            archive.writestr(name, content)
    with pytest.raises(ValueError, match="state exceeds the element count"):
        cynn.load(path)


def test_ten_thousand_layers(path):
    cynn.save(cynn.Sequential(*(cynn.Identity() for _ in range(10_001))), path)
    assert len(cynn.load(path)) == 10_001


def test_version_1_with_python_classes_resumes():
    directory = Path(__file__).parents[1] / "data"
    classes = [Block, parts.Dense, parts.LogLoss, parts.Momentum]
    trainer = cynn.load(directory / "version1_python.cynn", classes)
    assert (trainer.optimizer.momentum, trainer.loss.limits) == (0.5, (1, math.inf))
    assert trainer.network.head is trainer.network[1][1]
    trainer.step(X, Y)
    expected = np.load(directory / "version1_python.npy")
    np.testing.assert_allclose(trainer.network.predict(X), expected, atol=1e-5)


def test_pickle_does_not_name_the_change_detector():
    assert b"ChangeDetector" not in pickle.dumps(parts.trainer())


def test_import_does_not_load_storage(python):
    assert python("import sys, cynn; print('cynn.storage' in sys.modules)") == "False\n"
