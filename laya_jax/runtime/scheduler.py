"""Which executable a step runs in, and which are compiled meanwhile."""

import collections
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from laya_jax.errors import gist, warn
from laya_jax.runtime import builds
from laya_jax.runtime.buckets import LENGTHS, Bucket, Ladder, Size, Sizes, holds
from laya_jax.runtime.costs import Costs
from laya_jax.runtime.executables import Executables

_STOPGAP_SLOWNESS = 2


class Choice(NamedTuple):
    executables: Executables
    bucket: Bucket


class Scheduler:
    """Sends work through the buckets that are ready, while better ones compile in the background.

    A missing bucket is charged the time that is lost for want of it. It is compiled when that
    passes the price of compiling, so one that is rarely wanted never is. `stopgap` is the same
    model on kernels that compile sooner and run slower.
    """

    def __init__(self, own: Executables, stopgap: Executables | None, costs: Costs) -> None:
        self.own, self._quick_to_compile, self._costs = own, stopgap or own, costs
        self._lock = threading.Lock()
        self._lost: collections.defaultdict[Bucket, float] = collections.defaultdict(float)
        self._background: tuple[Bucket, Future[Any]] | None = None
        self._failed: set[Bucket] = set()

    def anticipate(self, ladder: Ladder) -> None:
        """Begin on the executable that most first calls need."""
        bucket = ladder.general_for(Size(1, 1))
        (self.own if self.own.is_ready(bucket) else self._quick_to_compile).start(bucket)

    def soonest(self, sizes: Sizes, ladder: Ladder, wanted: Bucket) -> Choice:
        """The choice that answers soonest. If it is not ready, it is worth waiting for."""
        self._settle_background()
        ideal = Choice(self.own, wanted)
        if self.own.is_ready(wanted):
            return ideal
        waiting = sum(sizes.tokens)
        # More rows usually follow those that overflow a step, so they are not priced as a tail.
        tokens = waiting if waiting <= wanted.tokens else waiting - waiting % wanted.tokens

        def loss(choice: Choice) -> float:
            return self._seconds(choice, tokens, ladder) - self._seconds(ideal, tokens, ladder)

        usable = ladder.usable_for(sizes.oldest)
        choices = (
            Choice(kind, it)
            for kind in dict.fromkeys([self.own, self._quick_to_compile])
            for it in usable
        )
        ready = (choice for choice in choices if choice.executables.is_ready(choice.bucket))
        chosen = min(ready, key=loss, default=None)
        if chosen is None:
            return self._first(sizes, ladder, wanted, loss)
        if loss(chosen) > self._costs.compile and wanted not in self._failed:
            return ideal
        share = min(1, chosen.bucket.tokens / tokens)
        self._charge(wanted, share * loss(chosen), ends_call=waiting <= chosen.bucket.tokens)
        return chosen

    def for_tail(self, sizes: Sizes, ladder: Ladder, wanted: Bucket) -> Bucket:
        """A smaller bucket, if that and another that are ready would end a long job sooner."""
        if (tokens := sum(sizes.tokens)) > wanted.tokens:
            return wanted
        longest = sizes.longest
        ready = [it for it in ladder.batched if holds(it, longest) and self.own.is_ready(it)]
        first = max((it for it in ready if it.tokens < tokens), default=None)
        if first is None:
            return wanted
        left = tokens - first.tokens + longest.tokens  # The first step leaves gaps too.
        second = next((it for it in ready if it.tokens >= left), wanted)
        one, *two = (self._costs.run(it, 1, ladder.devices) for it in (wanted, first, second))
        return first if sum(two) < one else wanted

    def repeatable(
        self, oldest: Size, ladder: Ladder, wanted: Bucket, previous: Bucket | None
    ) -> Choice:
        """A choice that the call's rows alone decide. A long job ends in the bucket it ran in."""
        full = ladder.batched[-1]
        return Choice(self.own, full if previous == full and holds(full, oldest) else wanted)

    def for_job(self, oldest: Size, ladder: Ladder, job_tokens: int) -> Choice:
        """A choice that is the same wherever in a job a run begins, and takes few compiles."""
        small = Choice(self._quick_to_compile, ladder.general_for(oldest))
        large = Choice(self.own, ladder.batched[-1])
        if not holds(large.bucket, oldest):
            usable = ladder.usable_for(oldest)
            return Choice(self.own, next((it for it in usable if it.length in LENGTHS), usable[0]))
        slow, quick = (self._seconds(it, job_tokens, ladder) for it in (small, large))
        return large if slow - quick > self._costs.compile / 2 else small

    def _first(
        self, sizes: Sizes, ladder: Ladder, wanted: Bucket, loss: Callable[[Choice], float]
    ) -> Choice:
        """One compile that serves this call's longest row, and most of the calls to come."""
        general = Choice(self._quick_to_compile, ladder.general_for(sizes.longest))
        is_usable = general.bucket in ladder.usable_for(sizes.oldest)
        is_cheap = is_usable and loss(general) <= self._costs.compile / 4
        return general if is_cheap else general._replace(bucket=wanted)

    def _seconds(self, choice: Choice, tokens: int, ladder: Ladder) -> float:
        slowness = 1 if choice.executables is self.own else _STOPGAP_SLOWNESS
        return slowness * self._costs.run(choice.bucket, tokens, ladder.devices)

    def _charge(self, bucket: Bucket, seconds: float, *, ends_call: bool) -> None:
        # Tracing holds the GIL, which slows the rest of a call far more than the next pause.
        price = self._costs.between_calls if ends_call else self._costs.beside_a_call
        if self.own.is_full:  # Another bucket would be evicted, and may be wanted again.
            price = self._costs.compile
        with self._lock:
            if bucket not in self._failed:
                self._lost[bucket] += max(0, seconds)
            if not self._lost or self._background or builds.any_running():
                return
            dearest = max(self._lost, key=self._lost.__getitem__)
            if self._lost[dearest] >= price:
                self._background = dearest, self.own.start(dearest)

    def _settle_background(self) -> None:
        if not self._background:
            return
        with self._lock:
            if not self._background or not self._background[1].done():
                return
            (bucket, build), self._background = self._background, None
            del self._lost[bucket]
            if error := build.exception():
                self._failed.add(bucket)
        if error:
            warn(f"the step for {bucket} tokens did not compile, so others serve ({gist(error)})")
