"""The attention weights themselves, which no backend's op ever holds whole."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from laya_jax.kernels.attention.band import Heads
from laya_jax.kernels.attention.mask import AttentionMask
from laya_jax.kernels.backend import Backend
from laya_jax.kernels.weights import multiply


def reference(qkv: jax.Array, mask: AttentionMask, *, heads: int) -> jax.Array:
    """float32 [B, H, queries, keys], exactly 0 where a query may not see a key."""
    q, k, *_ = Heads.of(qkv.astype(jnp.float32), mask, heads)
    scores = multiply("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
    return jax.nn.softmax(scores, where=mask.sees(mask)[:, None])


class AttentionRecorder:
    """Takes a backend's place for one pass, and keeps a map for each call of its attention.

    The backend's own ops still compute the result, so watching changes nothing.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.maps: list[jax.Array] = []
        self.ops = backend.ops._replace(plan_attention=self._plan, attention=self._attend)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def _plan(self, mask: AttentionMask) -> tuple[AttentionMask, Any]:
        return mask, self._backend.ops.plan_attention(mask)

    def _attend(self, qkv: jax.Array, both: tuple[AttentionMask, Any], *, heads: int) -> jax.Array:
        mask, plan = both
        self.maps.append(reference(qkv, mask, heads=heads))
        return self._backend.ops.attention(qkv, plan, heads=heads)
