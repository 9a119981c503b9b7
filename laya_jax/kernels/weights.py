"""Weights as the ops take them, and their products through XLA."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from laya_jax.kernels.mosaic import Ref

_FEW_TOKENS = 128
# On a GPU, cuBLAS's own choice of product: as quick as a tuned one, and the same in every process.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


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

    weight: Any  # A `Weight`, or for eight-bit products one that is `Quantised`.
    bias: Weight | None = None


Product = Callable[[Any, Affine], jax.Array]  # `apply_linear`, or one of its other forms.


def as_array(weight: Weight) -> jax.Array:
    return weight.stack[weight.layer[0]] if isinstance(weight, Stacked) else weight


def as_ref(weight: Ref) -> Ref:
    """Inside a kernel, the memory that holds a weight."""
    return weight.stack.at[weight.layer[0]] if isinstance(weight, Stacked) else weight


def multiply(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An einsum of two operands of one type, summed and returned in float32."""
    if a.dtype == jnp.bfloat16:
        return _multiply_bfloat16(spec, a, b)
    # Left to itself, JAX multiplies float32 as TF32 on a GPU and as bfloat16 on a TPU.
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _multiply_bfloat16(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(spec, a, b, preferred_element_type=jnp.float32)


@_multiply_bfloat16.defjvp
def _narrow_tangent(spec: str, operands: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Otherwise the float32 cotangent would make the backward products float32 too."""
    (a, b), (da, db) = operands, tangents
    tangent = jnp.einsum(spec, da, b) + jnp.einsum(spec, a, db)
    return _multiply_bfloat16(spec, a, b), tangent.astype(jnp.float32)


def apply_linear(x: jax.Array, linear: Affine) -> jax.Array:
    """`x @ kernel.T + bias` through XLA, with operands of x's type and a float32 result."""
    y = multiply("...i,oi->...o", x, as_array(linear.weight).astype(x.dtype))
    return biased(y, linear)


def apply_narrow(x: jax.Array, linear: Affine) -> jax.Array:
    """`apply_linear` with the product rounded to x's type, so that half as many bytes are moved."""
    y = jnp.einsum("...i,oi->...o", x, as_array(linear.weight).astype(x.dtype))
    return biased(y.astype(jnp.float32), linear)


def apply_on_cpu(x: jax.Array, linear: Affine) -> jax.Array:
    """`apply_linear`. A CPU repacks a product's right operand, so a few tokens go on that side."""
    if x.size // x.shape[-1] > _FEW_TOKENS:
        return apply_linear(x, linear)
    y = multiply("oi,...i->o...", as_array(linear.weight).astype(x.dtype), x)
    # Without the barrier, XLA swaps the operands back.
    return biased(jnp.moveaxis(lax.optimization_barrier(y), 0, -1), linear)


def biased(y: jax.Array, linear: Affine) -> jax.Array:
    return y if linear.bias is None else y + as_array(linear.bias)
