"""Each pass, on a small traced graph."""

import numpy as np
import parts
import pytest

import cynn
from cynn.engine.schedule import Phase
from cynn.graph import passes
from cynn.graph.ir import Mode, PlanOptions
from cynn.graph.planner import lower
from cynn.graph.precision import center_before_narrowing
from cynn.graph.tracer import trace_network


def trace(network, shape=(4,)):
    return passes.remove_views(trace_network(network, [shape]))


def trace_function(function, shape=(4,)):
    x = cynn.Input(shape)
    return trace(cynn.Model(x, function(x)), shape)


def list_names(graph):
    return [node.operation.name.split()[0] for node in graph.nodes]


def lower_for_training(network, rows=8, threads=1):
    trainer = cynn.Trainer(network, cynn.MeanSquaredError(), cynn.SGD(0))
    graph, _ = trainer._objective.trace_training([(4,), (3,)], [False], False)
    return lower(graph, PlanOptions(Mode.TRAIN, network.dtype, rows, threads))


def test_remove_views_keeps_the_readers_shapes():
    graph = trace(cynn.Sequential(cynn.Flatten(), cynn.Reshape(3, 2), cynn.ReLU()), (2, 3))
    (node,) = graph.nodes
    assert node.inputs[0] == (graph.inputs[0].value, (3, 2))


def test_remove_dead_nodes():
    graph = trace_function(lambda x: [np.sin(x), np.cos(np.exp(x))])
    assert list_names(passes.remove_dead_nodes(graph._replace(outputs=graph.outputs[:1]))) == [
        "sin"
    ]


def test_merge_common_subexpressions_compares_parameters_and_inputs():
    graph = trace_function(lambda x: [np.sin(2 * x), np.sin(2 * x), np.sin(3 * x)])
    merged = passes.merge_common_subexpressions(graph)
    assert list_names(merged) == ["affine", "sin", "affine", "sin"]
    assert merged.outputs[0] == merged.outputs[1] != merged.outputs[2]


def test_merge_sibling_nodes_joins_an_activation_and_its_derivatives():
    def differentiate_twice(x):
        y = cynn.Tanh()(x)
        return [y, cynn.gradient(cynn.gradient(y, x), x)]

    graph = passes.merge_sibling_nodes(passes.simplify(trace_function(differentiate_twice)))
    assert [n.operation.orders for n in graph.nodes if hasattr(n.operation, "orders")] == [(0, 2)]


@pytest.mark.parametrize(
    ("activation", "expected"),
    [(cynn.ReLU, ["maxpool1d", "relu"]), (cynn.GELU, ["gelu", "maxpool1d"])],
)
def test_only_a_monotonic_activation_moves_after_a_max_pool(activation, expected):
    graph = trace(cynn.Sequential(activation(), cynn.MaxPool1d()), (4, 2))
    assert list_names(passes.pool_before_activation(graph)) == expected


def test_separate_outputs_copies_aliases():
    graph = trace_function(lambda x: [x, y := np.sin(x), y])
    separated = passes.separate_outputs(graph, 3)
    assert len({tensor.value for tensor in separated.inputs + separated.outputs}) == 4


@pytest.mark.parametrize(("activation", "is_fused"), [(cynn.Tanh, True), (cynn.GELU, False)])
def test_training_fuses_an_activation_unless_backward_reads_its_input(activation, is_fused):
    assert (lower_for_training(parts.mlp(activation())).nodes[0].activation is not None) == is_fused


def test_backward_follows_the_loss_and_omits_unrequested_gradients():
    network = parts.mlp(cynn.GELU(), cynn.Linear(8, 8))
    network[0].trainable = False
    graph = lower_for_training(network)
    assert [(node.path, node.phase) for node in graph.nodes] == [
        *((path, Phase.FORWARD) for path in ("0", "2", "3", "")),
        ("3", Phase.BACKWARD),
        ("2", Phase.BACKWARD),
    ]
    assert not graph.nodes[-1].outputs


def test_statistics_phases_surround_batch_norm():
    phases = [
        n.phase for n in lower_for_training(parts.mlp(cynn.BatchNorm(8))).nodes if n.path == "1"
    ]
    assert phases == [
        Phase.STATISTICS, Phase.FINALIZE_STATISTICS, Phase.FORWARD,
        Phase.GRADIENT_STATISTICS, Phase.FINALIZE_GRADIENT_STATISTICS, Phase.BACKWARD,
    ]  # fmt: skip


def test_only_a_centered_input_becomes_float64():
    centered = trace(cynn.Sequential(cynn.Standardize(1, 2), parts.mlp()))
    assert list_names(center_before_narrowing(centered, [True]))[:2] == ["standardize", "narrow"]
    assert center_before_narrowing(centered, [False]) is centered
    assert center_before_narrowing(trace(parts.mlp()), [True]).inputs[0].value.dtype == np.float32
