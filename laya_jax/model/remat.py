"""Running each encoder layer again in the backward pass, which bounds a gradient's memory."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from laya_jax.kernels.backend import Backend
from laya_jax.kernels.residual import Residual
from laya_jax.model.encoder import LayerInputs
from laya_jax.model.network import DecisionModel
from laya_jax.model.stacking import copied


class _Rematerialised(nnx.Module):
    def __init__(self, layer: nnx.Module) -> None:
        self.layer = layer

    def __call__(
        self, stream: Residual, layer_inputs: Mapping[bool, LayerInputs], backend: Backend
    ) -> Residual:
        run = jax.checkpoint(lambda layer, *inputs: layer(*inputs, backend))
        return run(self.layer, stream, layer_inputs)


def rematerialised(model: DecisionModel) -> DecisionModel:
    """A new model on the same weights, whose encoder layers keep only their inputs."""
    model = copied(model)
    layers: list[Any] = list(map(_Rematerialised, model.encoder.layers))
    model.encoder.layers = nnx.List(layers)
    return model
