"""Memory planning, partitioning, and the optimised plan against the NumPy reference."""

import itertools

import numpy as np
import pytest
import reference
from hypothesis import assume, given
from hypothesis import strategies as st
from reference import assert_close

import cynn
from cynn.engine.schedule import Phase, Section, StageKind
from cynn.graph.ir import Mode, PlanOptions
from cynn.graph.memory import plan_memory
from cynn.graph.partitioning import choose_partitioning
from cynn.graph.passes import simplify
from cynn.graph.planner import lower, make_plan, schedule_stages
from cynn.graph.tracer import trace_network
from cynn.testing import graphs

KINDS = ["Linear", "Tanh", "GELU", "BatchNorm", "Dropout", "Residual", "Conv", "MaxPool"]


def trace_training(network, shapes, target_shapes):
    objective = cynn.Trainer(network, cynn.MeanSquaredError(), cynn.SGD(0))._objective
    return objective.trace_training([*shapes, *target_shapes], [False] * len(target_shapes), False)[
        0
    ]


@pytest.mark.parametrize("mode", [Mode.PREDICT, Mode.DIFFERENTIATE, Mode.TRAIN])
@given(graphs(KINDS, 14), st.sampled_from([2, 64, 4096]), st.sampled_from([1, 4]))
def test_live_buffers_never_overlap(mode, case, rows, threads):
    model, shapes = case[0], [x.shape[1:] for x in case[1]]
    graph = simplify(trace_network(model, shapes))
    if mode is Mode.TRAIN:
        assume(model.parameters())
        model = cynn.Model(x := [*map(cynn.Input, shapes)], [np.sin(y) for y in model(x)])
        graph = trace_training(model, shapes, [y.shape for y in graph.outputs])
    graph = lower(graph, PlanOptions(mode, model.dtype, rows, threads))
    stages = schedule_stages(graph, mode)
    allocations = plan_memory(graph, stages, rows)

    lifetimes = {}
    for stage_index, stage in enumerate(stages):
        for node_index, node in enumerate(stage.nodes):
            for value in set(node.values) & allocations.keys():
                start = end = (stage_index, node_index)
                if stage.kind is not StageKind.STANDALONE and not allocations[value].per_partition:
                    start, end = (stage_index, 0), (stage_index, np.inf)  # threads are not in step
                start = lifetimes.get(value, (start,))[0]
                if stages[start[0]].section < stage.section == Section.BACKWARD:
                    end = (np.inf, 0)  # backward may run again
                lifetimes[value] = start, end
                allocation = allocations[value]
                row_count = stage.get_microbatch_rows(rows) if allocation.per_partition else rows
                assert allocation.stop - allocation.start >= row_count * value.row_bytes
                assert not allocation.per_partition or start[0] == stage_index
    for (a, (a_start, a_end)), (b, (b_start, b_end)) in itertools.combinations(
        lifetimes.items(), 2
    ):
        first, second = allocations[a], allocations[b]
        if first.per_partition == second.per_partition and a_start <= b_end and b_start <= a_end:
            assert first.stop <= second.start or second.stop <= first.start


def test_inference_reuses_buffers(reused_buffers):
    def measure_workspace(depth):
        network = cynn.Sequential(*(cynn.Linear(64, 64) for _ in range(depth)))
        options = PlanOptions(Mode.PREDICT, network.dtype, 16, 1)
        return make_plan(simplify(trace_network(network, [(64,)])), options).workspace_bytes

    assert measure_workspace(30) == measure_workspace(3)


def test_gradient_memory_does_not_grow_with_the_thread_limit():
    network = cynn.Sequential(*(cynn.Linear(200, 200) for _ in range(8)))
    graph = trace_training(network, [(200,)], [(200,)])
    sizes = [
        make_plan(graph, PlanOptions(Mode.TRAIN, network.dtype, 64, threads)).workspace_bytes
        for threads in (16, 64)
    ]
    assert max(sizes) < 3 * sum(value.nbytes for value in network.parameters().values())


