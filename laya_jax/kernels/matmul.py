"""The Hopper matrix product that the fused projections are built on.

In each block one warpgroup copies operand tiles into a ring of shared-memory stages. The others
multiply them, pass the product through an epilogue while it is still in registers, and store it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from laya_jax.kernels import int8, mosaic
from laya_jax.kernels.int8 import Operand, Quantised
from laya_jax.kernels.mosaic import WGMMA_ROWS, Ref, Span
from laya_jax.kernels.tiles import Tiles
from laya_jax.kernels.weights import Affine, as_ref

# epilogue(rows, *extras) prepares for 64 rows and returns finish(columns, *products).
Finish = Callable[..., jax.Array]
Epilogue = Callable[..., Finish]
Index = Any  # A Python integer, or one that is known only inside the kernel.


class _Scratch(NamedTuple):
    x: Ref  # [stages, rows, stride]
    weight: Ref  # [stages, columns, stride]
    out: Ref  # [warpgroups, 2, 64, chunk]
    # A waiter must see every phase of a barrier, so each team has its own for each stage.
    loaded: Ref
    consumed: Ref


class _Terms(NamedTuple):
    """What turns sums into the projection. Any may be None."""

    row_scales: Ref
    column_scales: Ref
    bias: Ref


@dataclasses.dataclass(frozen=True)
class _Schedule:
    """Which block computes what. A block takes one tile at each of its turns."""

    tiles: Tiles
    rows: int
    columns: int  # Of the output.
    depth: int
    halves: int  # Two when each output column needs a column from each half of the weights.
    cores: int
    dtype: Any  # Of the operands.

    @property
    def stride(self) -> int:
        """How much of the summed axis a step takes."""
        return self.tiles.step_bytes // self.dtype.itemsize

    @property
    def all_steps(self) -> int:
        """The last may overhang the operands, and then reads zeros."""
        return pl.cdiv(self.depth, self.stride)

    @property
    def width(self) -> int:
        return self.tiles.columns // self.halves

    @property
    def chunk(self) -> int:
        """Columns that are finished and stored together."""
        return math.gcd(self.width, 64)

    @property
    def tile_count(self) -> int:
        down = self.rows // (self.tiles.rows * self.tiles.cluster)
        return down * pl.cdiv(self.columns, self.width) * self.tiles.splits

    @property
    def grid(self) -> int:
        if self.tiles.splits > 1:
            return self.tile_count
        return min(self.tile_count, self.cores // self.tiles.cluster)

    def turns(self) -> Index:
        if self.grid == self.tile_count:
            return 1
        return lax.div(self.tile_count - lax.axis_index("block") + self.grid - 1, self.grid)

    def split(self) -> Index:
        return lax.rem(lax.axis_index("block"), self.tiles.splits) if self.tiles.splits > 1 else 0

    def steps(self) -> tuple[Index, Index]:
        """This block's first step along the summed axis, and how many it takes."""
        total, splits = self.all_steps, self.tiles.splits
        if splits == 1:
            return 0, total
        first = lax.div(self.split() * total, splits)
        return first, lax.div((self.split() + 1) * total, splits) - first

    def corner(self, turn: Index) -> tuple[Index, Index, Index]:
        """The tile's first row and column, and the first column that it must store.

        A tile that would overhang the last column moves left instead, and skips the overlap.
        """
        tiles, across = self.tiles, pl.cdiv(self.columns, self.width)
        tile = lax.div(lax.axis_index("block") + turn * self.grid, tiles.splits)
        member = lax.axis_index("cluster") if tiles.cluster > 1 else 0
        owned = lax.rem(tile, across) * self.width
        row = (lax.div(tile, across) * tiles.cluster + member) * tiles.rows
        return row, jnp.minimum(owned, self.columns - self.width), owned


