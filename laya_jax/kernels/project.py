"""A projection with an optional activation, for the head."""

from typing import Literal

import jax
import jax.numpy as jnp

from laya_jax.kernels.int8 import Operand
from laya_jax.kernels.matmul import Finish, matmul
from laya_jax.kernels.tiles import Tiles, choose_tiles
from laya_jax.kernels.weights import Affine, Product, apply_linear

Activation = Literal["relu"] | None

TILES = {0: Tiles(128, 192, ping_pong=2, cluster=2)}


def reference(
    x: Operand, linear: Affine, *, activation: Activation = None, product: Product = apply_linear
) -> jax.Array:
    """`activation(x @ kernel.T + bias)` in x's type."""
    y = product(x, linear)
    return (jax.nn.relu(y) if activation else y).astype(x.dtype)


def pallas(x: Operand, linear: Affine, *, cores: int, activation: Activation = None) -> jax.Array:
    def relu(_: object) -> Finish:
        return lambda _, product: jnp.maximum(product, 0.0)

    tiles, epilogue = choose_tiles(x, linear, cores, TILES), relu if activation else None
    return matmul(x, linear, name="project", tiles=tiles, cores=cores, epilogue=epilogue)[0]
