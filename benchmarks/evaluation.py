"""`evaluate` against `predict_batch` on the same rows."""

import csv
import functools
from pathlib import Path
from typing import Any

import laya_jax
from benchmarks.comparisons import timed
from benchmarks.workloads import QUESTIONS, Texts

ROWS = 30_000


def measure(agent: laya_jax.Agent, texts: Texts, scratch: Path) -> dict[str, Any]:
    intents = [texts.of(2).strip() + f" {index}" for index in range(77)]
    many: dict[str, Any] = {"team": {**QUESTIONS["team"], "criteria": intents}}
    jobs = {
        "Mixed lengths, 3 options": (list(texts.mixed(ROWS)), QUESTIONS, 2),
        "12 words, 3 options": ([texts.of(12) for _ in range(ROWS)], QUESTIONS, 3),
        "12 words, 77 options": ([texts.of(12) for _ in range(ROWS)], many, 1),
    }
    return {name: _race(agent, *job, scratch) for name, job in jobs.items()}


def _race(
    agent: laya_jax.Agent, states: list[str], questions: Any, turns: int, scratch: Path
) -> dict[str, list[float]]:
    """`evaluate` reads a CSV file, keeps chunks on disk, and computes the whole report."""
    states, options = [state.strip() for state in states], questions["team"]["criteria"]
    with (scratch / "rows.csv").open("w", newline="") as file:
        rows = ((state, options[index % len(options)]) for index, state in enumerate(states))
        csv.writer(file).writerows([("text", "label"), *rows])
    calls: dict[str, Any] = {
        "predict_batch": functools.partial(agent.predict_batch, states, questions),
        "evaluate": functools.partial(
            laya_jax.evaluate, agent, scratch / "rows.csv", questions, work_dir=scratch / "runs"
        ),
    }
    agent.warmup()
    agent.predict_batch(states[:2000], questions)
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(turns):
        for name in sorted(calls, reverse=bool(turn % 2)):
            seconds[name].append(round(timed(calls[name])[0], 3))
    return seconds
