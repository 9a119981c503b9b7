"""Rotary position embedding, fused into the projection that makes queries, keys and values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from laya_jax.kernels import mosaic
from laya_jax.kernels.int8 import Operand, Quantised
from laya_jax.kernels.matmul import Finish, matmul
from laya_jax.kernels.mosaic import Ref, Span
from laya_jax.kernels.project import TILES
from laya_jax.kernels.tiles import Tiles, choose_tiles
from laya_jax.kernels.weights import Affine, Product, apply_linear, apply_narrow, as_array

# Scales and angles need registers too, so eight-bit sums are given fewer.
INT8_TILES = TILES | {4096: Tiles(64, 256, ping_pong=2, cluster=2)}


class Rotation(NamedTuple):
    """Each token's angles, as float32 [B, L, head_dim / 2]."""

    cos: jax.Array
    sin: jax.Array

    @classmethod
    def at(cls, positions: jax.Array, head_dim: int, theta: float) -> "Rotation":
        angles = positions[..., None].astype(jnp.float32) * rope_frequencies(head_dim, theta)
        return cls(jnp.cos(angles), jnp.sin(angles))


def rope_frequencies(head_dim: int, theta: float) -> np.ndarray:
    return 1 / np.float32(theta) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)


def reference(
    x: Operand, qkv: Affine, rotation: Rotation, *, product: Product = apply_linear
) -> jax.Array:
    """Project [B, L, D] to [B, L, 3D], and rotate the heads of the first two thirds."""
    q, k, v = jnp.split(product(x, qkv), 3, axis=-1)
    return _joined(q, k, v, rotation).astype(x.dtype)


def on_cpu(x: Operand, qkv: Affine, rotation: Rotation, *, product: Product) -> jax.Array:
    """As 2 by 2 matrices. A CPU flips slowly, and would take the cosines again for each head."""
    cos, sin = rotation
    of_first, of_second = (jnp.stack(column, 2)[:, :, None] for column in ((cos, sin), (-sin, cos)))

    def rotated(part: jax.Array) -> jax.Array:
        first, second = jnp.split(part.reshape(*part.shape[:2], -1, 2, cos.shape[-1]), 2, axis=-2)
        return (first * of_first + second * of_second).reshape(part.shape)

    q, k, v = jnp.split(product(x, qkv), 3, axis=-1)
    return jnp.concatenate([rotated(q), rotated(k), v], axis=-1, dtype=x.dtype)


def narrow(x: jax.Array, qkv: Affine, rotation: Rotation) -> jax.Array:
    """Three products, so that the values reach attention without a copy."""
    q, k, v = (apply_narrow(x, Affine(part)) for part in jnp.split(as_array(qkv.weight), 3))
    return _joined(q, k, v, rotation).astype(x.dtype)


def _joined(q: jax.Array, k: jax.Array, v: jax.Array, rotation: Rotation) -> jax.Array:
    cos = rotation.cos[:, :, None, None]
    sin = jnp.stack([-rotation.sin, rotation.sin], axis=2)[:, :, None]

    def rotated(part: jax.Array) -> jax.Array:
        pairs = part.reshape(*part.shape[:2], -1, 2, cos.shape[-1])
        return (pairs * cos + jnp.flip(pairs, -2) * sin).reshape(part.shape)

    return jnp.concatenate([rotated(q), rotated(k), v], axis=-1)


def pallas(x: Operand, qkv: Affine, rotation: Rotation, *, cores: int) -> jax.Array:
    width = qkv.weight.shape[0] // 3

    # The product arrives one head at a time, and a thread holds both members of each pair that
    # rotates together, so the rotation moves no data.
    def rotate(rows: Span, cos_ref: Ref, sin_ref: Ref) -> Finish:
        cos, sin = mosaic.load_tile(cos_ref.at[rows]), mosaic.load_tile(sin_ref.at[rows])
        return lambda columns, head: jnp.where(
            columns.start < 2 * width, _rotate(head, cos, sin), head
        )

    tables = tuple(table.reshape(-1, table.shape[-1]) for table in rotation)
    tiles = choose_tiles(x, qkv, cores, INT8_TILES if isinstance(x, Quantised) else TILES, unit=64)
    return matmul(
        x, qkv, name="project_rope", tiles=tiles, cores=cores, epilogue=rotate, extras=tables
    )[0]


def _rotate(heads: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    half = heads.shape[-1] // 2
    first, second = heads[..., :half], heads[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
