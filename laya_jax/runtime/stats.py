"""Counts of what an agent has done."""

import collections
import dataclasses
import threading


@dataclasses.dataclass(frozen=True)
class Stats:
    rows: int = 0
    tokens: int = 0  # In the rows themselves.
    padded_tokens: int = 0  # In the buckets that ran them, padding included.
    steps: int = 0
    hits: int = 0  # Steps whose executable was in memory.
    borrowed: int = 0  # Hits that used a larger bucket to avoid a compile.
    compiles: int = 0
    compile_seconds: float = 0.0
    disk_hits: int = 0
    disk_errors: int = 0  # Cache files that could not be read or written.
    evictions: int = 0
    out_of_memory: int = 0  # Times that the token budget was halved.

    @property
    def padding_share(self) -> float:
        return 1 - self.tokens / self.padded_tokens if self.padded_tokens else 0.0


class Counters:
    """Accumulates `Stats` from many threads."""

    def __init__(self) -> None:
        self._counts: collections.defaultdict[str, float] = collections.defaultdict(int)
        self._lock = threading.Lock()

    def add(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._counts[name] += amount

    def snapshot(self) -> Stats:
        with self._lock:
            return Stats(**self._counts)  # type: ignore[arg-type]
