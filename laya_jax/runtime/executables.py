"""A bucket's executable: from memory, from disk, or compiled."""

import functools
import time
from concurrent.futures import Future

import jax

from laya_jax._util.lru import LRU
from laya_jax._util.waiting import waiting_for
from laya_jax.runtime import builds
from laya_jax.runtime.buckets import Bucket
from laya_jax.runtime.disk_cache import DiskCache
from laya_jax.runtime.program import Program
from laya_jax.runtime.stats import Counters

Cache = LRU[tuple[Program, Bucket], jax.stages.Compiled]

SHARED: Cache = LRU(48)  # For the whole process, so that agents of one architecture share.


class Executables:
    """One agent's view of the cache."""

    def __init__(
        self, program: Program, counters: Counters, disk: DiskCache | None, cache: Cache
    ) -> None:
        self.program = program
        self._counters, self._disk, self._cache = counters, disk, cache
        self._on_disk: dict[Bucket, bool] = {}
        self._saved: set[Bucket] = set()

    @property
    def is_full(self) -> bool:
        return len(self._cache.held()) >= self._cache.capacity

    def is_ready(self, bucket: Bucket) -> bool:
        """Whether it can be had without compiling."""
        if (self.program, bucket) in self._cache:
            return True
        if bucket not in self._on_disk:
            self._on_disk[bucket] = bool(self._disk and self._disk.has(bucket))
        return self._on_disk[bucket]

    def start(self, bucket: Bucket) -> Future[jax.stages.Compiled]:
        """Load or compile it in the background. All who need the same one share the work."""
        return builds.start((self.program, bucket), functools.partial(self._build, bucket))

    def for_step(self, bucket: Bucket) -> jax.stages.Compiled:
        self._counters.add(hits=(self.program, bucket) in self._cache)
        return self.get(bucket)

    def get(self, bucket: Bucket) -> jax.stages.Compiled:
        executable = self._cache.get((self.program, bucket))
        if not executable:
            verb, began = "loading" if self.is_ready(bucket) else "compiling", time.perf_counter()
            with waiting_for(f"{verb} the model's step for {bucket} tokens"):
                executable = self.start(bucket).result()
            self._counters.add(wait_seconds=time.perf_counter() - began)
        if self._disk and bucket not in self._saved:  # Another agent built it.
            self._saved.add(bucket)
            if not self._disk.has(bucket):
                self._disk.store(bucket, executable)
        return executable

    def _build(self, bucket: Bucket) -> jax.stages.Compiled:
        if executable := self._cache.get((self.program, bucket)):
            return executable
        executable = (self._disk and self._disk.load(bucket)) or self._compile(bucket)
        self._saved.add(bucket)
        self._on_disk.pop(bucket, None)
        self._counters.add(evictions=self._cache.put((self.program, bucket), executable))
        return executable

    def _compile(self, bucket: Bucket) -> jax.stages.Compiled:
        began = time.perf_counter()
        executable = self.program.compile(bucket, between_stages=builds.stop_if_exiting)
        self._counters.add(compiles=1, compile_seconds=time.perf_counter() - began)
        if self._disk:
            self._disk.store(bucket, executable)
        return executable
