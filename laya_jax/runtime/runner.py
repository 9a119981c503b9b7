"""Running a stream of rows through the model, with the host a step ahead of the device."""

import collections
import contextlib
import contextvars
import dataclasses
import operator
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
from flax import nnx

from laya_jax._util.files import StrPath
from laya_jax.errors import DeviceMemoryError
from laya_jax.model import batch
from laya_jax.model.network import DecisionModel
from laya_jax.prompt.rows import Row, RowLogits
from laya_jax.runtime import executables
from laya_jax.runtime.buckets import Bucket, Ladder, Size, best_bucket, pack
from laya_jax.runtime.costs import Costs
from laya_jax.runtime.devices import Placement, when_out_of_memory
from laya_jax.runtime.disk_cache import DiskCache
from laya_jax.runtime.executables import Executables
from laya_jax.runtime.program import FlatWeights, Program, on_backend, program_of, weights_of
from laya_jax.runtime.scheduler import Choice, Scheduler
from laya_jax.runtime.stats import Counters
from laya_jax.runtime.transfers import StagedInput, transfers_for

_is_abandoned = contextvars.ContextVar[Callable[[], bool] | None]("is_abandoned", default=None)
_STEPS_IN_FLIGHT = 3
_COMPILES_AT_ONCE = 4
_SPARE_TOKENS = 8192  # Waiting rows beyond a step's worth, from which to fill its gaps.


class AbandonedError(Exception):
    """The work was stopped on request."""


@contextlib.contextmanager
def stopping_when(is_abandoned: Callable[[], bool]) -> Iterator[None]:
    """Within the block, this thread's calls raise `AbandonedError` once the function says so."""
    token = _is_abandoned.set(is_abandoned)
    try:
        yield
    finally:
        _is_abandoned.reset(token)


def stop_if_abandoned() -> None:
    if (is_abandoned := _is_abandoned.get()) and is_abandoned():
        raise AbandonedError


class _QueuedRow(NamedTuple):
    number: int
    row: Row
    size: Size


class _Loaded(NamedTuple):
    """What steps need of a model, as of the moment when its variables held `values`."""

    variables: list[nnx.Variable]
    values: list[jax.Array]
    weights: FlatWeights
    scheduler: Scheduler
    id: str


class _PendingStep(NamedTuple):
    lines: list[list[_QueuedRow]]
    staged: StagedInput
    output: jax.Array


class _OutOfMemoryError(Exception):
    def __init__(self, bucket: Bucket, queued_rows: list[_QueuedRow]) -> None:
        self.bucket, self.queued_rows = bucket, queued_rows


def _noticing_memory(bucket: Bucket, queued_rows: list[_QueuedRow]) -> AbstractContextManager[None]:
    """Turn a failed allocation into an error that says which rows must run again."""
    return when_out_of_memory(lambda: _OutOfMemoryError(bucket, queued_rows))


