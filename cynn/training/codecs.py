"""What a file stores of a loss, an optimizer and a Trainer."""

from collections.abc import Callable

import numpy as np

from cynn.layers.base import Layer
from cynn.state import Codec, Config, State, check_arrays, register_codec
from cynn.training.losses import Loss
from cynn.training.optimizers import Optimizer
from cynn.training.trainer import Trainer


@register_codec
class LossCodec(Codec[Loss]):
    base_class = Loss
    compute_methods = ("_forward", "_backward")

    def get_config(self, instance: Loss) -> Config:
        return instance.config()


@register_codec
class OptimizerCodec(Codec[Optimizer]):
    base_class = Optimizer
    compute_methods = ("_update",)

    def get_config(self, instance: Optimizer) -> Config:
        return instance.config()

    def get_state(self, instance: Optimizer, is_saved: Callable[[object], bool]) -> State:
        parameter_states = [
            [layer, name, state]
            for (layer, name), state in list(instance._state.items())
            if is_saved(layer)
        ]
        return {"lr": instance.lr, "parameter_states": parameter_states}

    def set_state(self, instance: Optimizer, state: State) -> None:
        states = {}
        for layer, name, parameter_state in state["parameter_states"]:
            storage = {item.name: item.storage for item in layer._get_parameters()}[name]
            if instance._moments is not None:
                expected = dict.fromkeys(instance._moments, storage) | {"steps": np.zeros(1, "i8")}
                description = f"{layer.name}: for {name}, optimizer state"
                check_arrays(description, parameter_state, expected)
                parameter_state = {
                    key: array.astype(expected[key].dtype, copy=False)
                    for key, array in parameter_state.items()
                }
            states[layer, name] = parameter_state
        instance.__setstate__((state["lr"], states, {}))


@register_codec
class TrainerCodec(Codec[Trainer]):
    base_class = Trainer
    requires_restored_arguments = True

    def get_class(self, instance: Trainer) -> type[Trainer]:
        return Trainer  # also for a subclass, which has no config()

    def get_config(self, instance: Trainer) -> Config:
        names = ["network", "loss", "optimizer", "loss_weights"]
        return {
            name: value for name in names if (value := getattr(instance, name, None)) is not None
        }

    def construct(self, cls: type[Trainer], config: Config) -> Trainer:
        return cls(**config, rng=0)  # the state has the seed

    def get_state(self, instance: Trainer, is_saved: Callable[[object], bool]) -> State:
        return instance._progress

    def set_state(self, instance: Trainer, state: State) -> None:
        instance.__setstate__(state)
        if instance._best.state:
            check_arrays("best-epoch parameter", instance._best.state, instance.network.state())

    def get_network(self, instance: Trainer) -> Layer:
        return instance.network

    def get_step_count(self, instance: Trainer) -> int:
        return instance.steps
