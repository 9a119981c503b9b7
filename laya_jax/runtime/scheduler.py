"""Which bucket a step runs in, and which are compiled meanwhile."""

import collections
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from laya_jax.errors import gist, warn
from laya_jax.runtime import builds
from laya_jax.runtime.buckets import Bucket, Ladder, Size, best_bucket, holds
from laya_jax.runtime.costs import Costs
from laya_jax.runtime.executables import Executables

_TYPICAL_ROW = 100  # Tokens, for a job of which only the number of rows is known.


class Scheduler:
    """Sends work through the buckets that are ready, while better ones compile in the background.

    A missing bucket is charged the time that is lost for want of it. It is compiled when that
    passes the price of compiling, so one that is rarely wanted never is.
    """

    def __init__(self, executables: Executables, costs: Costs) -> None:
        self._executables, self._costs = executables, costs
        self._lock = threading.Lock()
        self._lost: collections.defaultdict[Bucket, float] = collections.defaultdict(float)
        self._background: tuple[Bucket, Future[Any]] | None = None
        self._failed: set[Bucket] = set()

    def choose(self, sizes: Sequence[Size], ladder: Ladder, wanted: Bucket) -> Bucket:
        """The bucket for the next step. One that is not ready is worth waiting for."""
        self._notice_failure()
        if self._executables.is_ready(wanted):
            return wanted
        tokens = sum(size.tokens for size in sizes)

        def loss(bucket: Bucket) -> float:
            took, best = (self._costs.run(it, tokens, ladder.devices) for it in (bucket, wanted))
            return took - best

        usable = ladder.usable_for(sizes[0])
        chosen = min(filter(self._executables.is_ready, usable), key=loss, default=None)
        if chosen is None:
            # So that one compile serves this call's longest row, and most of the calls to come.
            general = ladder.general_for(max(sizes))
            is_cheap = general in usable and loss(general) <= self._costs.compile / 4
            return general if is_cheap else wanted
        if loss(chosen) > self._costs.compile and wanted not in self._failed:
            return wanted
        self._charge(wanted, loss(chosen) * min(1, chosen.tokens / tokens))
        return chosen

    def _charge(self, bucket: Bucket, seconds: float) -> None:
        # Another bucket would be evicted, and may have to be compiled again.
        price = self._costs.compile if self._executables.is_full else self._costs.background
        with self._lock:
            self._lost[bucket] += max(0, seconds)
            is_earned = self._lost[bucket] >= price and bucket not in self._failed
            if is_earned and not self._background and not builds.any_running():
                self._lost[bucket] = 0
                self._background = bucket, self._executables.start(bucket)

    def _notice_failure(self) -> None:
        if not self._background:
            return
        with self._lock:
            if not self._background or not self._background[1].done():
                return
            (bucket, build), self._background = self._background, None
            if error := build.exception():
                self._failed.add(bucket)
        if error:
            warn(f"the step for {bucket} tokens did not compile, so others serve ({gist(error)})")


def repeatable_choice(
    oldest: Size, ladder: Ladder, wanted: Bucket, previous: Bucket | None
) -> Bucket:
    """A choice that the call's rows alone decide. A long job ends in the bucket that it ran in."""
    full = ladder.batched[-1]
    return full if previous == full and holds(full, oldest) else wanted


def choice_for_job(oldest: Size, ladder: Ladder, costs: Costs, job_rows: int) -> Bucket:
    """A choice that is the same wherever in a job a run begins, and that takes few compiles."""
    general, full = ladder.general_for(oldest), ladder.batched[-1]
    if general not in ladder.batched:
        return best_bucket([oldest], ladder)
    slow, quick = (costs.run(it, job_rows * _TYPICAL_ROW, ladder.devices) for it in (general, full))
    return full if slow - quick > costs.compile / 2 else general
