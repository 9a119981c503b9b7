"""Progress bars for long calls, in a terminal and in a notebook."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

from laya_jax._util import waiting

Item = TypeVar("Item")


@contextlib.contextmanager
def progress_bar(activity: str, unit: str) -> Iterator[Callable[..., None]]:
    """Yield a function to tell the work done and its total. Only a long call shows anything."""
    in_notebook = waiting.in_a_notebook()
    has_bar = hasattr(sys.stderr, "rich_proxied_file")  # A command's own.
    if has_bar or not (in_notebook or waiting.at_a_terminal()):
        yield lambda *_: None
        return
    from tqdm import tqdm

    def update(done: int, total: int | None, *_: Any) -> None:
        bar.total = total
        bar.update(done - bar.n)

    file: Any = waiting.NotebookLine() if in_notebook else sys.stderr
    shown = {"desc": f"laya-jax: {activity}", "unit": f" {unit}", "mininterval": 0.5, "miniters": 1}
    with tqdm(file=file, delay=waiting.PATIENCE_SECONDS, leave=False, **shown) as bar:
        yield update


def tracked(
    items: Iterable[Item], activity: str, unit: str, total: int | None = None
) -> Iterator[Item]:
    with progress_bar(activity, unit) as update:
        for done, item in enumerate(items, start=1):
            yield item
            update(done, len(items) if isinstance(items, Sized) else total)
