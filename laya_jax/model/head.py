"""What follows the encoder: the head layers, the option scorer and the action head."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from laya_jax.kernels.backend import Backend
from laya_jax.kernels.residual import Residual
from laya_jax.model.config import ModelConfig
from laya_jax.model.layers import LayerNorm, Linear

_ACTION_WIDTH = 256


class Dropout(NamedTuple):
    """Dropout for the head layers, to pass to `DecisionModel`.

    Attributes:
        rate: The share of values that are dropped.
        key: A JAX random key.
    """

    rate: float
    key: jax.Array

    def at(self, index: int) -> "Dropout":
        """Derive an independent dropout.

        Args:
            index: A number to fold into the key.

        Returns:
            Dropout at the same rate, with the new key.
        """
        return self._replace(key=jax.random.fold_in(self.key, index))

    def __call__(self, x: jax.Array) -> jax.Array:
        kept = jax.random.bernoulli(self.key, 1 - self.rate, x.shape)
        return jnp.where(kept, x / (1 - self.rate), 0)


class HeadLayer(nnx.Module):
    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        width = config.width
        self.heads = config.decision_heads
        self.attention_norm = LayerNorm(width, use_bias=True)
        self.qkv = Linear(width, 3 * width, use_bias=True, rngs=rngs)
        self.out = Linear(width, width, use_bias=True, rngs=rngs)
        self.mlp_norm = LayerNorm(width, use_bias=True)
        self.up = Linear(width, 4 * width, use_bias=True, rngs=rngs)
        self.down = Linear(4 * width, width, use_bias=True, rngs=rngs)

    def __call__(
        self,
        stream: Residual,
        plan: Any,
        backend: Backend,
        keep: jax.Array | None = None,
        dropout: Dropout | None = None,
    ) -> Residual:
        """With `keep` [B, N], only those tokens are carried past attention and returned."""
        stream, x = self.attention_norm.read_quantised(stream, backend)
        x = backend.ops.project(x, self.qkv.affine)
        x = backend.ops.attention(x, plan, heads=self.heads)
        if keep is not None:
            stream, x = Residual(take(stream.total(), keep)), take(x, keep)
        x = dropout.at(0)(x) if dropout else x
        stream = backend.ops.project_add(stream, x, self.out.affine)

        stream, x = self.mlp_norm.read_quantised(stream, backend)
        x = backend.ops.project(x, self.up.affine, activation="relu")
        x = dropout.at(1)(x) if dropout else x
        return backend.ops.project_add(stream, backend.ops.quantise(x), self.down.affine)


class Scorer(nnx.Module):
    """One logit for each token that it is given."""

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.norm = LayerNorm(width, use_bias=True)
        self.hidden = Linear(width, width, use_bias=True, rngs=rngs)
        self.out = Linear(width, 1, use_bias=True, rngs=rngs)

    def __call__(self, stream: Residual, backend: Backend) -> jax.Array:
        _, x = self.norm.read(stream, backend)
        x = backend.ops.project(x, self.hidden.affine).astype(jnp.float32)
        return self.out(jax.nn.gelu(x, approximate=False))[..., 0]


class ActionHead(nnx.Module):
    """Whether to act on a row's answer, from its CLS and from how sure its logits are."""

    def __init__(self, width: int, actions: int, *, rngs: nnx.Rngs) -> None:
        self.hidden = Linear(width + 4, _ACTION_WIDTH, use_bias=True, rngs=rngs)
        self.out = Linear(_ACTION_WIDTH, actions, use_bias=True, rngs=rngs)

    def __call__(self, pooled: jax.Array, logits: jax.Array, owns: jax.Array) -> jax.Array:
        """`pooled` is [B, R, D], `logits` [B, K], and `owns` [B, R, K] gives rows their options."""
        scores = jnp.where(owns, jax.lax.stop_gradient(logits)[:, None, :], -1e30)
        p = jax.nn.softmax(scores)
        count = jnp.maximum(owns.sum(-1), 2).astype(jnp.float32)
        first = p.max(-1)
        second = jnp.where(jnp.arange(p.shape[-1]) == p.argmax(-1)[..., None], 0, p).max(-1)
        entropy = -(p * jnp.log(jnp.maximum(p, 1e-9))).sum(-1) / jnp.log(count)
        features = jnp.stack([first, first - second, entropy, count / 255], axis=-1)
        x = self.hidden(jnp.concatenate([pooled, features], axis=-1))
        return self.out(jax.nn.gelu(x, approximate=False))


def take(values: jax.Array, indices: jax.Array) -> jax.Array:
    """`values[b, indices[b]]` for each line b. An index of -1 reads the line's first token."""
    indices = indices.reshape(indices.shape + (1,) * (values.ndim - 2))
    return jnp.take_along_axis(values, jnp.maximum(indices, 0), axis=1, mode="clip")
