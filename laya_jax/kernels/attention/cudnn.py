"""cuDNN's flash attention, for NVIDIA GPUs from Ampere on.

It has no two-sided window, and no packed rows before Hopper, so it is given the mask itself.
"""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from laya_jax._util.jax_defaults import jax_defaults
from laya_jax._util.turns import DEVICE_TURNS
from laya_jax.errors import gist
from laya_jax.kernels.attention.band import Heads, within_band
from laya_jax.kernels.attention.mask import AttentionMask
from laya_jax.kernels.attention.xla import reference
from laya_jax.kernels.weights import UNTUNED

WIDEST_HEAD = 128
_FEW_TOKENS = 128


def is_short(x: jax.Array) -> bool:
    """Whether there are so few tokens that XLA's kernels are done before cuDNN's has launched."""
    return x.shape[0] * x.shape[1] <= _FEW_TOKENS


def attention(qkv: jax.Array, mask: AttentionMask, *, heads: int) -> jax.Array:
    if is_short(qkv):
        return _banded(_attend_through_xla, qkv, mask, heads)
    # JAX's own rule for `vmap` takes the mask to have an entry for each head.
    return _banded(sequential_vmap(_attend), qkv, mask, heads)


def with_own_gradient(qkv: jax.Array, mask: AttentionMask, *, heads: int) -> jax.Array:
    """With cuDNN's backward pass, and so with no `vmap` or forward-mode derivative."""
    return _banded(_attend, qkv, mask, heads)


def _banded(attend: Any, qkv: jax.Array, mask: AttentionMask, heads: int) -> jax.Array:
    # On lines of 512, copying the keys into a band costs all that it saves.
    operands = Heads.of(qkv, mask, heads)
    out = within_band(attend, operands, block=128, most_share=0.4, may_branch=False)
    return out.reshape(*qkv.shape[:2], -1)


def _attention_by(implementation: Literal["cudnn", "xla"], operands: Heads) -> jax.Array:
    q, k, v, queries, keys = operands
    mask = queries.sees(keys)[:, None]
    return jax.nn.dot_product_attention(q, k, v, mask=mask, implementation=implementation)


_attend = functools.partial(_attention_by, "cudnn")
_attend_through_xla = functools.partial(_attention_by, "xla")


@functools.cache
@jax_defaults()
def fault(device: Any, dtype: str, head_dim: int) -> str | None:
    """What goes wrong in a small trial against the reference on this device, if anything does."""
    qkv = np.random.default_rng(0).standard_normal((2, 128, 3 * 2 * head_dim)).astype(dtype)
    place = np.tile(np.arange(128, dtype=np.int32), (2, 1))
    row_length = np.array([[50], [128]], np.int32)

    def both(qkv: jax.Array, segments: jax.Array, positions: jax.Array) -> list[jax.Array]:
        mask = AttentionMask.of(segments, positions, window=16)
        expected = reference(qkv.astype(jnp.float32), mask, heads=2, platform="gpu")
        return [attention(qkv, mask, heads=2).astype(jnp.float32), expected]

    try:
        operands = qkv, 1 + place // row_length, place % row_length
        with DEVICE_TURNS:
            operands = jax.block_until_ready(jax.device_put(operands, device))
        trial = jax.jit(both, compiler_options=UNTUNED).lower(*operands).compile()
        with DEVICE_TURNS.alone():
            actual, expected = jax.device_get(trial(*operands))
    except Exception as failure:  # A missing library, or one that does not know this card.
        return f"cuDNN failed its check ({gist(failure)})"
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    if not error <= 4 * jnp.finfo(dtype).eps:
        return f"cuDNN failed its check (its relative error was {error:.2g})"
    return None
