"""An attribute of a class written in Python is restored, or `save` raises."""

import collections
import functools
import logging
import random
import threading
from types import SimpleNamespace

import numpy as np
import parts
import pytest

import cynn

X, Y = parts.blobs()


class Passthrough(cynn.Layer):
    def _forward(self, x):
        return x

    def _backward(self, x, next_grad):
        return next_grad


class Tempered(Passthrough):
    def __init__(self):
        self.temperature, self.function = 1.0, lambda x: x / self.temperature
        self.lock, self.logger = threading.Lock(), logging.getLogger("tempered")
        self.options, self.activation = SimpleNamespace(scale=2), np.tanh

    def _forward(self, x):
        return self.function(x)


class Slotted(Passthrough):
    __slots__ = ("temperature",)


class Caching(parts.Dense):
    def __init__(self):
        super().__init__(4, 3)
        self.x, self.rng = None, np.random.default_rng(1)

    def _forward(self, x):
        self.x = x
        self.closure = lambda: x
        return self.apply_mask(super()._forward(self.x))

    def apply_mask(self, out):
        if self.train_mode:
            self.mask = self.rng.random(out.shape) < 0.5
            return out * self.mask
        return out


class LazilyCentered(Passthrough):
    def __init__(self):
        self.is_initialized, self.call_count = False, 0

    def _forward(self, x):
        self.call_count += 1
        if not self.is_initialized:
            self.center, self.is_initialized = x.copy(), True
        return x - self.center


class Writer(Passthrough):
    def __init__(self, store):
        self.store = store


class Coupled(cynn.Sequential):
    def __init__(self):
        store, linear = {}, cynn.Linear(4, 4)
        super().__init__(linear, Writer(store), Writer(store), Writer(linear.weight.T))


@pytest.fixture
def round_trip(tmp_path):
    def save_and_load(saved, *classes):
        cynn.save(saved, tmp_path / "saved")
        return cynn.load(tmp_path / "saved", [type(saved), *classes])

    return save_and_load


@pytest.mark.parametrize("cls", [Tempered, Slotted])
@pytest.mark.parametrize("value", [0.5, np.float32(3), np.arange(4.0), {1: (2, {3})}, np.nan, None])
def test_changed_attribute_is_restored(round_trip, cls, value):
    layer = cls()
    layer.temperature = value
    assert repr(round_trip(layer).temperature) == repr(value)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda layer: setattr(layer, "function", lambda x: x), "function"),
        (lambda layer: setattr(layer, "activation", np.exp), "activation"),
        (lambda layer: setattr(layer.options, "scale", 3), "options"),
        (lambda layer: setattr(layer, "counts", collections.Counter("ab")), "counts"),
        (lambda layer: delattr(layer, "options"), "options"),
    ],
)
def test_change_that_cannot_be_stored_raises(tmp_path, change, name):
    layer = Tempered()
    change(layer)
    with pytest.raises(ValueError, match=f"Tempered.{name} "):
        cynn.save(layer, tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_caches_are_omitted(round_trip, tmp_path):
    layer = Caching()
    layer.forward(np.ones((10_000, 4)))
    loaded = round_trip(layer)
    assert (tmp_path / "saved").stat().st_size < 2000
    np.testing.assert_array_equal(loaded.forward(X), layer.forward(X))


def test_state_assigned_by_forward_is_restored(round_trip):
    layer = LazilyCentered()
    layer.forward(X)
    loaded = round_trip(layer)
    assert loaded.call_count == layer.call_count
    np.testing.assert_array_equal(loaded.forward(2 * X), X)


@pytest.mark.parametrize(
    "generator",
    [
        np.random.default_rng(0),
        np.random.Generator(np.random.Philox(0)),
        np.random.RandomState(0),
        random.Random(0),
    ],
)
def test_shared_generator_resumes(round_trip, generator):
    network = cynn.Sequential(Passthrough(), Passthrough())
    network[0].rng = network[1].rng = generator
    generator.random()
    loaded = round_trip(network, Passthrough)
    assert loaded[0].rng is loaded[1].rng
    assert loaded[0].rng.random() == generator.random()


def test_aliases_survive(round_trip):
    network = Coupled()
    network[1].store["count"] = 3
    loaded = round_trip(network)
    assert loaded[1].store is loaded[2].store
    assert loaded[1].store == {"count": 3}
    assert np.shares_memory(loaded[3].store, loaded[0].weight)


def test_save_does_not_modify_a_layer_that_a_constructor_captures(tmp_path):
    shared = Writer([1])
    store = shared.store

    class Capturing(cynn.Sequential):
        def __init__(self):
            super().__init__(shared)

    cynn.save(Capturing(), tmp_path / "saved")
    assert shared.store is store


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: layer,
        lambda layer: [layer],
        lambda layer: ({"a": {layer}},),
        lambda layer: {layer: 1},
        lambda layer: SimpleNamespace(inner=collections.deque([layer])),
        lambda layer: layer.predict,
        lambda layer: functools.partial(cynn.Layer.predict, layer),
        lambda layer: lambda x: layer.predict(x),
    ],
)
def test_unregistered_layer_is_refused(tmp_path, wrap):
    holder = Passthrough()
    holder.heads = wrap(cynn.Linear(4, 3))
    network = parts.mlp(holder)
    with pytest.raises(ValueError, match=r"holds the layer ['\"]heads"):
        parts.trainer(network).step(X, Y)
    with pytest.raises(ValueError, match=r"holds the layer ['\"]heads"):
        cynn.save(network, tmp_path / "saved")


def test_reference_to_own_container_is_restored(round_trip):
    network = parts.mlp(Passthrough())
    network[1].parent = network
    parts.trainer(network).step(X, Y)
    loaded = round_trip(network, Passthrough)
    assert loaded[1].parent is loaded


def test_loss_with_a_network_is_restored(round_trip):
    class Distilling(parts.LogLoss):
        def __init__(self, teacher):
            self.teacher, self.projection = teacher, cynn.Linear(2, 2)

    trainer = parts.trainer(loss=Distilling(parts.mlp()))
    loss = round_trip(trainer, Distilling).loss
    np.testing.assert_array_equal(loss.teacher.predict(X), trainer.loss.teacher.predict(X))
    np.testing.assert_array_equal(loss.projection.weight, trainer.loss.projection.weight)


@pytest.mark.parametrize("base", [Passthrough, parts.LogLoss, cynn.Optimizer])
def test_config_that_the_constructor_rejects_raises(tmp_path, base):
    instance = type("Mismatched", (base,), {"config": lambda self: {"unknown": 1}})()
    argument = {Passthrough: "network", parts.LogLoss: "loss", cynn.Optimizer: "optimizer"}[base]
    with pytest.raises(ValueError, match="would not load"):
        cynn.save(parts.trainer(**{argument: instance}), tmp_path / "saved")


def test_two_classes_with_one_name_raise(tmp_path):
    network = cynn.Sequential(*(type("Same", (Passthrough,), {})() for _ in range(2)))
    with pytest.raises(ValueError, match="named Same"):
        cynn.save(network, tmp_path / "saved")
