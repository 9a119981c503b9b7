"""Handing work to a pool of threads, which refuses it once the main thread has ended."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

Made = TypeVar("Made")


def begin_in(pool: Executor, work: Callable[[], Made]) -> Callable[[], Made]:
    """Return the function that waits for the work, or that does it if the pool will not."""
    try:
        return pool.submit(work).result
    except RuntimeError:
        return work
