"""Flash attention in Mosaic GPU, which skips the blocks that the mask hides."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from laya_jax.errors import ArgumentError
from laya_jax.kernels import mosaic
from laya_jax.kernels.attention.mask import AttentionMask, compatible
from laya_jax.kernels.mosaic import Ref, Span, spread

HEAD_DIM = QUERY_BLOCK = 64
_CROWDED_TOKENS = 2048
SCALE = math.log2(math.e) / math.sqrt(HEAD_DIM)  # The softmax runs in base 2.
_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # Weighted values, highest score, total weight.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionPlan:
    """What attention needs to know about a batch. Made once, and shared by the layers."""

    mask: AttentionMask
    ranges: jax.Array | None  # See `AttentionMask.block_ranges`. None if one block holds all keys.
    key_block: int = dataclasses.field(metadata={"static": True})


def plan_blocks(mask: AttentionMask) -> AttentionPlan:
    length = mask.global_positions.shape[1]
    chex.assert_is_divisible(length, QUERY_BLOCK, exception_type=ArgumentError)
    if length <= 192:
        return AttentionPlan(mask, None, length)
    return AttentionPlan(mask, mask.block_ranges(QUERY_BLOCK, 64), 64)


class _Scratch(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    q_loaded: Ref
    k_loaded: Ref
    v_loaded: Ref


def attention(qkv: jax.Array, plan: AttentionPlan, *, heads: int) -> jax.Array:
    return attend(qkv, plan, heads, with_totals=False)[0]


def attend(qkv: jax.Array, plan: AttentionPlan, heads: int, *, with_totals: bool) -> list[Any]:
    """The result, and if asked for, the base-2 logarithm of each softmax's denominator.

    A block is one warpgroup on one head; several share a core and overlap.
    """
    lines, length, width = *qkv.shape[:2], qkv.shape[2] // 3
    stages = min(2, length // plan.key_block)
    keys = mosaic.swizzled((stages, plan.key_block, HEAD_DIM), qkv.dtype)
    barriers = plgpu.Barrier(num_barriers=stages)
    queries = mosaic.swizzled((QUERY_BLOCK, HEAD_DIM), qkv.dtype)
    out_types = [jax.ShapeDtypeStruct((lines, length, width), qkv.dtype)]
    out_types += [jax.ShapeDtypeStruct((lines, heads, length), jnp.float32)] * with_totals
    return mosaic.kernel(
        _attend_block,
        name="attention",
        out_type=out_types,
        scratch_types=tuple(_Scratch(queries, keys, keys, plgpu.Barrier(), barriers, barriers)),
        grid=(lines, length // QUERY_BLOCK, heads),
        grid_names=("line", "block", "head"),
    )(qkv, plan)


def _attend_block(qkv_ref: Ref, plan: AttentionPlan, out_ref: Ref, *refs: Ref) -> None:
    totals_refs, scratch = refs[: -len(_Scratch._fields)], _Scratch(*refs[-len(_Scratch._fields) :])
    (lines, length, width), stages = out_ref.shape, scratch.k.shape[0]
    # Last tokens first: those are the ones that the projection left in the cache.
    line = lines - 1 - lax.axis_index("line")
    block = length // QUERY_BLOCK - 1 - lax.axis_index("block")
    queries = pl.ds(block * QUERY_BLOCK, QUERY_BLOCK)
    head = lax.axis_index("head") * HEAD_DIM
    q_columns, k_columns, v_columns = (pl.ds(part * width + head, HEAD_DIM) for part in range(3))

    plgpu.copy_gmem_to_smem(qkv_ref.at[line, queries, q_columns], scratch.q, scratch.q_loaded)
    first, stop, clear, clear_stop = (
        (0, 1, 0, 0) if plan.ranges is None else (plan.ranges[line, block, i] for i in range(4))
    )

    def keys_of(index: jax.Array | int) -> Span:
        return pl.ds(index * plan.key_block, plan.key_block)

    def fetch(index: jax.Array | int, slot: jax.Array | int) -> None:
        @pl.when(index < stop)
        def _() -> None:
            k, v = (qkv_ref.at[line, keys_of(index), part] for part in (k_columns, v_columns))
            plgpu.copy_gmem_to_smem(k, scratch.k.at[slot], scratch.k_loaded.at[slot])
            plgpu.copy_gmem_to_smem(v, scratch.v.at[slot], scratch.v_loaded.at[slot])

    for slot in range(stages):
        fetch(first + slot, slot)
    query_ids = load_ids(plan.mask, line, queries, axis=0)
    plgpu.barrier_wait(scratch.q_loaded)

    def step(index: jax.Array, softmax: _Softmax) -> _Softmax:
        slot = lax.rem(index - first, stages)
        key_ids = functools.partial(load_ids, plan.mask, line, keys_of(index), axis=1)
        # A lone block hides this load behind its product. Among many, it is better skipped.
        early = key_ids() if lines * length < _CROWDED_TOKENS else None
        scores = _scores(scratch, slot)
        scores = lax.cond(
            (index >= clear) & (index < clear_stop),
            lambda: scores,
            lambda: masked(scores, query_ids, early or key_ids(), plan.mask.window),
        )
        softmax = _accumulate(softmax, scores, scratch, slot)
        if plan.ranges is not None:
            fetch(index + stages, slot)
        return softmax

    weighted, highest, total = lax.fori_loop(first, stop, step, _empty_softmax())
    for ref in totals_refs:
        ref[line, lax.axis_index("head"), queries] = highest + jnp.log(total) * math.log2(math.e)
    scratch.q[...] = (weighted * spread(1 / total, weighted, 0)).astype(out_ref.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(scratch.q, out_ref.at[line, queries, q_columns])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def load_ids(mask: AttentionMask, line: Ref, span: Span, axis: int) -> list[jax.Array]:
    """The global positions of some tokens, and their options if those matter."""
    refs: list[Ref] = [mask.global_positions, mask.options]
    return [mosaic.load_along(ref.at[line, span], axis) for ref in refs if ref is not None]


def _scores(scratch: _Scratch, slot: jax.Array) -> jax.Array:
    def product(accumulator: Ref) -> jax.Array:
        plgpu.wgmma(accumulator, scratch.q, scratch.k.at[slot].transpose((1, 0)))
        return accumulator[...]

    plgpu.barrier_wait(scratch.k_loaded.at[slot])
    return pl.run_scoped(product, plgpu.ACC((QUERY_BLOCK, scratch.k.shape[1]), jnp.float32))


def masked(
    scores: jax.Array, query_ids: list[jax.Array], key_ids: list[jax.Array], window: int
) -> jax.Array:
    low, high = (spread(query_ids[0] + offset, scores, 0) for offset in (-window, window))
    position = spread(key_ids[0], scores, 1)
    visible = (position >= low) & (position <= high)
    if len(query_ids) > 1:
        visible &= compatible(spread(query_ids[1], scores, 0), spread(key_ids[1], scores, 1))
    return jnp.where(visible, scores, -jnp.inf)


def _empty_softmax() -> _Softmax:
    tile, column = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1)
    # A finite start keeps a block that hides all its keys from a query from giving inf - inf.
    return (
        plgpu.layout_cast(jnp.zeros((QUERY_BLOCK, HEAD_DIM), jnp.float32), tile),
        plgpu.layout_cast(jnp.full((QUERY_BLOCK,), -1e30, jnp.float32), column),
        plgpu.layout_cast(jnp.zeros((QUERY_BLOCK,), jnp.float32), column),
    )


def _accumulate(
    softmax: _Softmax, scores: jax.Array, scratch: _Scratch, slot: jax.Array
) -> _Softmax:
    weighted, previous, total = softmax
    highest = jnp.maximum(previous, scores.max(axis=1) * SCALE)
    decay = jnp.exp2(previous - highest)
    weights = jnp.exp2(scores * SCALE - spread(highest, scores, 0))
    total = total * decay + weights.sum(axis=1)
    weighted *= spread(decay, weighted, 0)
    operand = weights.astype(scratch.v.dtype)

    plgpu.barrier_wait(scratch.v_loaded.at[slot])
    add_values = pl.run_state(lambda acc: plgpu.wgmma(acc, operand, scratch.v.at[slot]))
    return add_values(plgpu.ACC.init(weighted)), highest, total
