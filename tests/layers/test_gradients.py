import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st

from cynn.testing import cases, check_gradients, inputs, layers, shapes

SPATIAL = ["Conv", "MaxPool", "AvgPool", "GlobalAvgPool", "ConvTranspose", "Upsample"]
KINDS = [*reference.ACTIVATIONS, *(kind for kind in reference.LAYERS if kind != "Sequential")]


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data(), training=st.booleans())
def test_each_layer_matches_central_differences(kind, data, training):
    spatial = kind in SPATIAL or kind.startswith("Channels")
    any_shapes = shapes({"PixelShuffle": 3, "LSTM": 2, "GRU": 2}.get(kind))
    shape = data.draw(shapes(2) | shapes(3) if spatial else any_shapes)
    layer = data.draw(layers(shape, [kind]))
    layer.set_train_mode(training)
    check_gradients(layer, data.draw(inputs(shape)), samples=64)


@given(cases(), st.booleans())
def test_networks_match_central_differences(case, training):
    network, x = case
    network.set_train_mode(training)
    check_gradients(network, x, samples=64)