def matmul(
    x: Operand,
    linear: Affine,
    *,
    name: str,
    tiles: Tiles,
    cores: int,
    out_dtype: DTypeLike | None = None,
    epilogue: Epilogue | None = None,
    extras: tuple[jax.Array, ...] = (),
    halves: int = 1,
) -> jax.Array:
    """`epilogue(x @ weight.T + bias)` for x of [..., K], as [splits, ..., N] to be summed.

    By default, it is in x's type.
    """
    out_dtype = x.dtype if out_dtype is None else out_dtype
    if isinstance(x, Quantised):
        quantised = int8.weight_of(linear)
        tokens, weight = x.values, quantised.values
        terms = _Terms(x.scales.ravel(), quantised.scales, linear.bias)
    else:
        tokens, weight, terms = x, linear.weight.astype(x.dtype), _Terms(None, None, linear.bias)
    tokens = tokens.reshape(-1, x.shape[-1])
    (rows, depth), columns = tokens.shape, weight.shape[0] // halves
    if rows % WGMMA_ROWS:
        raise ValueError(f"the Pallas kernels take tokens in multiples of 64, not {rows}")
    schedule = _Schedule(tiles, rows, columns, depth, halves, cores, tokens.dtype)

    def body(
        x_ref: Ref, weight_ref: Ref, term_refs: _Terms, extra_refs: Ref, out_ref: Ref, *refs: Ref
    ) -> None:
        scratch, warpgroup = _Scratch(*refs), lax.axis_index("warpgroup")

        @pl.when(warpgroup == tiles.warpgroups)
        def _() -> None:
            if tiles.warpgroups > 1:
                plgpu.set_max_registers(40, action="decrease")
            _produce(schedule, x_ref, as_ref(weight_ref), scratch)

        @pl.when(warpgroup < tiles.warpgroups)
        def _() -> None:
            if tiles.warpgroups > 1:
                plgpu.set_max_registers(232, action="increase")
            prepare = _with_terms(schedule, term_refs, epilogue, extra_refs)
            _consume(schedule, prepare, out_ref.at[schedule.split()], scratch)

    clustered = tiles.cluster > 1
    return mosaic.kernel(
        body,
        name=name,
        out_type=jax.ShapeDtypeStruct((tiles.splits, rows, columns), out_dtype),
        scratch_types=tuple(_scratch_types(schedule, out_dtype)),
        grid=(schedule.grid,),
        grid_names=("block",),
        cluster=(tiles.cluster,) if clustered else (),
        cluster_names=("cluster",) if clustered else (),
        num_threads=tiles.warpgroups + 1,
        thread_name="warpgroup",
    )(tokens, weight, terms, extras).reshape(tiles.splits, *x.shape[:-1], columns)


def _scratch_types(schedule: _Schedule, out_dtype: DTypeLike) -> _Scratch:
    tiles, dtype = schedule.tiles, schedule.dtype
    out_bytes = tiles.warpgroups * 2 * WGMMA_ROWS * schedule.chunk * jnp.dtype(out_dtype).itemsize
    stages = tiles.stages(pl.cdiv(schedule.all_steps, tiles.splits), out_bytes)
    consumed: Any = plgpu.Barrier(num_arrivals=tiles.cooperative, num_barriers=stages)
    if tiles.cluster > 1:
        consumed = plgpu.ClusterBarrier(
            collective_axes=("cluster",), num_arrivals=tiles.cooperative, num_barriers=stages
        )
    return _Scratch(
        x=mosaic.swizzled((stages, tiles.rows, schedule.stride), dtype),
        weight=mosaic.swizzled((stages, tiles.columns, schedule.stride), dtype),
        out=mosaic.swizzled((tiles.warpgroups, 2, WGMMA_ROWS, schedule.chunk), out_dtype),
        loaded=plgpu.Barrier(
            num_arrivals=1 + schedule.halves, num_barriers=tiles.ping_pong * stages
        ),
        consumed=consumed,
    )


def _produce(schedule: _Schedule, x_ref: Ref, weight_ref: Ref, scratch: _Scratch) -> None:
    tiles, width, stages = schedule.tiles, schedule.width, scratch.x.shape[0]
    first_step, steps = schedule.steps()

    @pl.loop(0, schedule.turns())
    def _(turn: Index) -> None:
        row, column, _ = schedule.corner(turn)

        @pl.loop(0, steps)
        def load(step: Index) -> None:
            tick = turn * steps + step
            slot = lax.rem(tick, stages)
            pl.when(tick >= stages)(lambda: plgpu.barrier_wait(scratch.consumed.at[slot]))
            loaded = scratch.loaded.at[lax.rem(turn, tiles.ping_pong) * stages + slot]
            depth = pl.ds((first_step + step) * schedule.stride, schedule.stride)
            for half in range(schedule.halves):
                plgpu.copy_gmem_to_smem(
                    weight_ref.at[pl.ds(half * schedule.columns + column, width), depth],
                    scratch.weight.at[slot, pl.ds(half * width, width)],
                    loaded,
                    collective_axes="cluster" if tiles.cluster > 1 else None,
                )
            plgpu.copy_gmem_to_smem(
                x_ref.at[pl.ds(row, tiles.rows), depth], scratch.x.at[slot], loaded
            )

    if tiles.cluster > 1:
        # A block must outlive the signals that the rest of its cluster still sends it.
        used = jnp.minimum(stages, schedule.turns() * steps)
        pl.loop(0, used)(lambda slot: plgpu.barrier_wait(scratch.consumed.at[slot]))


