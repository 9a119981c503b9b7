"""The float32 residual stream: adding a projection to it, and reading it through a LayerNorm.

With few tokens a projection is split along its summed axis to occupy the whole GPU, and the next
norm adds the parts up. With many, the projection adds to the stream itself, which moves less data.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from laya_jax.kernels import mosaic
from laya_jax.kernels.derivatives import differentiable
from laya_jax.kernels.matmul import Finish, matmul
from laya_jax.kernels.mosaic import Ref, Span
from laya_jax.kernels.tiles import Tiles, choose_tiles
from laya_jax.kernels.weights import Affine, Product, apply_linear, as_array, as_ref

# By the least number of tokens. Tuned on an H100 with 1,024 outputs.
# Entries between the sizes that were timed follow from their tile counts.
TILES = {
    64: Tiles(64, 32, splits=4),
    128: Tiles(64, 32, splits=2),
    192: Tiles(64, 64, splits=2),
    320: Tiles(64, 64),
    512: Tiles(128, 64, cooperative=2, splits=2),
    640: Tiles(64, 128),
    1536: Tiles(128, 128, cooperative=2),
    3072: Tiles(128, 128, ping_pong=2, cluster=2),
}
_THREADS = 128


class Residual(NamedTuple):
    """The stream is `summed` [B, L, D] plus the sum of any `partials` [parts, B, L, D]."""

    summed: jax.Array
    partials: jax.Array | None = None

    def total(self) -> jax.Array:
        return self.summed if self.partials is None else self.summed + self.partials.sum(0)


def add_reference(
    stream: Residual, x: jax.Array, linear: Affine, *, product: Product = apply_linear
) -> Residual:
    """Add x's projection to the stream."""
    return Residual(stream.total() + product(x, linear))


def add_pallas(stream: Residual, x: jax.Array, linear: Affine, *, cores: int) -> Residual:
    """Differentiable as it stands, since the form of its result depends on the tiles."""
    tiles = choose_tiles(TILES, x.size // x.shape[-1], *linear.weight.shape)
    if tiles.ping_pong > 1:  # One warpgroup's reads of the stream hide behind the other's products.
        fused = functools.partial(_fused_pallas, tiles=tiles, cores=cores)
        return Residual(differentiable(fused, _fused_reference)(stream.total(), x, linear))
    parts = differentiable(
        functools.partial(_parts_pallas, tiles=tiles, cores=cores),
        functools.partial(_parts_reference, count=tiles.splits),
    )
    return Residual(stream.total(), parts(x, linear))


def layer_norm(x: jax.Array, norm: Affine, epsilon: float) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    variance = jnp.square(centred).mean(-1, keepdims=True)
    y = centred * lax.rsqrt(variance + epsilon) * as_array(norm.weight)
    return y if norm.bias is None else y + as_array(norm.bias)


def _fused_reference(total: jax.Array, x: jax.Array, linear: Affine) -> jax.Array:
    return total + apply_linear(x, linear)


def _fused_pallas(
    total: jax.Array, x: jax.Array, linear: Affine, *, tiles: Tiles, cores: int
) -> jax.Array:
    def add(rows: Span, total_ref: Ref) -> Finish:
        return lambda columns, product: product + mosaic.load_tile(total_ref.at[rows, columns])

    return matmul(
        x.reshape(-1, x.shape[-1]),
        linear,
        name="project_add",
        tiles=tiles,
        cores=cores,
        out_dtype=jnp.float32,
        epilogue=add,
        extras=(total.reshape(-1, total.shape[-1]),),
    ).reshape(total.shape)


def _parts_reference(x: jax.Array, linear: Affine, *, count: int) -> jax.Array:
    return jnp.stack([apply_linear(x, linear) / count] * count)


def _parts_pallas(x: jax.Array, linear: Affine, *, tiles: Tiles, cores: int) -> jax.Array:
    flat = x.reshape(-1, x.shape[-1])
    parts = matmul(
        flat, linear, name="project_parts", tiles=tiles, cores=cores, out_dtype="float32"
    )
    return parts.reshape(tiles.splits, *x.shape[:-1], -1)


def norm_reference(
    stream: Residual, norm: Affine, *, epsilon: float, dtype: str
) -> tuple[Residual, jax.Array]:
    """The stream with no partial sums, and its LayerNorm in the operands' type."""
    total = stream.total()
    return Residual(total), layer_norm(total, norm, epsilon).astype(dtype)


def norm_pallas(
    stream: Residual, norm: Affine, *, epsilon: float, dtype: str
) -> tuple[Residual, jax.Array]:
    shape = stream.summed.shape
    lines, length, width = shape
    if width % _THREADS:  # The kernel gives each of its threads an equal share of a token.
        return norm_reference(stream, norm, epsilon=epsilon, dtype=dtype)
    vector = next(size for size in (4, 2, 1) if width % (_THREADS * size) == 0)
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=vector)

    load = functools.partial(mosaic.load, layout=layout)

    def body(stream_ref: Ref, norm_ref: Affine, normed_ref: Ref, *total_ref: Ref) -> None:
        # Last tokens first: those are the ones that the previous kernel left in the cache.
        token = (lines - 1 - lax.axis_index("line"), length - 1 - lax.axis_index("token"))
        x = load(stream_ref.summed.at[token])
        for part in range(len(stream.partials) if stream.partials is not None else 0):
            x += load(stream_ref.partials.at[part, *token])
        scale, *bias = (load(as_ref(ref)) for ref in norm_ref if ref is not None)
        if total_ref:
            total_ref[0][token] = x
        centred = x - jnp.sum(x) * (1 / width)
        y = centred * lax.rsqrt(jnp.sum(centred * centred) * (1 / width) + epsilon) * scale
        normed_ref[token] = (y + bias[0] if bias else y).astype(dtype)

    dtypes = [dtype] if stream.partials is None else [dtype, "float32"]
    normed, *total = mosaic.kernel(
        body,
        name="read_normed",
        out_type=[jax.ShapeDtypeStruct(shape, jnp.dtype(name)) for name in dtypes],
        grid=(lines, length),
        grid_names=("line", "token"),
    )(stream, norm)
    return Residual(total[0] if total else stream.summed), normed
