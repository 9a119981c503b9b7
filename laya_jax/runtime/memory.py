"""Telling a failed allocation on a device from other errors."""

import contextlib
from collections.abc import Callable, Iterator

import jax


@contextlib.contextmanager
def when_out_of_memory(error_to_raise: Callable[[], Exception]) -> Iterator[None]:
    try:
        yield
    # Once an executable has run, JAX calls it by a quicker path that raises ValueError.
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower():
            raise error_to_raise() from None
        raise
