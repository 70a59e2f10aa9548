from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import disjoint_base

from cynn.engine.executor import Executor
from cynn.engine.parameter import Parameter
from cynn.engine.requirements import Shape
from cynn.layers.base import Layer
from cynn.training.objective import Losses, LossWeights, Objective
from cynn.training.optimizers import Optimizer
from cynn.training.training_step import TrainingOptions

@disjoint_base
class StepRunner:
    def _step(
        self, arrays: list[NDArray[Any]], lr_factor: float, updates: bool = True
    ) -> float: ...
    network: Layer
    loss: Losses
    optimizer: Optimizer
    loss_weights: LossWeights
    _objective: Objective
    _options: TrainingOptions
    _executor: Executor
    def __init__(
        self, network: Layer, loss: Losses, optimizer: Optimizer, loss_weights: LossWeights = None
    ) -> None: ...
    def step(self, x: Any, y: Any, weights: ArrayLike | None = None) -> float: ...
    def _check_values(self, arrays: list[NDArray[Any]], output_shapes: list[Any]) -> None: ...
    def _get_last_gradients(self) -> list[tuple[Layer, Parameter, NDArray[Any]]]: ...
    def _copy_last_statistics(self) -> None: ...
    def _plan_step(
        self, arrays: list[NDArray[Any]], rows: int
    ) -> tuple[list[Shape], tuple[np.dtype[Any], ...], int, float]: ...
    def _run_batches(
        self,
        arrays: list[NDArray[Any]],
        integer_targets: tuple[bool, ...] | None,
        order: NDArray[Any] | None,
        bounds: NDArray[Any],
        lr_factors: NDArray[Any],
    ) -> float: ...
