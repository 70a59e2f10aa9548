"""`Trainer.minimize`: L-BFGS on the gradients of the training plan."""

import math
from typing import TYPE_CHECKING

import numpy as np

from cynn.layers.dropout import Dropout
from cynn.training import adapter
from cynn.training.data import Array, Dataset
from cynn.training.lbfgs import LbfgsResult, minimize_lbfgs
from cynn.training.weights import normalize_weights

if TYPE_CHECKING:
    from cynn.training.trainer import Trainer


def minimize_objective(
    trainer: Trainer,
    x: object,
    y: object,
    sample_weight: object,
    max_iterations: int,
    history_size: int,
) -> LbfgsResult:
    if any(isinstance(layer, Dropout) and layer.p for _, layer in trainer.network._list_layers()):
        raise ValueError("minimize needs a deterministic loss, but the network has Dropout")
    data = Dataset.from_arguments(trainer._objective, x, y, sample_weight)
    batch = normalize_weights(data, trainer._communicator).read_rows(data.rows)
    step_info = adapter.plan_step(trainer, batch, batch.row_count)
    adapter.check_inputs(trainer, batch)
    adapter.check_targets(trainer, batch, step_info.output_shapes)
    arrays = [  # integer dtypes are kept, so that a Python loss receives int64 targets
        np.ascontiguousarray(array, dtype if array.dtype.kind == "f" else None)
        for array, dtype in zip(batch.arrays, step_info.dtypes, strict=True)
    ]
    row_count = sum(trainer._communicator.all_gather(batch.row_count))
    parameters = [parameter.storage for _, parameter, _ in trainer._get_last_gradients()]

    def compute_loss_and_gradients() -> tuple[float, list[Array]]:
        try:
            loss = trainer._step(arrays, 0, False)
        except FloatingPointError:
            loss = math.inf
        sums = [total for *_, total in trainer._get_last_gradients()]
        return loss, [
            (g / row_count).reshape(p.shape) for g, p in zip(sums, parameters, strict=True)
        ]

    result = minimize_lbfgs(
        parameters,
        compute_loss_and_gradients,
        max_iterations=max_iterations,
        history_size=history_size,
    )
    compute_loss_and_gradients()
    trainer._copy_last_statistics()
    trainer._objective.record_columns(x, y)
    trainer._options.steps += result.iteration_count
    return result
