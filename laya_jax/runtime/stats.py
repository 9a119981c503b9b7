"""Counts of what an agent has done."""

import collections
import dataclasses
import threading


@dataclasses.dataclass(frozen=True)
class Stats:
    """Counts of what an agent has done.

    Attributes:
        rows: The rows that were run, one for each state and question.
        tokens: The tokens in those rows.
        padded_tokens: The tokens in the buckets that ran them, padding included.
        steps: The calls of a compiled step.
        hits: The steps whose executable was in memory.
        borrowed: The steps that ran in another bucket, or on stopgap kernels, to avoid a compile.
        compiles: The buckets that were compiled.
        compile_seconds: The time that took, in the background or not.
        disk_hits: The executables that were read from `cache_dir`.
        disk_errors: The cache files that could not be read or written.
        evictions: The executables that were dropped to make room for others.
        out_of_memory: The times that the token budget was halved.
        wait_seconds: The time that calls waited for a bucket to be compiled or read from disk.
    """

    rows: int = 0
    tokens: int = 0
    padded_tokens: int = 0
    steps: int = 0
    hits: int = 0
    borrowed: int = 0
    compiles: int = 0
    compile_seconds: float = 0.0
    disk_hits: int = 0
    disk_errors: int = 0
    evictions: int = 0
    out_of_memory: int = 0
    wait_seconds: float = 0.0

    @property
    def padding_share(self) -> float:
        """The share of `padded_tokens` that were padding."""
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
