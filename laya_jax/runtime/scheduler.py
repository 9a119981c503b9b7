"""Running a Flax model's steps: which bucket each takes, and which are compiled meanwhile."""

import collections
import copy
import dataclasses
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax

from laya_jax._util.turns import DEVICE_TURNS
from laya_jax.errors import DeviceMemoryError, gist, warn
from laya_jax.model import batch
from laya_jax.prompt.rows import Rows
from laya_jax.runtime import executables
from laya_jax.runtime.buckets import (
    Bucket,
    Ladder,
    Size,
    Sizes,
    best_bucket,
    holds,
    pack,
    usual_buckets,
)
from laya_jax.runtime.devices import Placement, is_out_of_memory, usable_cores
from laya_jax.runtime.executables import Executables
from laya_jax.runtime.program import FlatWeights, Model, Recipe, program_of, weights_of
from laya_jax.runtime.runner import Counters, Lines, StepOutput
from laya_jax.runtime.transfers import transfers_for

# An accelerator's are enough to keep it busy through a full garbage collection on the host.
_CPU_STEPS_IN_FLIGHT, _STEPS_IN_FLIGHT = 3, 10
# The time lost to padding that a compile must save, where it would slow the calls beside it.
_PATIENCE_SECONDS = 0.5
# With fewer, a CPU runs a whole line in a fraction of a compile's time.
_FEW_WEIGHTS_TO_A_CORE = 50_000_000
_HAVE_RUN: weakref.WeakSet[jax.stages.Compiled] = weakref.WeakSet()


@dataclasses.dataclass
class Setup:
    """What all of one agent's steps have in common, whichever model they run."""

    placement: Placement
    ladder: Ladder  # It shrinks for good if the device runs out of memory.
    cache_folder: Path | None
    counters: Counters = dataclasses.field(default_factory=Counters)

    def __post_init__(self) -> None:
        self.transfers = transfers_for(self.placement)


