"""Running the encoder's repeating block of layers as a loop.

A GPU step that is one long graph starts only after the host has prepared all of it. A loop's body
is prepared once and launched while earlier rounds run, and its weights are a few stacked arrays.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from laya_jax.kernels.backend import Backend
from laya_jax.kernels.residual import Residual
from laya_jax.kernels.weights import Stacked
from laya_jax.model.encoder import EncoderLayer, Geometry
from laya_jax.model.network import DecisionModel


class Repeated(nnx.Module):
    """Does what `layers` do in turn, given that they repeat every `period` layers."""

    def __init__(self, layers: Sequence[EncoderLayer], period: int) -> None:
        self.rounds = len(layers) // period
        self.block = nnx.List(
            jax.tree.map(lambda *weights: jnp.stack(weights), *layers[offset::period])
            for offset in range(period)
        )

    def __call__(
        self, stream: Residual, geometries: Mapping[bool, Geometry], backend: Backend
    ) -> Residual:
        def run_block(round_index: jax.Array, stream: Residual) -> Residual:
            index = round_index.astype(jnp.int32).reshape(1)
            for stacked in self.block:
                layer = jax.tree.map(lambda stack: Stacked(stack, index), stacked)
                stream = layer(stream, geometries, backend)
            return stream

        return jax.lax.fori_loop(0, self.rounds, run_block, stream)


def with_stacked_layers(model: DecisionModel) -> DecisionModel:
    """A model with the same logits whose repeating layers are one `Repeated`, on copied weights."""
    first, *rest = model.encoder.layers
    shapes = [(jax.tree.structure(layer), _types(layer)) for layer in rest]
    for period in range(1, len(rest) // 2 + 1):
        if shapes[period:] == shapes[:-period]:
            looped = len(rest) - len(rest) % period
            stacked = jax.tree.map(lambda weight: weight, model)
            layers = [first, Repeated(rest[:looped], period), *rest[looped:]]
            stacked.encoder.layers = nnx.List(layers)
            return stacked
    return model


def _types(layer: EncoderLayer) -> list[tuple[object, object]]:
    return [(weight.shape, weight.dtype) for weight in jax.tree.leaves(layer)]
