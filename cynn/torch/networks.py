"""From a converted graph to a `Sequential` or a `Model`."""

from collections.abc import Sequence

import cynn
from cynn.model.program import Program
from cynn.model.program import Step as ProgramStep
from cynn.structure import SINGLE, Structure
from cynn.torch.graph import Graph, Size

type DeclaredShape = tuple[int | None, ...]


def is_chain(graph: Graph, inputs: Structure, outputs: Structure) -> bool:
    """Whether each call reads the previous one's output alone, and no layer repeats."""
    calls = graph.list_calls()
    steps = [graph.inputs[0].step, *(step for step, _ in calls)]
    return (
        inputs == outputs == SINGLE
        and all(step.inputs == (previous,) for previous, (step, _) in zip(steps, calls))  # noqa: B905
        and len({layer for _, layer in calls}) == len(calls)
    )


def get_input_shapes(graph: Graph) -> list[DeclaredShape]:
    return [
        tuple(None if size is Size.UNKNOWN else size for size in x.shape[1:]) for x in graph.inputs
    ]


def create_shape_check(shape: Sequence[int | None]) -> cynn.Model:
    """An identity that rejects samples of any other shape."""
    x = cynn.Input(shape)
    return cynn.Model(x, x)


def create_model(graph: Graph, inputs: Structure, outputs: Structure) -> cynn.Model:
    """Build the program directly: without an example, no sizes are known to infer shapes from."""
    indices = {x.step: index for index, x in enumerate(graph.inputs)}
    keys: dict[cynn.Layer, str] = {}
    steps = []
    for step, layer in graph.list_calls():
        is_operator = type(layer).__module__.startswith("cynn.operators")
        target = layer if is_operator else keys.setdefault(layer, str(len(keys)))
        steps.append(ProgramStep(target, tuple(indices[x] for x in step.inputs)))
        indices[step] = len(indices)
    program = Program(
        tuple(get_input_shapes(graph)),
        (None,) * len(graph.inputs),
        tuple(steps),
        tuple(indices[step] for step in graph.outputs),
    )
    return cynn.Model._from_config(
        {"layers": list(keys), "inputs": inputs, "outputs": outputs, "program": program.to_config()}
    )
