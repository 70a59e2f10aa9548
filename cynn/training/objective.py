"""What training minimises: a network, and a loss on each output that has one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from cynn import tables
from cynn.arguments import validate_real
from cynn.engine.operation import Operation
from cynn.engine.primitives import View
from cynn.engine.requirements import Shape
from cynn.graph.ir import Graph, Node, Tensor, Value, describe_operation
from cynn.graph.passes import simplify
from cynn.graph.tracer import Tracer
from cynn.layers.base import Layer
from cynn.layers.rescaling import Standardize
from cynn.layers.shapes import ChannelsFirst
from cynn.structure import Structure
from cynn.training.losses import CrossEntropy, Loss

type Losses = Loss | Sequence[Loss | None] | Mapping[str, Loss | None]
type LossWeights = Sequence[float] | Mapping[str, float] | None


class Term(NamedTuple):
    """One loss, on the network's output `output_index`."""

    loss: Loss
    weight: float
    output_index: int


class Comparison(NamedTuple):
    """The tensors of one term."""

    output: Tensor  # as `predict` returns it
    prediction: Tensor  # without a last layer that the loss replaces
    target: Tensor  # in the prediction's units
    last_operation: Operation | None  # of `output`
    is_target_scaled: bool


def _align_with_outputs(value: Any, structure: Structure, name: str, default: object) -> list[Any]:
    """A dict may omit outputs."""
    if structure.keys is None or not isinstance(value, Mapping):
        return structure.flatten(value, name)
    if unknown := [key for key in value if key not in structure.keys]:
        raise ValueError(
            f"{name} has the keys {unknown}, but the outputs are {list(structure.keys)}"
        )
    return [value.get(key, default) for key in structure.keys]


def _split_last_layer(x: Tensor, producers: Mapping[Value, Node]) -> tuple[Node | None, list[Node]]:
    """The last node that computes, and the nodes after it that only rearrange its output."""
    rearrangements: list[Node] = []
    node = producers.get(x.value)
    while node and node.operation._is_permutation:
        rearrangements.insert(0, node)
        node = producers.get(node.inputs[0].value)
    return node, rearrangements


def _check_class_axis(output: Tensor, target: Tensor, producers: Mapping[Value, Node]) -> None:
    """Refuse logits in PyTorch's order, ``(classes, ...)``. With equal sizes, both orders fit."""
    _, rearrangements = _split_last_layer(output, producers)
    moves = [node for node in rearrangements if not isinstance(node.operation, View)]
    if (
        moves
        and isinstance(moves[-1].operation, ChannelsFirst)
        and moves[-1].outputs[0].shape == output.shape
        and target.shape in (output.shape, output.shape[1:])
    ):
        raise ValueError(
            "CrossEntropy takes the classes on the last axis, but the network ends in "
            "ChannelsFirst: train Sequential(network, ChannelsLast()), or remove that layer"
        )


def _replay(tracer: Tracer, x: Tensor, nodes: list[Node]) -> Tensor:
    for node in nodes:
        x = tracer.apply(node.operation, x, shape=node.outputs[0].shape)
    return x


def _trace_comparison(
    tracer: Tracer, loss: Loss, output: Tensor, target: Tensor, producers: Mapping[Value, Node]
) -> Comparison:
    head, rearrangements = _split_last_layer(output, producers)
    if head is None:
        return Comparison(output, output, target, None, False)
    operation = head.operation
    keeps_classes = all(n.outputs[0].shape[-1:] == n.inputs[0].shape[-1:] for n in rearrangements)
    info = describe_operation(operation)
    if loss._includes_activation(info) and (operation._activation_params or keeps_classes):
        prediction = _replay(tracer, head.inputs[0], rearrangements)
        return Comparison(output, prediction, target, operation, False)
    loss._check_last_operation(info)
    if (
        isinstance(operation, Standardize)
        and operation.inverted
        and loss._compares_values
        and target.value.width == output.value.width
    ):
        # The targets go through the same rearrangements backward, the scaling, and forward again.
        scaled = tracer.view(target, output.shape)
        for node in reversed(rearrangements):
            scaled = node.operation._trace_inverse(tracer, scaled, node.inputs[0].shape)
        scaled = _replay(tracer, tracer.apply(operation._get_inverse(), scaled), rearrangements)
        prediction = _replay(tracer, head.inputs[0], rearrangements)
        return Comparison(output, prediction, tracer.view(scaled, target.shape), operation, True)
    return Comparison(output, output, target, operation, False)


