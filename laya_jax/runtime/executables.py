"""Finding, borrowing or compiling the executable for a bucket."""

import collections
import threading
import time
from collections.abc import Callable

import jax

from laya_jax._util.lru import LRU
from laya_jax.runtime.buckets import Bucket, Ladder
from laya_jax.runtime.disk_cache import DiskCache
from laya_jax.runtime.program import Program
from laya_jax.runtime.stats import Counters

Cache = LRU[tuple[Program, Bucket], jax.stages.Compiled]

SHARED: Cache = LRU(48)  # For the whole process, so that agents of one architecture share.

# A bucket earns its own executable by being wanted this often within so many steps...
MIN_USES, RECENT_STEPS = 4, 64
# ...and no sooner than this many steps after the last compile; many more if it would evict another.
COOLDOWN_STEPS, EVICTING_COOLDOWN_STEPS = 8, 512


class Executables:
    """One agent's view of the cache."""

    def __init__(
        self, program: Program, counters: Counters, disk: DiskCache | None, cache: Cache
    ) -> None:
        self.program = program
        self._counters, self._disk, self._cache = counters, disk, cache
        self._lock = threading.Lock()
        self._building: dict[Bucket, threading.Lock] = collections.defaultdict(threading.Lock)
        self._recent: collections.deque[Bucket] = collections.deque(maxlen=RECENT_STEPS)
        self._steps_since_build = 0
        self._saved: set[Bucket] = set()

    def for_step(
        self, wanted: Bucket, ladder: Ladder, fits: Callable[[Bucket], bool]
    ) -> tuple[Bucket, jax.stages.Compiled]:
        """The wanted bucket or, while that is rare, a larger compiled one that `fits` the rows."""
        with self._lock:
            self._recent.append(wanted)
            self._steps_since_build += 1
        if executable := self._in_memory(wanted):
            self._counters.add(hits=1)
            return wanted, executable
        if not self._is_worth_compiling(wanted):
            # Past one budget's worth of padding, the compile is soon the cheaper of the two.
            most = wanted.tokens + ladder.token_budget * ladder.devices
            for bucket in ladder.buckets:
                suitable = wanted.tokens < bucket.tokens <= most and fits(bucket)
                if suitable and (executable := self._in_memory(bucket)):
                    self._counters.add(hits=1, borrowed=1)
                    return bucket, executable
        return wanted, self.get(wanted)

    def get(self, bucket: Bucket) -> jax.stages.Compiled:
        """This very bucket's executable. Threads that need the same one build it once."""
        with self._lock:
            building = self._building[bucket]
        with building:
            executable = self._in_memory(bucket)
            if executable is None:
                executable = (self._disk and self._disk.load(bucket)) or self._compile(bucket)
                self._counters.add(evictions=self._cache.put((self.program, bucket), executable))
                self._steps_since_build = 0
                self._saved.add(bucket)
            return executable

    def _in_memory(self, bucket: Bucket) -> jax.stages.Compiled | None:
        executable = self._cache.get((self.program, bucket))
        if executable and self._disk and bucket not in self._saved:  # Another agent built it.
            self._saved.add(bucket)
            if not self._disk.has(bucket):
                self._disk.store(bucket, executable)
        return executable

    def _is_worth_compiling(self, bucket: Bucket) -> bool:
        full = len(self._cache.held()) >= self._cache.capacity
        cooldown = EVICTING_COOLDOWN_STEPS if full else COOLDOWN_STEPS
        with self._lock:
            return self._steps_since_build >= cooldown and self._recent.count(bucket) >= MIN_USES

    def _compile(self, bucket: Bucket) -> jax.stages.Compiled:
        start = time.perf_counter()
        executable = self.program.compile(bucket)
        self._counters.add(compiles=1, compile_seconds=time.perf_counter() - start)
        if self._disk:
            self._disk.store(bucket, executable)
        return executable
