"""The reference: attention in plain XLA, a piece at a time so that it holds no L by L array."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from laya_jax.kernels.attention.band import Heads, within_band
from laya_jax.kernels.attention.mask import AttentionMask
from laya_jax.kernels.weights import multiply

_MOST_QUERIES = 512
_CPU_SCORES = 2**22  # 16 MB of float32, which a last-level cache holds.
_HIDDEN = -1e30


def reference(qkv: jax.Array, mask: AttentionMask, *, heads: int, platform: str) -> jax.Array:
    whole, on_cpu = Heads.of(qkv, mask, heads), platform == "cpu"
    if jax.export.is_symbolic_dim(qkv.shape[1]):  # Bands and pieces need to know the length.
        q, k, v = (part.swapaxes(1, 2) for part in whole[:3])
        out = _softmax_average(q, k, v, _bias(mask, mask)).swapaxes(1, 2)
    else:
        attend = functools.partial(_attend, on_cpu=on_cpu)
        out = within_band(attend, whole, block=64, most_share=0.75, may_branch=on_cpu)
    return out.reshape(*qkv.shape[:2], -1)


def _attend(operands: Heads, on_cpu: bool) -> jax.Array:
    q, k, v = (part.swapaxes(1, 2) for part in operands[:3])
    most_scores = _CPU_SCORES if on_cpu else math.inf

    def some_queries(q: jax.Array, queries: AttentionMask) -> jax.Array:
        bias = _bias(queries, operands.keys)
        some_heads = functools.partial(_softmax_average, bias=bias, on_cpu=on_cpu)
        return _in_pieces(some_heads, (q, k, v), (1, 1, 1), most_scores / bias.size)

    out = _in_pieces(some_queries, (q, operands.queries), (2, 1), _MOST_QUERIES)
    return out.swapaxes(1, 2)


def _bias(queries: AttentionMask, keys: AttentionMask) -> jax.Array:
    """Added and not selected, which lets a CPU run both products and the softmax as one kernel."""
    return jnp.where(queries.sees(keys), 0, _HIDDEN).astype(jnp.float32)[:, None]


def _softmax_average(
    q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array, on_cpu: bool = False
) -> jax.Array:
    scale = 1 / math.sqrt(q.shape[-1])
    if on_cpu:
        # Layers would share these two, each broadcast to the size of `scores` and read from memory.
        q, tied = lax.optimization_barrier((q, (scale, bias)))
        scale, bias = lax.stop_gradient(tied)
    scores = multiply("bhqd,bhkd->bhqk", q, k) * scale + bias
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    total = multiply("bhqk,bhkd->bhqd", weights.astype(v.dtype), v)
    return (total / weights.sum(-1, keepdims=True)).astype(v.dtype)


def _in_pieces(
    f: Callable[..., jax.Array], operands: tuple[Any, ...], axes: tuple[int, ...], most: float
) -> jax.Array:
    """`f(*operands)` over equal pieces of their `axes`. Its result is shaped like the first."""
    total = operands[0].shape[axes[0]]
    size = max(n for n in range(1, total + 1) if total % n == 0 and n <= max(1, most))
    if size == total:
        return f(*operands)

    def cut(array: jax.Array, axis: int) -> jax.Array:
        shape = (*array.shape[:axis], -1, size, *array.shape[axis + 1 :])
        return jnp.moveaxis(array.reshape(shape), axis, 0)

    pieces = [
        jax.tree.map(functools.partial(cut, axis=axis), operand)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    out = lax.map(jax.checkpoint(lambda piece: f(*piece)), pieces)
    return jnp.moveaxis(out, 0, axes[0]).reshape(operands[0].shape)
