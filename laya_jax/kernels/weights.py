"""Weights as the ops take them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from laya_jax.kernels.mosaic import Ref


class Stacked(NamedTuple):
    """One layer's weight, left inside the stack of all layers' so that no copy of it is made."""

    stack: jax.Array
    layer: jax.Array  # int32 [1]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]

    def astype(self, dtype: jnp.dtype) -> "Stacked":
        return self._replace(stack=self.stack.astype(dtype))


Weight = jax.Array | Stacked


class Affine(NamedTuple):
    """A projection's [out, in] kernel or a norm's scale, with its bias if it has one."""

    weight: Weight
    bias: Weight | None = None


def as_array(weight: Weight) -> jax.Array:
    return weight.stack[weight.layer[0]] if isinstance(weight, Stacked) else weight


def as_ref(weight: Ref) -> Ref:
    """Inside a kernel, the memory that holds a weight."""
    return weight.stack.at[weight.layer[0]] if isinstance(weight, Stacked) else weight


def precision_for(dtype: jnp.dtype) -> lax.Precision | None:
    """Left to itself, JAX multiplies float32 as TF32 on a GPU and as bfloat16 on a TPU."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None


def apply_linear(x: jax.Array, linear: Affine) -> jax.Array:
    """`x @ kernel.T + bias` through XLA, with operands of x's type and a float32 result."""
    y = jnp.einsum(
        "...i,oi->...o",
        x,
        as_array(linear.weight).astype(x.dtype),
        precision=precision_for(x.dtype),
        preferred_element_type=jnp.float32,
    )
    return y if linear.bias is None else y + as_array(linear.bias)
