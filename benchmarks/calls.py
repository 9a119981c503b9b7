"""Every batch call beside the plain batch, once warm, from its input to its result."""

import contextlib
import csv
import functools
import gc
import io
import itertools
import json
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import laya_jax
from benchmarks.comparisons import timed
from benchmarks.workloads import QUESTIONS, Texts
from laya_jax.cli import app, options
from laya_jax.runtime import executables

PLAIN = "`predict_batch`, mixed"
TURNS = 3
_LABELS = QUESTIONS["team"]["criteria"]
_SCHEMA = {"properties": {"team": {"enum": _LABELS}, "urgent": {"type": "boolean"}}}
_FORMATS = ("jsonl", "csv", "parquet")

Call = Callable[[], object]


class Calls:
    """Makes each call on inputs that it has not seen, of about `size` short texts' worth."""

    def __init__(
        self,
        agent: laya_jax.Agent,
        texts: Texts,
        short: Sequence[str],
        prose: Sequence[str],
        scratch: Path,
    ) -> None:
        self.agent, self.texts, self.scratch = agent, texts, scratch
        self._short, self._prose, self._rng = short, prose or short, random.Random(0)
        self._router = laya_jax.Router({"english": agent, "multilingual": agent})
        self._many = {"team": {**QUESTIONS["team"], "criteria": self._phrases(77)}}

    def of(self, size: int) -> Iterator[tuple[str, Call]]:
        agent, short, call = self.agent, self.short, functools.partial
        yield PLAIN, call(agent.predict_batch, list(self.texts.mixed(size * 2 // 5)), QUESTIONS)
        yield "`predict_batch`, short", call(agent.predict_batch, short(size), QUESTIONS)
        yield (
            "`predict_batch`, prose",
            call(agent.predict_batch, self._passages(size // 4), QUESTIONS),
        )
        yield "`decide_batch`", call(agent.decide_batch, short(size // 2), _SCHEMA)
        yield "Own questions", call(agent.predict_requests, list(map(self._exam, short(size))))
        requests = [{"state": state, "questions": QUESTIONS} for state in short(size)]
        yield "Router", call(self._router.predict_batch, requests)
        documents = self._passages(max(1, size // 250), characters=27_000)
        yield "`predict_long`", lambda: [agent.predict_long(text, QUESTIONS) for text in documents]
        for narrow in (laya_jax.predict_tournament_batch, laya_jax.predict_shortlist_batch):
            yield f"`{narrow.__name__}`", call(narrow, agent, short(size // 10), self._many)
        yield "`embed`", call(agent.embed, self._passages(size // 4))
        yield "`embed`, short", call(agent.embed, short(size))
        for suffix in _FORMATS:
            yield f"`laya-jax predict` to .{suffix}", call(self._command, self._file(size), suffix)
        # Last, since it leaves NumPy's threads spinning, which `measure` waits out.
        yield "`evaluate`", call(laya_jax.evaluate, agent, self._file(size), QUESTIONS)

    def short(self, count: int) -> list[str]:
        """A number makes each text new."""
        return [
            f"{text} {self._rng.randrange(10**4)}"
            for text in self._rng.choices(self._short, k=count)
        ]

    def _passages(self, count: int, characters: int = 600) -> list[str]:
        sentences = itertools.cycle(self._rng.sample(self._prose, len(self._prose)))
        passages = []
        for _ in range(count):
            passage = next(sentences)
            while len(passage) < characters:
                passage += " " + next(sentences)
            passages.append(passage)
        return passages

    def _phrases(self, count: int) -> list[str]:
        return [f"{self.texts.of(3).strip()} {index}" for index in range(count)]

    def _exam(self, state: str) -> dict[str, Any]:
        question = {**QUESTIONS["team"], "criteria": self._phrases(4)}
        return {"state": state, "questions": {"answer": question}}

    def _file(self, count: int) -> Path:
        rows = [(state, self._rng.choice(_LABELS)) for state in self.short(count)]
        path = self.scratch / "rows.csv"
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
        return path

    def _command(self, rows: Path, suffix: str) -> None:
        """The whole command but its start, for it is handed the agent that is warm."""
        questions = self.scratch / "questions.json"
        questions.write_text(json.dumps(QUESTIONS))
        arguments = ["predict", "-q", questions, "-i", rows, "-o", self.scratch / f"out.{suffix}"]
        with (
            mock.patch.object(options.ModelOptions, "load", return_value=self.agent),
            mock.patch.object(sys, "argv", ["laya-jax", *map(str, arguments)]),
            contextlib.redirect_stderr(io.StringIO()) as said,
        ):
            gc.freeze()  # As the command does at its start.
            try:
                app.run()
            except SystemExit as ended:
                if ended.code:
                    raise RuntimeError(said.getvalue()) from None
            finally:
                gc.unfreeze()


def measure(calls: Calls, size: int) -> dict[str, dict[str, list[float]]]:
    """Return each call's tokens and seconds in each turn, after one turn that warms up."""
    found: dict[str, dict[str, list[float]]] = {}
    for turn in range(1 + TURNS):
        for name, call in calls.of(size):
            before = calls.agent.stats.tokens
            seconds, _ = timed(call)
            if turn:
                entry = found.setdefault(name, {"tokens": [], "seconds": []})
                entry["tokens"].append(calls.agent.stats.tokens - before)
                entry["seconds"].append(round(seconds, 5))
        executables.wait_for_all()
        time.sleep(0.5)
    return found
