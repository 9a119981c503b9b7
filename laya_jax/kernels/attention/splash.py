"""JAX's splash attention, for TPUs."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from laya_jax.kernels.attention.band import Heads
from laya_jax.kernels.attention.mask import NOWHERE, UNBOUNDED, AttentionMask

_BLOCK = 128


def attention(qkv: jax.Array, mask: AttentionMask, *, heads: int) -> jax.Array:
    lines, length, _ = qkv.shape
    padding = [(0, 0), (0, -length % _BLOCK)]
    mask = jax.tree.map(lambda ids: jnp.pad(ids, padding, constant_values=NOWHERE), mask)
    operands = Heads.of(jnp.pad(qkv, [*padding, (0, 0)]), mask, heads)
    q, k, v = (part.swapaxes(1, 2) for part in operands[:3])
    q = (q.astype(jnp.float32) / math.sqrt(q.shape[-1])).astype(q.dtype)
    # Splash's own window goes by index, which is not the position in the parallel layout.
    attend = _by_index if mask.options is None else _by_mask
    return attend(q, k, v, mask).swapaxes(1, 2).reshape(lines, q.shape[2], -1)[:, :length]


def _by_index(q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask) -> jax.Array:
    splash, (_, heads, length, _) = _splash(), q.shape
    seen = splash.FullMask((length, length))
    if mask.window < UNBOUNDED:
        seen = splash.LocalMask((length, length), (mask.window, mask.window), offset=0)
    kernel = _kernel(splash.MultiHeadMask([seen] * heads))
    return jax.vmap(kernel)(q, k, v, splash.SegmentIds(mask.segments, mask.segments))


def _by_mask(q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask) -> jax.Array:
    def one_line(line: tuple[Any, ...]) -> jax.Array:
        *operands, ids = line
        ids = jax.tree.map(lambda values: values[None], ids)
        kernel = _kernel(ids.sees(ids))
        # Splash makes an array of this flag, and then cannot read it under `jit`.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        return kernel(*operands)

    return lax.map(one_line, (q, k, v, mask))


def _kernel(seen: Any) -> Any:
    splash = _splash()
    sizes = splash.BlockSizes(block_q=_BLOCK, block_kv=_BLOCK)  # None for a backward pass.
    return splash.make_splash_mha_single_device(seen, block_sizes=sizes)


def _splash() -> Any:
    # Imported late, since only a TPU needs it and every start would pay.
    from jax.experimental.pallas.ops.tpu import splash_attention

    return splash_attention
