"""The threads that compile, so that a caller can carry on, or be interrupted while it waits."""

import atexit
import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future
from typing import Any

from laya_jax._util.waiting import PATIENCE_SECONDS, tell_terminal

_lock = threading.Lock()
_running: dict[Hashable, tuple[threading.Thread, Future[Any]]] = {}
_exiting = threading.Event()


def start(key: Hashable, build: Callable[[], Any]) -> Future[Any]:
    """Begin `build` in a thread of its own, unless one with this key is under way."""

    def run() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            settle = functools.partial(future.set_result, build())
        except BaseException as error:
            settle = functools.partial(future.set_exception, error)
        with _lock:
            del _running[key]
            settle()

    with _lock:
        if key not in _running:
            _finish_before_exit()
            future = Future[Any]()
            thread = threading.Thread(target=run, name="laya-jax compile", daemon=True)
            try:
                _running[key] = thread, future
                thread.start()
            except BaseException:  # After Ctrl-C here, the thread may or may not have begun.
                if future.cancel():
                    _running.pop(key, None)
                raise
        return _running[key][1]


def any_running() -> bool:
    with _lock:
        return bool(_running)


def wait_for_all(seconds: float | None = None) -> None:
    """`seconds` limits the wait for each."""
    with _lock:
        threads = [thread for thread, _ in _running.values()]
    for thread in threads:
        thread.join(seconds)


def stop_if_exiting() -> None:
    """For a build to call between its stages, none of which can be interrupted."""
    if _exiting.is_set():
        raise CancelledError


def exit_now(status: int) -> None:
    """End the process without waiting for any thread."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


@functools.cache
def _finish_before_exit() -> None:
    @atexit.register
    def _() -> None:
        # A thread that is inside XLA while the interpreter is torn down crashes the process.
        _exiting.set()
        try:
            wait_for_all(PATIENCE_SECONDS)  # No timer, since no thread can be started by now.
            if any_running():
                tell_terminal("ending a compile before exit; Ctrl-C skips this")
            wait_for_all()
        except KeyboardInterrupt:
            exit_now(128 + signal.SIGINT)
        _exiting.clear()  # A later exit handler may still want an answer.
