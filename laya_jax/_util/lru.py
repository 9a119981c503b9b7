"""A bounded mapping for caches."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class LRU(Generic[Key, Value]):
    """Holds at most `capacity` values and forgets the least recently used. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._values: OrderedDict[Key, Value] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if key not in self._values:
                return None
            self._values.move_to_end(key)
            return self._values[key]

    def put(self, key: Key, value: Value) -> int:
        """Store `value` and return how many others were evicted to make room."""
        with self._lock:
            self._values[key] = value
            self._values.move_to_end(key)
            excess = max(0, len(self._values) - self.capacity)
            for _ in range(excess):
                self._values.popitem(last=False)
            return excess

    def held(self) -> list[Key]:
        with self._lock:
            return list(self._values)
