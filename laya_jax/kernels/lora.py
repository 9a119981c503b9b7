"""A frozen weight with a low-rank update, whose gradient never takes the weight's size."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from laya_jax.kernels.weights import Affine, Product


class Adapted(NamedTuple):
    """`merged` holds the update `scale * up @ down`, so the forward pass has one product."""

    merged: jax.Array  # [out, in]
    down: jax.Array  # [rank, in]
    up: jax.Array  # [out, rank]
    scale: float = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.merged.shape


def merged(linear: Affine) -> Affine:
    weight = linear.weight
    return linear._replace(weight=weight.merged) if isinstance(weight, Adapted) else linear


def beside(product: Product) -> Product:
    """A product that takes adapted weights too, and leaves all others to `product`."""
    return functools.partial(_apply, product)


def _apply(product: Product, x: jax.Array, linear: Affine) -> jax.Array:
    y = product(x, merged(linear))
    if not isinstance(linear.weight, Adapted):
        return y
    _, down, up, scale = linear.weight
    narrow = scale * product(lax.stop_gradient(x), Affine(down)).astype(x.dtype)
    return y + _only_its_derivative(product(narrow, Affine(up)))


@jax.custom_jvp
def _only_its_derivative(x: jax.Array) -> jax.Array:
    return jnp.zeros_like(x)


_only_its_derivative.defjvp(lambda primals, tangents: (jnp.zeros_like(*primals), tangents[0]))
