"""The residual stream, and adding a projection to it.

With few tokens a projection is split along its summed axis to occupy the whole GPU, and the next
norm adds the parts up. With many, the projection adds to the stream itself, which moves less data,
and beside float16 operands it holds the stream in float16, which moves half of that. A single line
keeps float32, since that is where a row runs again if it has overflowed.

In a large step XLA is up to 4% quicker here, but it would first copy each weight out of its stack.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from laya_jax.kernels import mosaic
from laya_jax.kernels.derivatives import differentiable
from laya_jax.kernels.int8 import Operand
from laya_jax.kernels.matmul import Finish, matmul
from laya_jax.kernels.mosaic import Ref, Span
from laya_jax.kernels.tiles import Tiles, choose_tiles
from laya_jax.kernels.weights import Affine, Product, apply_linear

TILES = {0: Tiles(128, 128, ping_pong=2, cluster=2), 8192: Tiles(128, 128, ping_pong=2)}
# A pretrained stream passes 28,000, and float16 ends at 65,504. In sixteens it ends at a million.
_NARROW_UNIT = 16


class Residual(NamedTuple):
    """The stream is `summed` [B, L, D] in its `unit`, plus any `partials` [parts, B, L, D]."""

    summed: jax.Array
    partials: jax.Array | None = None  # Only beside a float32 sum.

    @property
    def is_narrow(self) -> bool:
        return self.summed.dtype == jnp.float16

    @property
    def unit(self) -> int:
        return _NARROW_UNIT if self.is_narrow else 1

    def total(self) -> jax.Array:
        """The stream itself, in float32."""
        if self.is_narrow:
            return self.summed.astype(jnp.float32) * self.unit
        return self.summed if self.partials is None else self.summed + self.partials.sum(0)

    def settled(self) -> "Residual":
        return self if self.partials is None else Residual(self.total())

    def narrowed(self) -> "Residual":
        if self.is_narrow:
            return self
        return Residual((self.total() * (1 / _NARROW_UNIT)).astype(jnp.float16))


def add_reference(
    stream: Residual, x: Operand, linear: Affine, *, product: Product = apply_linear
) -> Residual:
    """Add x's projection to the stream."""
    return Residual(stream.total() + product(x, linear))


def add_pallas(stream: Residual, x: Operand, linear: Affine, *, cores: int) -> Residual:
    """Differentiable as it stands, since the form of its result depends on the tiles."""
    tiles = choose_tiles(x, linear, cores, TILES, may_split=True)
    if tiles.ping_pong > 1:  # One warpgroup's reads of the stream hide behind the other's products.
        fused = functools.partial(_fused_pallas, tiles=tiles, cores=cores)
        narrows = x.dtype == jnp.float16 and len(stream.summed) > 1
        held = stream.narrowed() if narrows else stream.settled()
        return differentiable(fused, _fused_reference)(held, x, linear)
    parts = differentiable(
        functools.partial(_parts_pallas, tiles=tiles, cores=cores),
        functools.partial(_parts_reference, count=tiles.splits),
    )
    return Residual(stream.total(), parts(x, linear))


def _fused_reference(stream: Residual, x: jax.Array, linear: Affine) -> Residual:
    added = add_reference(stream, x, linear)
    return added.narrowed() if stream.is_narrow else added


def _fused_pallas(
    stream: Residual, x: Operand, linear: Affine, *, tiles: Tiles, cores: int
) -> Residual:
    def add(rows: Span, summed_ref: Ref) -> Finish:
        def finish(columns: Span, product: jax.Array) -> jax.Array:
            held = mosaic.load_tile(summed_ref.at[rows, columns]).astype(jnp.float32)
            return product * (1 / stream.unit) + held

        return finish

    summed = stream.summed
    return Residual(
        matmul(
            x,
            linear,
            name="project_add",
            tiles=tiles,
            cores=cores,
            out_dtype=summed.dtype,
            epilogue=add,
            extras=(summed.reshape(-1, summed.shape[-1]),),
        )[0]
    )


def _parts_reference(x: jax.Array, linear: Affine, *, count: int) -> jax.Array:
    return jnp.stack([apply_linear(x, linear) / count] * count)


def _parts_pallas(x: Operand, linear: Affine, *, tiles: Tiles, cores: int) -> jax.Array:
    return matmul(x, linear, name="project_parts", tiles=tiles, cores=cores, out_dtype="float32")
