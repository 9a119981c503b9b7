"""Derivatives for kernels that have none of their own."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

Result = TypeVar("Result")


def differentiable(
    kernel: Callable[..., Result], reference: Callable[..., Result]
) -> Callable[..., Result]:
    """Run `kernel`, but take derivatives through `reference`, which computes the same function.

    Keyword arguments are static, and go to both.
    """

    def call(*operands: Any, **static: Any) -> Result:
        op = jax.custom_jvp(lambda *operands: kernel(*operands, **static))
        op.defjvp(functools.partial(jax.jvp, functools.partial(reference, **static)))
        return op(*operands)

    return call
