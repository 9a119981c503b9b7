"""The entry point, which takes charge of signals before the slow imports begin."""

import gc
import signal
import sys
import threading
from typing import Any, NoReturn

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)  # There is nothing to clean up yet.
    from laya_jax.cli import app

    for number in _SIGNALS:
        signal.signal(number, _unwind)
    gc.freeze()  # Or each full collection walks all that importing JAX made.
    sys.unraisablehook = _on_unraisable
    app.run()


def _unwind(number: int, _: object) -> NoReturn:
    """Exit by way of an exception, so that unfinished files are removed."""
    raise SystemExit(128 + number)


def _on_unraisable(event: Any) -> None:
    if isinstance(event.exc_value, SystemExit):
        # The signal landed in a garbage-collection callback of JAX's, which swallows exceptions.
        threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()
    elif "Event loop is closed" not in str(event.exc_value):  # Orbax, after a failure we report.
        sys.__unraisablehook__(event)


if __name__ == "__main__":
    main()