class Objective:
    """The weighted sum of `terms`. Targets come in `target_structure`."""

    def __init__(self, network: Layer, loss: Losses, loss_weights: LossWeights) -> None:
        outputs = network._output_structure
        losses = [loss] * outputs.leaf_count
        if isinstance(loss, Mapping | list | tuple):
            losses = _align_with_outputs(loss, outputs, "loss", None)
        weights = [1.0] * outputs.leaf_count
        if loss_weights is not None:
            weights = _align_with_outputs(loss_weights, outputs, "loss_weights", 1.0)
        self.network = network
        self.terms: list[Term] = []
        for index, (entry, weight) in enumerate(zip(losses, weights, strict=True)):
            if isinstance(entry, Loss):
                self.terms.append(Term(entry, validate_real("a loss weight", weight, 0), index))
            elif entry is not None or outputs.length is None:
                actual = entry if isinstance(entry, type) else type(entry).__name__
                raise ValueError(f"expected an instance of cynn.Loss, got {actual}")
        if not self.terms:
            raise ValueError("loss must give at least one output a loss")
        self.target_structure = outputs
        if outputs.keys is not None:
            keys = tuple(outputs.keys[term.output_index] for term in self.terms)
            self.target_structure = Structure(len(keys), keys)
        self.target_names = self._select(self.target_structure.name_leaves("y"))

    def _select[T](self, leaves: Sequence[T]) -> list[T]:
        """In a list of targets, an output without a loss has a placeholder."""
        if len(leaves) == len(self.terms):
            return list(leaves)
        return [leaves[term.output_index] for term in self.terms]

    def flatten_targets(self, y: object) -> list[Any]:
        return self._select(self.target_structure.flatten(y, "y"))

    def unflatten_targets(self, targets: Sequence[Any]) -> Any:
        if self.target_structure.keys is not None:
            return self.target_structure.unflatten(targets)
        by_index = dict(zip((term.output_index for term in self.terms), targets, strict=True))
        count = self.target_structure.leaf_count
        return self.target_structure.unflatten([by_index.get(index) for index in range(count)])

    def get_target_columns(self, leaves: Sequence[object]) -> list[tables.Columns | None]:
        """The column order of each table of targets. Disjoint names replace the stored ones."""
        known, columns = self.network._get_output_columns(), []
        for term, leaf in zip(self.terms, leaves, strict=True):
            expected, actual = known[term.output_index], tables.get_column_names(leaf)
            columns.append(expected if expected and set(expected) & set(actual or ()) else actual)
        return columns

    def get_columns(self) -> list[tables.Columns | None]:
        return [*self.network._get_input_columns(), *self.network._get_output_columns()]

    @contextmanager
    def restore_columns_on_error(self) -> Iterator[None]:
        layers = self.network._runtime.layers
        names = [(layer._column_names, layer._target_column_names) for layer in layers]
        try:
            yield
        except BaseException:
            for layer, original in zip(layers, names, strict=True):
                layer._column_names, layer._target_column_names = original
            raise

    def record_columns(self, x: object, y: object) -> None:
        """Keep the column names of data that the network has been trained on."""
        self.network._record_input_columns(x)
        known = self.network._get_output_columns()
        columns = self.get_target_columns(self.flatten_targets(y))
        if any(columns):
            for term, names in zip(self.terms, columns, strict=True):
                known[term.output_index] = names or known[term.output_index]
            self.network._target_column_names = tuple(known)

    def trace_comparisons(self, tracer: Tracer, shapes: Sequence[Shape]) -> list[Comparison]:
        """Trace the network. `shapes` are those of the inputs, and then of the targets."""
        tensors = [tracer.add_input(shape) for shape in shapes]
        outputs = tracer.call(self.network, tensors[: -len(self.terms)])
        producers = tracer.build_graph(()).find_producers()
        comparisons = []
        for term, target in zip(self.terms, tensors[-len(self.terms) :], strict=True):
            if isinstance(term.loss, CrossEntropy):
                _check_class_axis(outputs[term.output_index], target, producers)
            term.loss._check_shapes(outputs[term.output_index].shape, target.shape)
            comparisons.append(
                _trace_comparison(tracer, term.loss, outputs[term.output_index], target, producers)
            )
        return comparisons

    def trace_training(
        self, shapes: Sequence[Shape], integer_targets: Sequence[bool], is_weighted: bool
    ) -> tuple[Graph, list[Shape]]:
        """Return the forward pass with its loss nodes, and the shape that each loss sees."""
        tracer = Tracer(self.network.dtype, training=True)
        comparisons = self.trace_comparisons(tracer, shapes)
        row_weights = [tracer.add_input(())] if is_weighted else []
        gradients = [
            tracer.apply(
                term.loss._create_operation(term.weight, is_integer and not entry.is_target_scaled),
                entry.prediction,
                entry.target,
                *row_weights,
            )
            for term, entry, is_integer in zip(
                self.terms, comparisons, integer_targets, strict=True
            )
        ]
        return simplify(tracer.build_graph(gradients)), [e.prediction.shape for e in comparisons]