@given(st.sampled_from([2, 3, 5]), st.sampled_from([17, 32]), st.integers(0, 2**32 - 1))
def test_optimised_float32_step_matches_the_reference(threads, rows, seed):
    cynn.set_num_threads(threads)
    cynn.manual_seed(seed)
    network = cynn.Sequential(
        cynn.Conv2d(3, 32, 3, padding=1), cynn.BatchNorm(32), cynn.Tanh(),
        cynn.Conv2d(32, 32, 3, padding=1), cynn.Sigmoid(), cynn.Linear(32, 9), cynn.Tanh(),
        cynn.Flatten(), cynn.Linear(8 * 8 * 9, 150), cynn.Tanh(), cynn.Linear(150, 5),
    )  # fmt: skip
    options = PlanOptions(Mode.TRAIN, network.dtype, 32, threads)
    graph = lower(trace_training(network, [(8, 8, 3)], [(5,)]), options)
    nodes = {node.path: node for node in graph.nodes if node.phase is Phase.FORWARD}
    assert "Winograd" in type(nodes["3"].requirements.implementation).__name__
    assert nodes["5"].requirements.prepared_size and nodes["5"].activation is network[6]
    assert nodes["8"].requirements.standalone and nodes["8"].requirements.defers_parameter_grads
    assert choose_partitioning(schedule_stages(graph, Mode.TRAIN), options).fused_count > 1

    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(rows, 8, 8, 3)).astype(np.float32), rng.normal(size=(rows, 5))
    out, backward = reference.run(network, x)
    _, sums = backward(2 * (out - y) / 5)
    before = {name: value.copy() for name, value in network.parameters().items()}
    loss = cynn.Trainer(network, cynn.MeanSquaredError(), cynn.SGD(1)).step(x, y)
    assert loss == pytest.approx(np.square(out - y).mean(), 1e-4)
    scale = max(abs(total).max() for total in sums.values()) / rows
    for name, value in network.parameters().items():
        assert_close(before[name] - value, sums[name] / rows, 1e-4, scale)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("activation", [cynn.ReLU, cynn.Tanh, cynn.Identity])
@given(st.integers(1, 3), st.sampled_from([1, 3, 8, 20]), st.sampled_from([1, 2, 3]))
def test_batch_norm_with_a_fused_max_pool(dtype, activation, window, channels, threads):
    cynn.set_num_threads(threads)
    rng, shape = np.random.default_rng(0), (12, 6, channels)
    layers = cynn.Linear(channels, channels), cynn.BatchNorm(channels), activation()
    network = cynn.Sequential(*layers, cynn.MaxPool2d(window)).astype(dtype)
    network[1].gamma = rng.choice([-1.5, 0.5], channels)  # a negative one selects the minimum
    network[1].beta = rng.normal(size=channels)
    x, tolerance = rng.normal(size=(40, *shape)).astype(dtype), 1e3 * float(np.finfo(dtype).eps)
    out, backward = reference.run(network, x)
    options = PlanOptions(Mode.TRAIN, network.dtype, 64, threads)
    graph = lower(trace_training(network, [shape], [out.shape[1:]]), options)
    assert "maxpool" not in " ".join(node.operation.name for node in graph.nodes)

    y = rng.normal(size=out.shape)
    _, sums = backward(2 * (out - y) / out[0].size)
    before = {name: value.copy() for name, value in network.parameters().items()}
    loss = cynn.Trainer(network, cynn.MeanSquaredError(), cynn.SGD(1)).step(x, y)
    assert loss == pytest.approx(np.square(out - y).mean(), tolerance)
    for name, value in network.parameters().items():
        assert_close(before[name] - value, sums[name] / 40, tolerance, 1)
    network.set_train_mode(False)
    x[0, 0, 0] = np.nan
    np.testing.assert_allclose(network.predict(x), network.forward(x), tolerance, tolerance)


@pytest.mark.parametrize("threads", [2, 3, 7])
@pytest.mark.parametrize(
    "pool",
    [cynn.MaxPool2d(2), cynn.MaxPool2d(3, stride=2, padding=1), cynn.AvgPool2d(3, padding=1)],
    ids=repr,
)
def test_threads_share_one_image_and_one_row(pool, threads, rng):
    cynn.set_num_threads(threads)
    features = cynn.Sequential(cynn.Conv2d(2, 24, 5), pool, cynn.Flatten())
    width = reference.get_output_shape(features, (27, 30, 2))[0]
    network = cynn.Sequential(
        features, cynn.Linear(width, 200), cynn.GELU(), cynn.Linear(200, 170), cynn.Tanh()
    )
    x = rng.normal(size=(1, 27, 30, 2))
    options = PlanOptions(Mode.PREDICT, network.dtype, 1, threads, True)
    graph = lower(simplify(trace_network(network, [x.shape[1:]])), options)
    counts = choose_partitioning(schedule_stages(graph, Mode.PREDICT), options).counts
    assert min(counts.values()) > 1
    assert_close(network.freeze(x.shape[1:]).predict(x), reference.run(network, x)[0], 1e-5)
    reference.assert_matches_reference(network, x, np.float64)
