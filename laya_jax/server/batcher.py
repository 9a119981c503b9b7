"""Packing the requests that are waiting into one pass."""

import asyncio
import collections
import dataclasses
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from laya_jax.requests import Request
from laya_jax.results import Result
from laya_jax.runtime.cancellation import AbandonedError, stopping_when

_ROWS_IN_A_PASS = 512
Outcome = list[Result] | Exception


@dataclasses.dataclass(eq=False)
class _Job:
    requests: Sequence[Request]
    done: asyncio.Future[tuple[list[Result], float]]
    is_abandoned: bool = False  # Unlike the future, the model's thread may read this.

    @property
    def rows(self) -> int:
        return sum(len(request["questions"]) for request in self.requests)


class Batcher:
    """Nothing waits for company: a pass takes whatever arrived while the last one ran."""

    def __init__(self, predict: Callable[[Sequence[Request]], list[Result]]) -> None:
        self._predict = predict
        self._waiting: collections.deque[_Job] = collections.deque()
        self._worker: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "laya-jax")

    async def submit(self, requests: Sequence[Request]) -> tuple[list[Result], float]:
        """The results, and the seconds that their pass took. Cancelling it stops the work."""
        job = _Job(requests, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await job.done
        except asyncio.CancelledError:
            job.is_abandoned = True
            if job in self._waiting:
                self._waiting.remove(job)
            raise

    async def _work(self) -> None:
        while self._waiting:
            jobs = [self._waiting.popleft()]
            rows = jobs[0].rows
            while self._waiting and (rows := rows + self._waiting[0].rows) <= _ROWS_IN_A_PASS:
                jobs.append(self._waiting.popleft())
            start = time.perf_counter()
            outcomes = await asyncio.wrap_future(self._thread.submit(self._run, jobs))
            for job, outcome in zip(jobs, outcomes, strict=True):
                if job.done.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    job.done.set_exception(outcome)
                else:
                    job.done.set_result((outcome, time.perf_counter() - start))

    def _run(self, jobs: Sequence[_Job]) -> list[Outcome]:
        """A pass that fails is halved until the failure is its own request's alone.

        So is one that is stopped because most of its rows have been abandoned.
        """
        rows = {job: job.rows for job in jobs}

        def is_abandoned() -> bool:
            return 2 * sum(rows[job] for job in jobs if job.is_abandoned) > sum(rows.values())

        try:
            if is_abandoned():
                raise AbandonedError
            with stopping_when(is_abandoned):
                results = iter(self._predict([request for job in jobs for request in job.requests]))
            return [[next(results) for _ in job.requests] for job in jobs]
        except Exception as error:
            if len(jobs) == 1:
                return [error]
        return self._run(jobs[: len(jobs) // 2]) + self._run(jobs[len(jobs) // 2 :])
