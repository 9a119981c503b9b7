"""Telling a person at a terminal or a notebook what a long wait is for."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

PATIENCE_SECONDS = 2.0


@contextlib.contextmanager
def waiting_for(activity: str) -> Iterator[None]:
    """Name the activity if the block outlasts a person's patience. Logs and pipes get nothing."""
    ipython = sys.modules.get("IPython")
    in_notebook = hasattr(ipython and ipython.get_ipython(), "kernel")
    if not in_notebook and not _at_a_terminal():
        yield
        return
    displays: list[Any] = []

    def show() -> None:
        if in_notebook:
            display = sys.modules["IPython.display"].display
            displays.append(display({"text/plain": _notice(activity)}, raw=True, display_id=True))
        else:
            tell_terminal(activity)

    timer = threading.Timer(PATIENCE_SECONDS, show)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        for display in displays:
            display.update({"text/plain": ""}, raw=True)  # A saved notebook should not keep it.


def tell_terminal(activity: str) -> None:
    if _at_a_terminal():
        print(_notice(activity), file=sys.stderr, flush=True)


def _notice(activity: str) -> str:
    return f"laya-jax: {activity}..."


def _at_a_terminal() -> bool:
    # A progress bar replaces `sys.stderr` with a proxy that writes above it.
    stream: Any = getattr(sys.stderr, "rich_proxied_file", sys.stderr)
    try:
        return stream.isatty()
    except (AttributeError, ValueError):  # It is a logger's stand-in, or closed.
        return False
