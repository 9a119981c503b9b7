"""This checkout against another of laya-jax, each in a process of its own, taking turns.

Run as a script, this file is such a process. It uses only what every release has.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import laya_jax


class Job(NamedTuple):
    shapes: list[tuple[int, int]] | None  # For `warmup`.
    turns: Sequence[Sequence[Sequence[str]]]  # Each turn's calls, and each call's states.


def measure(other: Path, model: Path, jobs: Mapping[str, Job], questions: Any) -> dict[str, Any]:
    """The seconds of each call, by job and checkout."""
    checkouts = {"baseline": other.resolve(), "this": Path(__file__).parents[1]}
    workers = {
        name: subprocess.Popen(
            [sys.executable, "-P", __file__, model, json.dumps(questions)],
            env=os.environ | {"PYTHONPATH": str(checkout)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for name, checkout in checkouts.items()
    }
    samples: dict[str, Any] = {}
    try:
        for title, job in jobs.items():
            for worker in workers.values():
                _send(worker, {"shapes": job.shapes})
            for name, worker in workers.items():
                if not Path(_receive(worker)).is_relative_to(checkouts[name]):
                    raise ValueError(f"{checkouts[name]} holds no laya_jax")
            samples[title] = {name: [] for name in workers}
            for turn, calls in enumerate(job.turns):
                for name in sorted(workers, reverse=turn % 2 == 1):
                    _send(workers[name], {"calls": calls})
                    samples[title][name].append(_receive(workers[name]))
    finally:
        for worker in workers.values():
            worker.communicate()
    return samples


def _send(worker: Any, message: Any) -> None:
    print(json.dumps(message), file=worker.stdin, flush=True)


def _receive(worker: Any) -> Any:
    return json.loads(worker.stdout.readline())


def _serve(model: str, questions: Any) -> None:
    agent = laya_jax.load(model)
    for message in map(json.loads, sys.stdin):
        if "shapes" in message:
            agent.warmup(message["shapes"])
            print(json.dumps(laya_jax.__file__), flush=True)
            continue
        seconds = []
        for states in message["calls"]:
            start = time.perf_counter()
            agent.predict_batch(states, questions, max_len=8192)
            seconds.append(round(time.perf_counter() - start, 6))
        print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1], json.loads(sys.argv[2]))
