"""Forward and backward passes outside a Trainer: for sparse input, and for L-BFGS."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

import cynn
from cynn.sklearn.internals import Array, list_layers, list_trainable_names

_BLOCK_SIZE = 1 << 18  # elements densified at a time, so that they stay in cache
# Features per row. With 100 outputs and 4,000 rows, converting to CSC broke even at 5,000 features
# and took a third of the CPU time at 50,000.
_MIN_CSC_ASPECT_RATIO = 4
_MIN_PREDICTION_ROWS = 32
_MIN_TRAINING_ROWS = 256  # a default batch stays in one block, for BatchNorm's statistics


def flatten_layers(network: cynn.Layer) -> list[cynn.Layer]:
    """Return the layers that `network` applies in turn, through nested Sequentials."""
    if not isinstance(network, cynn.Sequential):
        return [network]
    return [layer for child in network for layer in flatten_layers(child)]


def has_layer(network: cynn.Layer, layer_type: type[cynn.Layer]) -> bool:
    return any(isinstance(layer, layer_type) for layer in list_layers(network))


def compute_batch_bounds(row_count: int, batch_size: int, min_rows: int) -> Array:
    """A last batch of fewer than `min_rows` rows joins the one before it."""
    return np.append(np.arange(0, max(1, row_count - min_rows + 1), batch_size), row_count)


def _iterate_blocks(x: Any, min_block_rows: int) -> Iterator[slice]:
    row_count, width = x.shape
    bounds = compute_batch_bounds(row_count, max(min_block_rows, _BLOCK_SIZE // width), 2)
    return (slice(start, stop) for start, stop in pairwise(bounds.tolist()))


def _slice_rows(x: Any, rows: slice) -> Any:
    return x if rows.stop - rows.start == x.shape[0] else x[rows]  # sparse slices are copies


def _apply_sparse_linear(layer: cynn.Linear, x: Any) -> Array:
    row_count, feature_count = x.shape
    if x.nnz > feature_count >= _MIN_CSC_ASPECT_RATIO * row_count:
        x = x.tocsc()  # read the large weights in order, and scatter into the small output
    # In the weights' dtype and storage order, so that SciPy does not copy them.
    output: Array = x.astype(layer.dtype, copy=False) @ layer.weight.T
    if layer.has_bias:
        output += layer.bias
    return output


def predict(network: cynn.Layer, x: Any) -> Array:
    """`network.predict`, for sparse `x` too. A leading Linear uses the sparse product."""
    if not sparse.issparse(x):
        return network.predict(x)
    first, *remaining = flatten_layers(network)
    if not isinstance(first, cynn.Linear):
        x = x.tocsr()
        blocks = _iterate_blocks(x, _MIN_PREDICTION_ROWS)
        return np.concatenate([network.predict(x[rows].toarray()) for rows in blocks])
    output = _apply_sparse_linear(first, x)
    for layer in remaining:  # each layer caches its plan; a new Sequential would plan again
        output = layer.predict(output)
    return output


class GradientPass:
    """Computes scikit-learn's objective on a batch, and writes the layers' gradients.

    The objective is ``(sum(weights * losses) + alpha / 2 * sum(W**2)) / sum(weights)``, where W
    is every trainable parameter with several axes. Like a Trainer, it applies the loss before a
    classifier's output layer, or before a final inverse Standardize.
    """

    def __init__(self, network: cynn.Layer, loss: cynn.Loss, alpha: float, is_sparse: bool) -> None:
        self.loss, self.alpha = loss, alpha
        layers = flatten_layers(network)
        last, self.target_scaler = layers[-1], None
        if isinstance(loss, cynn.CrossEntropy | cynn.BinaryCrossEntropy):
            layers.pop()
        elif isinstance(last, cynn.Standardize) and last.inverted:
            self.target_scaler = last.inverse()
            layers.pop()
        self.sparse_layer: cynn.Linear | None = None
        if is_sparse and isinstance(layers[0], cynn.Linear):
            self.sparse_layer, layers = layers[0], layers[1:]
        self.densifies = is_sparse and self.sparse_layer is None
        self.body = cynn.Sequential(*layers or [cynn.Identity().astype(network.dtype)])
        values, gradients = network.parameters(), network.gradients()
        names = list_trainable_names(network)
        self.parameters = [values[name] for name in names]
        self.gradients = [gradients[name] for name in names]

    def iterate_blocks(self, x: Any) -> Iterator[slice]:
        """The whole batch, unless it must be densified."""
        if self.densifies:
            return _iterate_blocks(x, _MIN_TRAINING_ROWS)
        return iter([slice(0, x.shape[0])])

    def _initialize_gradients(self, weight_sum: float) -> float:
        """Set the gradients to the penalty's, and return the penalty."""
        decay, square_sum = self.alpha / weight_sum, 0.0
        for value, gradient in zip(self.parameters, self.gradients, strict=True):
            if value.ndim > 1 and decay:
                np.multiply(value, decay, out=gradient)
                # Not BLAS, whose threads would compete with the network's.
                square_sum += float(np.einsum("...i,...i", value.T, value.T).sum(dtype=np.float64))
            else:
                gradient.fill(0)
        return decay * square_sum / 2

    def compute_body_input(self, x: Any) -> Array:
        if self.sparse_layer is not None:
            return _apply_sparse_linear(self.sparse_layer, x)
        return x.toarray() if self.densifies else x  # type: ignore[no-any-return]

    def _run_block(self, x: Any, y: Array, weights: Array | None, weight_sum: float) -> float:
        body_input, scale = self.compute_body_input(x), len(y) / weight_sum
        if self.target_scaler is not None:
            y = self.target_scaler.predict(y)
        mean_loss, output_grad = self.loss.compute(self.body.forward(body_input), y, weights)
        output_grad *= scale
        input_grad = self.body.backward(body_input, output_grad)
        if (layer := self.sparse_layer) is not None and layer.trainable:
            input_grad = input_grad / len(y)
            weight_grad, bias_grad = layer.grad_weight.T, input_grad.sum(0)
            weight_grad += x.astype(layer.dtype, copy=False).T @ input_grad
            if layer.has_bias:
                layer.grad_bias += bias_grad
        return mean_loss * scale

    def run(self, x: Any, y: Array, weights: Array | None) -> float:
        """Return the objective. The network must be in training mode."""
        weight_sum = len(y) if weights is None else float(weights.sum(dtype=np.float64)) or 1
        with np.errstate(over="ignore", invalid="ignore"):  # the callers check the result
            total = self._initialize_gradients(weight_sum)
            for rows in self.iterate_blocks(x):
                block_weights = None if weights is None else weights[rows]
                total += self._run_block(_slice_rows(x, rows), y[rows], block_weights, weight_sum)
        return total

    def update_running_statistics(self, x: Any) -> None:
        """Make each BatchNorm's running statistics those of `x` at the current parameters."""
        layers = [
            layer
            for layer in list_layers(self.body)
            if isinstance(layer, cynn.BatchNorm) and layer.trainable and layer.momentum < 1
        ]
        if not layers:
            return
        for layer in layers:
            layer.running_mean[...] = layer.running_var[...] = 0
        blocks = list(self.iterate_blocks(x))
        for rows in blocks:
            self.body.forward(self.compute_body_input(_slice_rows(x, rows)))
        for layer in layers:  # the bias correction of a moving average that started at 0
            layer.running_mean /= 1 - layer.momentum ** len(blocks)
            layer.running_var /= 1 - layer.momentum ** len(blocks)
