"""A bounded mapping for caches."""

import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

_LARGEST_KEY_BYTES = 16_384


class LRU(Generic[Key, Value]):
    """Holds at most `capacity` values and forgets the least recently used. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._values: OrderedDict[Key, Value] = OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, key: Key) -> bool:
        """Asking does not count as a use."""
        return key in self._values

    @property
    def is_full(self) -> bool:
        return len(self._values) >= self.capacity

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
            return value

    def put(self, key: Key, value: Value) -> int:
        """Store `value` and return how many others were evicted to make room."""
        with self._lock:
            self._values[key] = value
            self._values.move_to_end(key)
            excess = max(0, len(self._values) - self.capacity)
            for _ in range(excess):
                self._values.popitem(last=False)
            return excess

    def discard(self, key: Key) -> None:
        with self._lock:
            self._values.pop(key, None)

    def held(self) -> list[Key]:
        with self._lock:
            return list(self._values)


def by_value(cache: LRU[bytes, Value], arguments: object, make: Callable[[], Value]) -> Value:
    """Cache `make()` by the present value of `arguments`, which may be unhashable and mutable."""
    try:
        key = pickle.dumps(arguments)  # Unlike equality, it tells 1 from True. It is never loaded.
    except Exception:  # Any object can refuse to be pickled, in its own way.
        return make()
    value = cache.get(key)
    if value is None:
        value = make()
        if len(key) <= _LARGEST_KEY_BYTES:
            cache.put(key, value)
    return value
