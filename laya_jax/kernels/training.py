"""The ops that a GPU trains with: 16-bit products, and little kept for the backward pass.

Unlike those that answer, they have reverse-mode derivatives only.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from laya_jax.kernels import geglu, lora, norm, norm_backward, project, residual, rope
from laya_jax.kernels.attention import cudnn, hopper_backward
from laya_jax.kernels.mosaic import WGMMA_ROWS
from laya_jax.kernels.residual import Residual
from laya_jax.kernels.rope import Rotation
from laya_jax.kernels.warps import SLICE
from laya_jax.kernels.weights import Affine, apply_narrow

_product = lora.beside(apply_narrow)
_rope = functools.partial(rope.reference, product=_product)


def with_cudnn(dtype: str) -> dict[str, Any]:
    """The fields of `Ops` that differ from the reference's."""
    return {
        "project": functools.partial(project.reference, product=_product),
        "project_rope": _rope,
        "project_geglu": _geglu,
        "project_add": functools.partial(residual.add_reference, product=_product),
        "read_normed": functools.partial(_read_normed, dtype=dtype),
        "attention": cudnn.with_own_gradient,
        "kept_bytes": (42, 0),
    }


def with_pallas(dtype: str, cores: int) -> dict[str, Any]:
    def fused_rope(x: jax.Array, qkv: Affine, rotation: Rotation) -> jax.Array:
        return rope.pallas(x, lora.merged(qkv), rotation, cores=cores)

    def read_normed(stream: Residual, affine: Affine, *, epsilon: float) -> tuple[Residual, Any]:
        read = _read_normed if stream.summed.shape[-1] % SLICE else norm_backward.read_normed
        return read(stream, affine, epsilon=epsilon, dtype=dtype)

    def leave_to_the_norm(stream: Residual, x: jax.Array, linear: Affine) -> Residual:
        return Residual(stream.total(), _product(x, linear).astype(dtype)[None])

    return with_cudnn(dtype) | {
        "project_add": leave_to_the_norm,
        "read_normed": read_normed,
        "project_rope": _with_gradient_of(_rope, fused_rope),
        "attention": hopper_backward.attention,
        "plan_attention": hopper_backward.plan_blocks,
        "token_multiple": WGMMA_ROWS,
        "skips_masked_blocks": True,
    }


def _read_normed(
    stream: Residual, affine: Affine, *, epsilon: float, dtype: str
) -> tuple[Residual, jax.Array]:
    normed = jax.checkpoint(lambda x, weights: norm.layer_norm(x, weights, epsilon).astype(dtype))
    stream = stream.settled()
    return stream, normed(stream.summed, affine)


def _geglu(x: jax.Array, gate_up: Affine) -> jax.Array:
    """Only the 16-bit projection is kept, and the rest is computed again."""
    activated = jax.checkpoint(lambda y: geglu.activated(y.astype(jnp.float32)).astype(x.dtype))
    return activated(_product(x, gate_up).astype(x.dtype))


def _with_gradient_of(reference: Callable[..., Any], kernel: Callable[..., Any]) -> Any:
    """For an op whose gradient needs only its operands, so the reference's result is unused."""
    op = jax.custom_vjp(kernel)
    op.defvjp(
        lambda *operands: (kernel(*operands), operands),
        lambda operands, grad: jax.vjp(reference, *operands)[1](grad),
    )
    return op
