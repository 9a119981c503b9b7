"""This checkout against another of laya-jax, each in processes of its own, taking turns.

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
    # The pairs of processes that share the turns. Two of one checkout can differ by 8%.
    pairs: int = 1


def measure(other: Path, model: Path, jobs: Mapping[str, Job], questions: Any) -> dict[str, Any]:
    """The seconds of each call, by job and checkout."""
    checkouts = {"baseline": other.resolve(), "this": Path(__file__).parents[1]}
    pairs = [
        {name: _start(checkout, model, questions) for name, checkout in checkouts.items()}
        for _ in range(max(job.pairs for job in jobs.values()))
    ]
    samples: dict[str, Any] = {}
    try:
        for title, job in jobs.items():
            workers = [each for pair in pairs[: job.pairs] for each in pair.items()]
            for _, worker in workers:
                _send(worker, {"shapes": job.shapes})
            for name, worker in workers:
                if not Path(_receive(worker)).is_relative_to(checkouts[name]):
                    raise ValueError(f"{checkouts[name]} holds no laya_jax")
            samples[title] = {name: [] for name in checkouts}
            for turn, calls in enumerate(job.turns):
                pair = pairs[turn % job.pairs]
                for name in sorted(pair, reverse=turn % 2 == 1):
                    _send(pair[name], {"calls": calls})
                    samples[title][name].append(_receive(pair[name]))
    finally:
        for pair in pairs:
            for worker in pair.values():
                worker.communicate()
    return samples


def _start(checkout: Path, model: Path, questions: Any) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", __file__, model, json.dumps(questions)],
        env=os.environ | {"PYTHONPATH": str(checkout)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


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
            if len(states) == 1:
                agent.predict(states[0], questions, max_len=8192)
            else:
                agent.predict_batch(states, questions, max_len=8192)
            seconds.append(round(time.perf_counter() - start, 6))
        print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1], json.loads(sys.argv[2]))
