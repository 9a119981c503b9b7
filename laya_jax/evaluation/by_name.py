"""The base of results that hold several others by name."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from laya_jax.display.displayable import Displayable

Value = TypeVar("Value")


class ByName(Displayable, Mapping[str, Value]):
    """A read-only mapping that keeps its order, and prints as one document."""

    def __init__(self, each: Mapping[str, Value]) -> None:
        self._each = dict(each)

    def __getitem__(self, name: str) -> Value:
        return self._each[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._each)

    def __len__(self) -> int:
        return len(self._each)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self)})"
