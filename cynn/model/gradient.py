"""`cynn.gradient`: a pass that adds the derivative as ordinary forward nodes."""

from cynn.engine.primitives import Add, Fill
from cynn.graph import ir
from cynn.graph.tracer import Tracer
from cynn.layers.base import Layer
from cynn.model.derivatives import differentiate_node
from cynn.model.program import collect_calls, compile_program
from cynn.model.tensor import Tensor, get_trial_shape, list_trial_sizes, record_call


class Gradient(Layer):
    """The gradient of the sum of each sample's `output` with respect to `x`."""

    _input_counts = (2,)

    def _trace(self, tracer: Tracer, *inputs: ir.Tensor) -> ir.Tensor:
        output, x = inputs
        dependent, nodes = {x.value}, []
        for node in tracer.nodes:
            if any(tensor.value in dependent for tensor in node.inputs):
                dependent.update(tensor.value for tensor in node.outputs)
                nodes.append(node)
        if output.value not in dependent:  # such as the derivative of a linear function
            return tracer.apply(Fill(0), shape=x.shape)

        gradients = {output.value: tracer.apply(Fill(1), shape=output.shape)}
        for node in reversed(nodes):
            if not (output_grad := gradients.get(node.outputs[0].value)):
                continue
            for index, tensor in enumerate(node.inputs):
                if tensor.value in dependent:
                    gradient = differentiate_node(tracer, node, output_grad, index)
                    earlier = gradients.get(tensor.value)
                    gradients[tensor.value] = (
                        tracer.apply(Add(), earlier, gradient) if earlier else gradient
                    )
        return gradients[x.value]


def gradient(output: Tensor, input: Tensor) -> Tensor:
    """Return the gradient of the sum of each sample's `output` with respect to `input`.

    The result trains, saves, freezes and exports like any tensor, and can be differentiated once
    more. The path between the two may hold `Linear`, activations, `Softmax`, `LayerNorm`,
    `Standardize`, shape layers, containers and `Tensor` operators.

    Parameters
    ----------
    output, input : Tensor

    Returns
    -------
    Tensor
        Shaped like `input`.

    Raises
    ------
    ValueError
        Naming a layer on that path that has no derivative rule.
    """
    if not isinstance(output, Tensor) or not isinstance(input, Tensor):
        raise ValueError(
            f"gradient takes two Tensors, got {type(output).__name__} and {type(input).__name__}"
        )
    sources = [output, *(x for call in collect_calls([output])[1] for x in call.inputs)]
    if not any(x is input for x in sources):
        raise ValueError("gradient(output, input): output was not computed from input")
    sizes = list_trial_sizes([output, input])
    shapes = {size: get_trial_shape(input, size) for size in sizes}
    result = record_call(Gradient(), [output, input], [shapes], True)[0]

    # One trace, so that an unsupported layer is reported now. Training mode includes Dropout.
    roots, _ = collect_calls([result])
    program, layers = compile_program(roots, [result])
    tracer = Tracer(Gradient().dtype, training=True)
    program.trace(tracer, layers, [tracer.add_input(get_trial_shape(x, sizes[0])) for x in roots])
    return result