def _consume(schedule: _Schedule, prepare: Epilogue, out_ref: Ref, scratch: _Scratch) -> None:
    tiles, stages, warpgroup = schedule.tiles, scratch.x.shape[0], lax.axis_index("warpgroup")
    height = tiles.rows // tiles.cooperative
    team = lax.div(warpgroup, tiles.cooperative) if tiles.ping_pong > 1 else 0
    top = lax.rem(warpgroup, tiles.cooperative) * height if tiles.cooperative > 1 else 0
    steps = schedule.steps()[1]

    def release(tick: Index) -> None:
        plgpu.barrier_arrive(scratch.consumed.at[lax.rem(tick, stages)])

    @pl.loop(team, schedule.turns(), step=tiles.ping_pong)
    def _(turn: Index) -> None:
        def multiply(accumulator: Ref) -> jax.Array:
            @pl.loop(0, steps)
            def _(step: Index) -> None:
                tick = turn * steps + step
                slot = lax.rem(tick, stages)
                plgpu.barrier_wait(scratch.loaded.at[team * stages + slot])
                weight = scratch.weight.at[slot].transpose((1, 0))
                plgpu.wgmma(accumulator, scratch.x.at[slot, pl.ds(top, height)], weight)
                plgpu.wgmma_wait(1)  # The previous step is done, and this one is under way.
                pl.when(step > 0)(lambda: release(tick - 1))

            return accumulator[...]

        row, column, owned = schedule.corner(turn)
        spans = [pl.ds(row + top + offset, WGMMA_ROWS) for offset in range(0, height, WGMMA_ROWS)]
        finishes: Iterable[tuple[Span, Finish]] = ((rows, prepare(rows)) for rows in spans)
        if tiles.ping_pong == 1:  # With no partner to hide the epilogue's loads, the product must.
            finishes = list(finishes)
        sums = jnp.int32 if schedule.dtype == jnp.int8 else jnp.float32
        product = pl.run_scoped(multiply, plgpu.ACC((height, tiles.columns), sums))
        release((turn + 1) * steps - 1)
        _store(schedule, product, finishes, (column, owned), scratch.out.at[warpgroup], out_ref)

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _store(
    schedule: _Schedule,
    product: jax.Array,
    finishes: Iterable[tuple[Span, Finish]],
    columns: tuple[Index, Index],
    buffers: Ref,
    out_ref: Ref,
) -> None:
    """Finish and store a product in chunks, through two buffers that take turns."""
    (column, owned), width, chunk = columns, schedule.width, schedule.chunk
    drain = functools.partial(plgpu.wait_smem_to_gmem, 0, wait_read_only=True)

    def finished(top: int, rows: Span, finish: Finish) -> Iterator[tuple[Span, int, jax.Array]]:
        for left in range(0, width, chunk):
            starts = range(left, schedule.tiles.columns, width)
            halves = [product[top : top + WGMMA_ROWS, start : start + chunk] for start in starts]
            yield rows, left, finish(pl.ds(column + left, chunk), *halves).astype(out_ref.dtype)

    # No load moves past a store's barrier, so 64 rows are all finished before any is stored.
    tops = range(0, product.shape[0], WGMMA_ROWS)
    bands = (list(finished(top, *own)) for top, own in zip(tops, finishes, strict=True))
    chunks = itertools.chain.from_iterable(bands)
    for index, (rows, left, value) in enumerate(chunks):
        buffer = buffers.at[index % 2]
        if index != 1:
            plgpu.wait_smem_to_gmem(min(index, 1), wait_read_only=True)
        buffer[...] = value
        plgpu.commit_smem()
        target = out_ref.at[rows, pl.ds(column + left, chunk)]
        copy = functools.partial(plgpu.copy_smem_to_gmem, buffer, target)
        if left < -schedule.columns % width:  # Overlap, if this tile is the last of its rows.
            lax.cond(column == owned, copy, drain)
        else:
            copy()


def _with_terms(
    schedule: _Schedule, terms: _Terms, epilogue: Epilogue | None, extras: Ref
) -> Epilogue:
    def prepare(rows: Span) -> Finish:
        finish = epilogue(rows, *extras) if epilogue else lambda _, product: product
        by_row = (
            None if terms.row_scales is None else mosaic.load_along(terms.row_scales.at[rows], 0)
        )

        def projection(columns: Span, half: int, sums: jax.Array) -> jax.Array:
            span = pl.ds(half * schedule.columns + columns.start, columns.size)

            def by_column(ref: Ref) -> jax.Array:
                return mosaic.spread(mosaic.load_along(as_ref(ref).at[span], 1), sums, 1)

            y = sums.astype(jnp.float32)
            if by_row is not None:
                y = y * mosaic.spread(by_row, y, 0) * by_column(terms.column_scales)
            if terms.bias is not None:
                y += by_column(terms.bias) * (1 / schedule.tiles.splits)
            return y

        return lambda columns, *halves: finish(
            columns, *(projection(columns, *each) for each in enumerate(halves))
        )

    return prepare