class Runner:
    """Safe to call from many threads: each call has its own queue, and they share executables."""

    def __init__(
        self,
        abstract: DecisionModel,
        build: Callable[[], DecisionModel],
        placement: Placement,
        ladder: Ladder,
        cache_dir: StrPath | None,
        deterministic: bool,
    ) -> None:
        """`build` makes the model of which `abstract` has the shapes."""
        self.placement, self.ladder, self.deterministic = placement, ladder, deterministic
        self.counters = Counters()
        self._transfers = transfers_for(placement)
        self._lock = threading.Lock()
        self._may_be_edited = False
        platform, program = placement.devices[0].platform, program_of(abstract, placement)
        self._costs = Costs.of(abstract.config, platform)
        self._scheduler = self._new_scheduler(program, abstract, cache_dir)
        self._original_scheduler = self._scheduler
        if platform != "cpu" and not deterministic:  # A CPU's first bucket depends on the work.
            self._scheduler.anticipate(ladder)
        self.set_model(build())
        self._original = [weakref.ref(value) for value in self._loaded.values]

    def set_model(self, model: DecisionModel) -> None:
        program, weights = program_of(model, self.placement), weights_of(model, self.placement)
        for scheduler in (self._scheduler, self._original_scheduler):
            if scheduler.own.program.is_like(program):
                break
        else:  # The disk is for a model that its config describes fully, so not for an edited one.
            scheduler = self._new_scheduler(program, model, None)
        self._scheduler = scheduler
        variables = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Variable))
        variables = [variable for variable in variables if isinstance(variable, nnx.Variable)]
        self.model = model
        self._loaded = _Loaded(
            variables, _values(variables), weights, scheduler, secrets.token_hex(4)
        )

    def _new_scheduler(
        self, program: Program, model: DecisionModel, cache_dir: StrPath | None
    ) -> Scheduler:
        def steps_of(program: Program) -> Executables:
            disk = None
            if cache_dir is not None:
                backend = dataclasses.replace(program.backend, reason="", stopgap=None)
                disk = DiskCache(cache_dir, program, repr((model.config, backend)), self.counters)
            return Executables(program, self.counters, disk, executables.SHARED)

        stopgap = None
        if kernels := model.backend.stopgap:
            backend = dataclasses.replace(model.backend, kernels=kernels)
            stopgap = steps_of(on_backend(program, backend))
        return Scheduler(steps_of(program), stopgap, self._costs)

    def acquire_model(self) -> DecisionModel:
        """The model, for code that may edit it. From now on each call looks for edits."""
        self._may_be_edited = True
        return self.model

    @property
    def edit_id(self) -> str | None:
        """None for the model that it started with; otherwise a name that each edit changes."""
        loaded = self._current()
        is_same = loaded.scheduler is self._original_scheduler and list(map(id, loaded.values)) == [
            id(original()) for original in self._original
        ]
        return None if is_same else loaded.id

    def warm_up(self, buckets: Sequence[Bucket]) -> None:
        """Compile the buckets side by side, and run each once, until one proves too large."""
        loaded, buckets = self._current(), sorted(buckets, key=operator.attrgetter("tokens"))
        try:
            for index, bucket in enumerate(buckets):
                for coming in buckets[index + 1 : index + _COMPILES_AT_ONCE]:
                    loaded.scheduler.own.start(coming)
                with _noticing_memory(bucket, []):
                    staged = self._transfers.take(bucket)
                    batch.fill(staged.ids, [], bucket.length, bucket.option_slots)
                    output = loaded.scheduler.own.get(bucket)(loaded.weights, staged.argument)
                    self._transfers.read(staged, output)
        except _OutOfMemoryError as failure:
            self._shrink(failure.bucket, Size(1, 1))

    def run(
        self, rows: Iterable[Row], max_rows: int | None = None, job_tokens: int | None = None
    ) -> Iterator[RowLogits]:
        """Each row's logits, in order. Rows are drawn only as they are needed.

        `job_tokens` is the rough size of a job that may be resumed, of which these rows are a part.
        """
        loaded = self._current()
        source = (
            _QueuedRow(number, row, Size(len(row), len(row.prompt.markers)))
            for number, row in enumerate(rows)
        )
        waiting: list[_QueuedRow] = []
        pending: collections.deque[_PendingStep] = collections.deque()
        finished: dict[int, RowLogits] = {}
        due, previous = 0, None
        while self._top_up(waiting, source) or pending:
            stop_if_abandoned()
            try:
                if waiting and len(pending) < _STEPS_IN_FLIGHT:
                    sizes = [queued.size for queued in waiting[:max_rows]]
                    choice = self._choose(loaded.scheduler, sizes, previous, job_tokens)
                    pending.append(self._dispatch(loaded.weights, waiting, sizes, choice))
                    previous = choice.bucket
                else:
                    finished.update(self._collect(pending.popleft()))
            except _OutOfMemoryError as failure:
                waiting[:] = sorted(
                    waiting + failure.queued_rows, key=operator.attrgetter("number")
                )
                self._shrink(failure.bucket, waiting[0].size)
            while due in finished:
                yield finished.pop(due)
                due += 1

    def _current(self) -> _Loaded:
        """Take up any weights that were changed in place since the last call."""
        loaded = self._loaded
        if self._may_be_edited and any(
            map(operator.is_not, _values(loaded.variables), loaded.values)
        ):
            with self._lock:
                if self._loaded is loaded:
                    self.set_model(self.model)
        return self._loaded

    def _top_up(self, waiting: list[_QueuedRow], source: Iterator[_QueuedRow]) -> bool:
        missing = self.ladder.batched[-1].tokens + _SPARE_TOKENS
        missing -= sum(queued.size.tokens for queued in waiting)
        while missing > 0 and (queued := next(source, None)):
            waiting.append(queued)
            missing -= queued.size.tokens
        return bool(waiting)

    def _choose(
        self,
        scheduler: Scheduler,
        sizes: list[Size],
        previous: Bucket | None,
        job_tokens: int | None,
    ) -> Choice:
        ladder = self.ladder
        wanted = best_bucket(sizes, ladder)
        if self.deterministic:
            choice = scheduler.repeatable(sizes[0], ladder, wanted, previous)
        elif job_tokens is not None:
            choice = scheduler.for_job(sizes[0], ladder, job_tokens)
        else:
            choice = scheduler.soonest(sizes, ladder, wanted)
        if choice != (scheduler.own, wanted):
            self.counters.add(borrowed=1)
        return choice

    def _dispatch(
        self, weights: FlatWeights, waiting: list[_QueuedRow], sizes: list[Size], choice: Choice
    ) -> _PendingStep:
        """Start a step on some of the waiting rows, and strike them from the list."""
        bucket = choice.bucket
        with _noticing_memory(bucket, []):
            executable = choice.executables.for_step(bucket)
            lines = [[waiting[index] for index in line] for line in pack(sizes, bucket)]
            staged = self._transfers.take(bucket)
            rows = [[queued.row for queued in line] for line in lines]
            batch.fill(staged.ids, rows, bucket.length, bucket.option_slots)
            output = executable(weights, staged.argument)
        dispatched = {queued.number for line in lines for queued in line}
        waiting[:] = [queued for queued in waiting if queued.number not in dispatched]
        return _PendingStep(lines, staged, output)

    def _collect(self, step: _PendingStep) -> dict[int, RowLogits]:
        bucket, queued_rows = step.staged.bucket, [queued for line in step.lines for queued in line]
        with _noticing_memory(bucket, queued_rows):
            output = self._transfers.read(step.staged, step.output)
        tokens = sum(queued.size.tokens for queued in queued_rows)
        self.counters.add(
            steps=1, rows=len(queued_rows), tokens=tokens, padded_tokens=bucket.tokens
        )

        outputs = {}
        for line, values in zip(step.lines, output, strict=True):
            actions = values[bucket.option_slots :].reshape(bucket.rows, -1)
            slot = 0
            for index, (number, row, size) in enumerate(line):
                logits = values[slot : slot + size.option_count].tolist()
                logits = [logits[shown] for shown in row.prompt.shown_at]
                outputs[number] = RowLogits(row, logits, actions[index].tolist())
                slot += size.option_count
        return outputs

    def _shrink(self, failed: Bucket, oldest: Size) -> None:
        """Halve the token budget for good, after the device could not hold a bucket."""
        ladder = self.ladder
        halved = min(ladder.token_budget, failed.tokens // ladder.devices // 2)
        smaller = dataclasses.replace(ladder, token_budget=halved, is_cramped=True)
        if best_bucket([oldest], smaller).tokens >= failed.tokens:
            raise DeviceMemoryError(
                f"the device has no memory for a row of {oldest.tokens} tokens; lower max_len, "
                "or free the memory that other arrays or programs hold"
            ) from None
        if smaller != ladder:  # Steps that were pending together fail together.
            self.ladder = smaller
            self.counters.add(out_of_memory=1)


def _values(variables: list[nnx.Variable]) -> list[jax.Array]:
    return [variable.get_raw_value() for variable in variables]
