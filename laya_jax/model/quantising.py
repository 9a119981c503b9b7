"""Quantising the encoder's weights once, in place of at each step."""

import jax
import jax.numpy as jnp
from flax import nnx

from laya_jax.kernels import int8
from laya_jax.kernels.warps import SLICE
from laya_jax.model.encoder import EncoderLayer
from laya_jax.model.network import DecisionModel
from laya_jax.model.stacking import copied


def with_int8_weights(model: DecisionModel) -> DecisionModel:
    """A model that gives the same logits on an int8 backend, and runs on no other."""
    model = copied(model)
    for layer in model.encoder.layers:
        if type(layer) is EncoderLayer:  # One that was edited into another kind runs as it is.
            linears = layer.qkv, layer.gate_up, layer.down
            kernels = _quantised(*(linear.kernel.get_value() for linear in linears))
            for linear, kernel in zip(linears, kernels, strict=True):
                linear.kernel = nnx.Param(kernel)
    return model


@jax.jit
def _quantised(qkv: jax.Array, gate_up: jax.Array, down: jax.Array) -> list[int8.Quantised]:
    # Outputs that are always zero spare GeGLU's result a copy when it is padded to whole slices.
    halves = gate_up.reshape(2, -1, gate_up.shape[1])
    halves = jnp.pad(halves, [(0, 0), (0, -halves.shape[1] % SLICE), (0, 0)])
    return [int8.reference(it) for it in (qkv, halves.reshape(-1, gate_up.shape[1]), down)]
