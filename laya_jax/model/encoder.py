"""The ModernBERT encoder."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx

from laya_jax.kernels.attention.mask import AttentionMask
from laya_jax.kernels.backend import Backend
from laya_jax.kernels.residual import Residual
from laya_jax.kernels.rope import Rotation
from laya_jax.model.batch import Batch
from laya_jax.model.config import ModelConfig
from laya_jax.model.layers import LayerNorm, Linear


class LayerInputs(NamedTuple):
    """What all global layers, or all local ones, need to know of a batch."""

    rotation: Rotation
    plan: Any  # The mask, in the backend's own form.


class EncoderLayer(nnx.Module):
    def __init__(self, config: ModelConfig, index: int, *, rngs: nnx.Rngs) -> None:
        width, epsilon = config.width, config.norm_epsilon
        self.heads = config.heads
        self.is_global = config.global_layers[index]
        # The first layer reads the embeddings, which are normalised already.
        self.attention_norm = (
            LayerNorm(width, use_bias=False, epsilon=epsilon) if index else nnx.data(None)
        )
        self.qkv = Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.out = Linear(width, width, use_bias=False, rngs=rngs)
        self.mlp_norm = LayerNorm(width, use_bias=False, epsilon=epsilon)
        self.gate_up = Linear(width, 2 * config.mlp_width, use_bias=False, rngs=rngs)
        self.down = Linear(config.mlp_width, width, use_bias=False, rngs=rngs)

    def __call__(
        self, stream: Residual, layer_inputs: Mapping[bool, LayerInputs], backend: Backend
    ) -> Residual:
        rotation, plan = layer_inputs[self.is_global]
        if self.attention_norm is None:
            x = backend.ops.quantise(stream.total().astype(backend.float_dtype))
        else:
            stream, x = self.attention_norm.read_quantised(stream, backend)
        x = backend.ops.project_rope(x, self.qkv.affine, rotation)
        x = backend.ops.attention(x, plan, heads=self.heads)
        stream = backend.ops.project_add(stream, x, self.out.affine)

        stream, x = self.mlp_norm.read_quantised(stream, backend)
        x = backend.ops.project_geglu(x, self.gate_up.affine)
        return backend.ops.project_add(stream, x, self.down.affine)


class Encoder(nnx.Module):
    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = nnx.Embed(config.vocab_size, config.width, rngs=rngs)
        self.embed_norm = LayerNorm(config.width, use_bias=False, epsilon=config.norm_epsilon)
        self.layers = nnx.List(
            EncoderLayer(config, index, rngs=rngs) for index in range(len(config.global_layers))
        )
        self.final_norm = LayerNorm(config.width, use_bias=False, epsilon=config.norm_epsilon)

    def __call__(
        self, embeddings: jax.Array, batch: Batch, backend: Backend
    ) -> tuple[jax.Array, list[jax.Array]]:
        """The encoding, and the stream before the first layer and after each. All [B, L, D]."""
        layer_inputs = {kind: self._layer_inputs(batch, kind, backend) for kind in (False, True)}
        stream = Residual(self.embed_norm(embeddings))
        states = [stream.total()]
        for layer in self.layers:
            stream = layer(stream, layer_inputs, backend)
            states.append(stream.total())
        return self.final_norm(states[-1]), states

    def _layer_inputs(self, batch: Batch, is_global: bool, backend: Backend) -> LayerInputs:
        config = self.config
        mask = AttentionMask.of(
            batch.segments,
            batch.positions,
            options=batch.options if config.option_layout == "parallel" else None,
            window=None if is_global else config.window,
        )
        theta = config.global_theta if is_global else config.local_theta
        rotation = Rotation.at(batch.positions, config.head_dim, theta)
        return LayerInputs(rotation, backend.ops.plan_attention(mask))
