"""Measurements that need a process of their own. Prints them as JSON.

python -m benchmarks.process first_answer|compiled|stream|notebook MODEL PATH [NUMBER...]
"""

import dataclasses
import itertools
import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import jax

from benchmarks.workloads import QUESTIONS, Texts
from laya_jax import load


def first_answer(model: Path, cache_dir: Path) -> dict[str, Any]:
    start = time.perf_counter()
    agent = load(model, cache_dir=cache_dir)
    loaded = time.perf_counter()
    agent.predict("I was charged twice.", QUESTIONS)
    seconds = {"load_s": loaded - start, "first_answer_s": time.perf_counter() - start}
    return seconds | {"stats": dataclasses.asdict(agent.stats)}


def notebook(model: Path, texts_file: Path) -> dict[str, Any]:
    """Five ordinary cells, one straight after another, with no disk cache."""
    texts = json.loads(texts_file.read_text())
    cells = [texts[:1], [" ".join(texts[:20])], texts[:20], texts[:100], texts]
    jax.devices()  # Starting JAX is no part of `load`.
    marks = [time.perf_counter()]
    agent = load(model)
    marks.append(time.perf_counter())
    for states in cells:
        agent.predict_batch(states, QUESTIONS)
        marks.append(time.perf_counter())
    loading, *seconds = (round(end - start, 3) for start, end in itertools.pairwise(marks))
    return {"load_s": loading, "cells_s": seconds, "stats": dataclasses.asdict(agent.stats)}


def compiled(model: Path, cache_dir: Path, lines: int, length: int, dtype: str = "auto") -> float:
    """The seconds that one bucket takes to compile into the cache."""
    # A deterministic agent compiles nothing else.
    agent = load(model, cache_dir=cache_dir, dtype=dtype, deterministic=True)
    agent.warmup([(lines, length)])
    return round(agent.stats.compile_seconds, 1)


def stream(model: Path, cache_dir: Path, count: int) -> list[dict[str, Any]]:
    """Time and memory after each tenth of a stream."""
    agent, texts = load(model, cache_dir=cache_dir), Texts(model)
    agent.warmup()
    agent.predict_batch(texts.mixed(count // 100), QUESTIONS)
    marks, start = [], time.perf_counter()
    for done, _ in enumerate(agent.predict_stream(texts.mixed(count), QUESTIONS), start=1):
        if done % (count // 10) == 0:
            # Not `ru_maxrss`, which a process inherits from the one that started it.
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            marks.append(
                {
                    "states": done,
                    "seconds": round(time.perf_counter() - start, 3),
                    "host_bytes": pages * resource.getpagesize(),
                    "device_peak_bytes": (agent.device.memory_stats() or {}).get(
                        "peak_bytes_in_use"
                    ),
                }
            )
    return marks


if __name__ == "__main__":
    name, model, path, *rest = sys.argv[1:]
    measures: Any = {it.__name__: it for it in (first_answer, notebook, compiled, stream)}
    print(json.dumps(measures[name](Path(model), Path(path), *map(json.loads, rest))))
