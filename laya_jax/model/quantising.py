"""Quantising the layers' weights once, in place of at each step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from laya_jax.kernels import int8
from laya_jax.kernels.warps import SLICE
from laya_jax.model.encoder import EncoderLayer
from laya_jax.model.head import HeadLayer
from laya_jax.model.layers import Linear
from laya_jax.model.network import DecisionModel
from laya_jax.model.stacking import copied


def with_int8_weights(model: DecisionModel) -> DecisionModel:
    """A model that gives the same logits on an int8 backend, and runs on no other."""
    model = copied(model)
    for layer in (*model.encoder.layers, *model.head):
        # One that was edited into another kind runs as it is.
        if type(layer) is EncoderLayer:
            _replace(_quantised, layer.qkv, layer.down)
            _replace(_quantised_gate_up, layer.gate_up)
        elif type(layer) is HeadLayer:
            _replace(_quantised, layer.qkv, layer.up, layer.down)
    return model


def _replace(quantised: Callable[[jax.Array], Any], *linears: Linear) -> None:
    for linear in linears:
        linear.kernel = nnx.Param(quantised(linear.kernel.get_value()))


_quantised = jax.jit(int8.reference)


@jax.jit
def _quantised_gate_up(kernel: jax.Array) -> int8.Quantised:
    """Outputs that are always zero spare GeGLU's result a copy to pad it to whole slices."""
    halves = kernel.reshape(2, -1, kernel.shape[1])
    halves = jnp.pad(halves, [(0, 0), (0, -halves.shape[1] % SLICE), (0, 0)])
    return int8.reference(halves.reshape(-1, kernel.shape[1]))