class Scheduler:
    """The `Runner` of a model that XLA compiles, for each bucket apart.

    It has two policies. The *repeatable* one waits for the bucket that the rows call for. The
    *soonest* one borrows a bucket that is ready, and has the better one compiled in the background.
    """

    def __init__(self, setup: Setup, model: Model, recipe: Recipe | None) -> None:
        """The model may have shapes for weights, so that compiling can begin before it has any."""
        program = program_of(model, setup.placement)
        self.setup, self.backend, self.counters = setup, model.backend, setup.counters
        self.executables = Executables(program, recipe, setup.cache_folder, setup.counters)
        self._starts_alone = self.backend.ops.starts_alone
        self._on_cpu = self.backend.platform == "cpu"
        self.steps_in_flight = _CPU_STEPS_IN_FLIGHT if self._on_cpu else _STEPS_IN_FLIGHT
        self._weights: FlatWeights = ()
        self._lock = threading.Lock()
        self._step_seconds: dict[Bucket, float] = {}  # The least that each has taken.
        self._lost_seconds: collections.defaultdict[Bucket, float] = collections.defaultdict(float)
        self._compiling: dict[Bucket, Future[Any]] = {}
        self._failed: set[Bucket] = set()

    def with_weights(self, model: Model) -> "Scheduler":
        """Return a runner for a model of this structure. Calls under way keep the old weights."""
        new = copy.copy(self)
        with DEVICE_TURNS:
            new._weights = jax.block_until_ready(weights_of(model, self.setup.placement))
        return new

    def can_run(self, model: Model) -> bool:
        return self.executables.program.is_like(program_of(model, self.setup.placement))

    def anticipate(self) -> None:
        """Begin on the buckets that most first requests and all long jobs need."""
        ladder = self.setup.ladder
        full = ladder.batched[-1]
        if self.executables.is_ready(full):
            self.executables.start(full)
        elif self.executables.compiles_aside:
            # One of an eighth the size is ready seconds sooner, and most of the way as quick.
            eighth = min(ladder.batched, key=lambda bucket: abs(8 * bucket.tokens - full.tokens))
            for bucket in (full, eighth):
                self.executables.start(bucket)
        if not self._on_cpu:  # There the first bucket depends on the work.
            self.executables.start(ladder.general_for(Size(1, 1)), is_urgent=True)

    @property
    def step_tokens(self) -> int:
        return self.setup.ladder.batched[-1].tokens

    def choose(
        self, sizes: Sizes, previous: Bucket | None, repeatable: bool
    ) -> tuple[Bucket, Lines]:
        bucket = wanted = best_bucket(sizes, self.setup.ladder, may_split=not repeatable)
        if self._compiling:
            self._note_finished_compiles()
        if repeatable:  # A long job ends in the bucket that it ran in, which saves a compile.
            full = self.setup.ladder.batched[-1]
            bucket = full if previous == full and holds(full, sizes.oldest) else wanted
        elif not self.executables.is_ready(wanted):
            bucket = self._soonest(sizes, wanted)
        if bucket != wanted:
            self.counters.add(borrowed=1)
        return bucket, pack(sizes, bucket)

    def start(self, bucket: Bucket, rows: Rows, lines: Lines) -> Callable[[], StepOutput]:
        executable, transfers = self.executables.get(bucket), self.setup.transfers
        is_first = self._starts_alone and executable not in _HAVE_RUN
        with DEVICE_TURNS.alone() if is_first else DEVICE_TURNS:
            began, staged = time.perf_counter(), transfers.take(bucket)
            batch.fill(staged.ids, rows, lines, bucket.length, bucket.option_slots)
            pending = executable(self._weights, staged.argument)
            if is_first:
                pending.block_until_ready()
                _HAVE_RUN.add(executable)

        def wait() -> StepOutput:
            output, slots = transfers.read(staged, pending), bucket.option_slots
            seconds = time.perf_counter() - began
            self._step_seconds[bucket] = min(seconds, self._step_seconds.get(bucket, seconds))
            vectors = output[:, slots:].reshape(bucket.lines, bucket.rows, -1)
            return StepOutput(output[:, :slots], vectors)

        return wait

    def shrink(self, failed: Bucket, oldest: Sizes) -> None:
        """Halve the token budget for good."""
        ladder = self.setup.ladder
        halved = min(ladder.token_budget, failed.tokens // ladder.devices // 2)
        smaller = dataclasses.replace(ladder, token_budget=halved, is_cramped=True)
        if best_bucket(oldest, smaller).tokens >= failed.tokens:
            raise DeviceMemoryError(
                f"the device has no memory for a row of {oldest.tokens[0]} tokens; lower max_len, "
                "or free the memory that other arrays or programs hold"
            ) from None
        if smaller != ladder:  # Steps that were pending together fail together.
            self.setup.ladder = smaller
            self.counters.add(out_of_memory=1)

    def warm_up(self, work: Sequence[Sizes] | None, max_len: int) -> None:
        """Compile the buckets side by side, and run each once, until one proves too large."""
        ladder = self.setup.ladder
        if work is None:
            buckets = usual_buckets(ladder, max_len)
        else:
            buckets = list({best_bucket(sizes, ladder) for sizes in work})
        buckets.sort(key=lambda bucket: bucket.tokens)
        at_once = max(4, usable_cores(logical=True))
        for index, bucket in enumerate(buckets):
            for coming in buckets[index + 1 : index + at_once]:
                self.executables.start(coming)
            try:
                self.start(bucket, Rows.empty(), [])()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self.shrink(bucket, Sizes([1], [1]))
                return

    @functools.cached_property
    def _is_padding_cheap(self) -> bool:
        """Whether padding a row out to a whole line costs little beside a compile."""
        weights = sum(weight.size for weight in self.executables.program.weight_types)
        is_small = weights < _FEW_WEIGHTS_TO_A_CORE
        return not self._on_cpu or is_small or weights < _FEW_WEIGHTS_TO_A_CORE * usable_cores()

    def _soonest(self, sizes: Sizes, wanted: Bucket) -> Bucket:
        """Return the ready bucket that is nearest in size, or else the one to wait for."""
        ladder = self.setup.ladder
        usable = ladder.usable_for(sizes.oldest)
        ready = [bucket for bucket in usable if self.executables.is_ready(bucket)]
        if not self._is_padding_cheap and wanted not in self._failed:
            most = max(self.step_tokens, 2 * wanted.tokens)
            ready = [bucket for bucket in ready if bucket.tokens <= most]
        if not ready:  # One compile should serve this call's longest row, and most calls to come.
            general = ladder.general_for(sizes.longest)
            return general if self._is_padding_cheap and general in usable else wanted
        chosen = min(ready, key=lambda bucket: abs(math.log(bucket.tokens / wanted.tokens)))
        self._note_borrowing(wanted, chosen)
        return chosen

    def _note_borrowing(self, wanted: Bucket, chosen: Bucket) -> None:
        """Count the time that is lost, and have the bucket compiled once that is worth it."""
        waste = 1 - min(wanted.tokens, chosen.tokens) / max(wanted.tokens, chosen.tokens)
        with self._lock:
            self._lost_seconds[wanted] += waste * self._step_seconds.get(chosen, 0)
            if wanted in self._compiling or wanted in self._failed:
                return
            is_due = self._lost_seconds[wanted] >= _PATIENCE_SECONDS
            is_free = self.executables.compiles_aside and not executables.SHARED.is_full
            if is_free or (is_due and not executables.any_running()):
                self._compiling[wanted] = self.executables.start(wanted)

    def _note_finished_compiles(self) -> None:
        for bucket, build in list(self._compiling.items()):
            if not build.done() or not self._compiling.pop(bucket, None):
                continue
            self._lost_seconds.pop(bucket, None)
            if error := build.exception():
                self._failed.add(bucket)
                warn(f"the step for {bucket} did not compile, so others serve ({gist(error)})")
