"""The same model in the form that a use needs: stacked, quantised or rematerialised.

A GPU step that is one long graph starts only after the host has prepared all of it. A loop's body
is prepared once and launched while earlier rounds run, and its weights are a few stacked arrays.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from laya_jax.kernels import int8
from laya_jax.kernels.backend import Backend
from laya_jax.kernels.residual import Residual
from laya_jax.kernels.warps import SLICE
from laya_jax.kernels.weights import UNTUNED, Stacked
from laya_jax.model.encoder import EncoderLayer, LayerInputs
from laya_jax.model.head import HeadLayer
from laya_jax.model.layers import Linear
from laya_jax.model.network import DecisionModel

Module = TypeVar("Module", bound=nnx.Module)


class Repeated(nnx.Module):
    """Does what `first` and then `rest` do, given that `rest` repeats every `period` layers."""

    def __init__(self, first: EncoderLayer, rest: Sequence[EncoderLayer], period: int) -> None:
        self.rounds = len(rest) // period
        self.first_is_global = first.is_global
        # The first layer has no attention norm, so it runs outside the loop. Its weights still lead
        # each stack, because it then needs no kernels compiled for it alone.
        leading = copied(first)
        leading.attention_norm = first.mlp_norm
        self.block = nnx.List(_stack([leading, *rest[offset::period]]) for offset in range(period))

    def __call__(
        self, stream: Residual, layer_inputs: Mapping[bool, LayerInputs], backend: Backend
    ) -> Residual:
        def run_block(index: jax.Array, stream: Residual) -> Residual:
            for stacked in self.block:
                stream = _layer(stacked, index)(stream, layer_inputs, backend)
            return stream

        first = _layer(self.block[0], 0)
        first.attention_norm, first.is_global = None, self.first_is_global
        return jax.lax.fori_loop(
            1, 1 + self.rounds, run_block, first(stream, layer_inputs, backend)
        )


def with_stacked_layers(model: DecisionModel) -> DecisionModel:
    """A model with the same logits whose repeating layers are one `Repeated`, on copied weights."""
    first, *rest = model.encoder.layers
    # A model that was edited into another shape runs as it is.
    if not rest or type(first) is not EncoderLayer or _types(first) != _types(rest[0])[1:]:
        return model
    shapes = [(jax.tree.structure(layer), _types(layer)) for layer in rest]
    for period in range(1, len(rest) // 2 + 1):
        if shapes[period:] == shapes[:-period]:
            looped = len(rest) - len(rest) % period
            stacked = copied(model)
            layers: list[Any] = [Repeated(first, rest[:looped], period), *rest[looped:]]
            stacked.encoder.layers = nnx.List(layers)
            return stacked
    return model


def _stack(layers: Sequence[EncoderLayer]) -> EncoderLayer:
    columns = zip(*map(jax.tree.leaves, layers), strict=True)
    return jax.tree.unflatten(jax.tree.structure(layers[-1]), _stack_each(list(columns)))


@jax.jit
def _stack_each(columns: list[tuple[jax.Array, ...]]) -> list[jax.Array]:
    return [jnp.stack(column) for column in columns]


def _layer(stacked: EncoderLayer, index: jax.Array | int) -> EncoderLayer:
    position = jnp.asarray(index, jnp.int32).reshape(1)
    return jax.tree.map(lambda stack: Stacked(stack, position), stacked)


def copied(module: Module) -> Module:
    """New modules around the same weights."""
    return jax.tree.map(lambda weight: weight, module)


def _types(layer: EncoderLayer) -> list[tuple[Any, Any]]:
    return [(weight.shape, weight.dtype) for weight in jax.tree.leaves(layer)]


def with_int8_weights(model: DecisionModel) -> DecisionModel:
    """A model that gives the same logits on an int8 backend, and runs on no other."""
    model = copied(model)
    for layer in (*model.encoder.layers, *model.head):
        # One that was edited into another kind runs as it is.
        if type(layer) is EncoderLayer:
            _replace(int8.reference, layer.qkv, layer.down)
            _replace(_quantised_gate_up, layer.gate_up)
        elif type(layer) is HeadLayer:
            _replace(int8.reference, layer.qkv, layer.up, layer.down)
    return model


def _replace(quantised: Callable[[jax.Array], Any], *linears: Linear) -> None:
    for linear in linears:
        kernel = linear.kernel.get_value()
        # Tuning would delay `load`, and could round otherwise in another process. Only the
        # outermost `jit` may have options.
        options = None if isinstance(kernel, jax.core.Tracer) else UNTUNED
        linear.kernel = nnx.Param(jax.jit(quantised, compiler_options=options)(kernel))


def _quantised_gate_up(kernel: jax.Array) -> int8.Quantised:
    """Outputs that are always zero spare GeGLU's result a copy to pad it to whole slices."""
    halves = kernel.reshape(2, -1, kernel.shape[1])
    halves = jnp.pad(halves, [(0, 0), (0, -halves.shape[1] % SLICE), (0, 0)])
    return int8.reference(halves.reshape(-1, kernel.shape[1]))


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
