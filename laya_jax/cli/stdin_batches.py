"""Reading a slow source so that what has arrived is answered without waiting for the rest."""

import contextvars
import queue
import threading
from collections.abc import Iterator
from typing import Any

_PAUSE_SECONDS = 0.1
_END = object()


def arrival_batches(items: Iterator[Any]) -> Iterator[Iterator[Any]]:
    """Batches of items, each ending when the source pauses. Use up each before taking the next."""
    arrived: queue.Queue[Any] = queue.Queue(256)
    failures: list[Exception] = []
    ended = False

    def read() -> None:
        try:
            for item in items:
                arrived.put(item)
        except Exception as error:
            failures.append(error)
        arrived.put(_END)

    def batch(item: Any) -> Iterator[Any]:
        nonlocal ended
        while item is not _END:
            yield item
            try:
                item = arrived.get(timeout=_PAUSE_SECONDS)
            except queue.Empty:
                return
        ended = True

    threading.Thread(target=contextvars.copy_context().run, args=[read], daemon=True).start()
    while not ended:
        yield batch(arrived.get())
    if failures:
        raise failures[0]
