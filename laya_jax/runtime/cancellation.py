"""Stopping a call between two steps, once nobody waits for its results."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

_is_abandoned = contextvars.ContextVar[Callable[[], bool] | None]("is_abandoned", default=None)


class AbandonedError(Exception):
    """The work was stopped on request."""


@contextlib.contextmanager
def stopping_when(is_abandoned: Callable[[], bool]) -> Iterator[None]:
    """Within the block, this thread's calls raise `AbandonedError` once the function says so."""
    token = _is_abandoned.set(is_abandoned)
    try:
        yield
    finally:
        _is_abandoned.reset(token)


def stop_if_abandoned() -> None:
    if (is_abandoned := _is_abandoned.get()) and is_abandoned():
        raise AbandonedError
