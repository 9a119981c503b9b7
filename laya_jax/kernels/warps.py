"""Kernels that give each token a warp, which holds its channels in registers as slices of 128.

Sums over a token then need no shared memory and no barrier, and any two slices can be combined
without moving data.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from laya_jax.kernels import mosaic
from laya_jax.kernels.mosaic import Ref, Span

SLICE = 128
_WARPS = 4
_CHANNELS = (4, 4, 2, 4)  # A slice. The last axis lies within a thread, and the others across them.
_SHAPE = (_WARPS, *_CHANNELS)

Slices = list[jax.Array]  # Each is float32 [warps, 4, 4, 2, 4].


def sliced(x: jax.Array) -> jax.Array:
    """[..., D] as [..., D / 128, 4, 4, 2, 4], the form in which these kernels take it."""
    return x.reshape(*x.shape[:-1], -1, *_CHANNELS)


def kernel(body: Callable[..., None], tokens: int, *, name: str, out_type: Any) -> Any:
    """Run `body(span, *refs)` for each few tokens."""

    def block(*refs: Ref) -> None:
        # Last tokens first: those are the ones that the previous kernel left in the cache.
        body(pl.ds(tokens - _WARPS * (1 + lax.axis_index("block")), _WARPS), *refs)

    grid = (tokens // _WARPS,)
    return mosaic.kernel(block, name=name, out_type=out_type, grid=grid, grid_names=("block",))


def load(ref: Ref, span: Span) -> Slices:
    """Some tokens of a `sliced` array."""
    parts = (ref.at[span, index] for index in range(ref.shape[1]))
    return [mosaic.load(part, _layout()).astype(jnp.float32) for part in parts]


def load_shared(ref: Ref) -> Slices:
    """A `sliced` vector that is the same for every token."""
    parts = (mosaic.load(ref.at[index], _layout().reduce(0)) for index in range(ref.shape[0]))
    return [spread(part, range(1, len(_SHAPE))) for part in parts]


def zeros(count: int) -> Slices:
    return [plgpu.layout_cast(jnp.zeros(_SHAPE, jnp.float32), _layout())] * count


def store(ref: Ref, span: Span, slices: Slices) -> None:
    for index, part in enumerate(slices):
        ref[span, index] = part.astype(ref.dtype)


def spread(x: jax.Array, axes: Sequence[int] = (0,)) -> jax.Array:
    """As a whole slice, of which x has the given axes. By default, a value for each token."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, _SHAPE, tuple(axes)), _layout())


def sum_along(part: jax.Array, axis: int) -> jax.Array:
    """A slice in which each value is replaced by the sum along that axis."""
    return spread(part.sum(axis), [other for other in range(len(_SHAPE)) if other != axis])


def mean(slices: Slices) -> jax.Array:
    total = _by_token(jnp.sum, functools.reduce(operator.add, slices))
    return total * (1 / (SLICE * len(slices)))


def largest(slices: Slices) -> jax.Array:
    """Each token's largest magnitude."""
    return _by_token(jnp.max, functools.reduce(jnp.maximum, map(jnp.abs, slices)))


def _by_token(reduce: Callable[..., jax.Array], part: jax.Array) -> jax.Array:
    while part.ndim > 1:  # Mosaic reduces one axis at a time.
        part = reduce(part, -1)
    return part


def _layout() -> Any:
    tiling = plgpu.Tiling((_SHAPE,))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-4, -3, -2), vector_dim=-1)
