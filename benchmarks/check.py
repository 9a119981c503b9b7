"""Every backend that can run on this device: its distance from float32, and its speed."""

import dataclasses
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import laya_jax
from benchmarks import contenders
from benchmarks.comparisons import compare_batches, compare_requests
from benchmarks.workloads import QUESTIONS, Texts
from laya_jax.checkpoints.checkpoint import Checkpoint, read_checkpoint
from laya_jax.kernels.backend import BACKENDS

# The largest logit error that rounding explains.
TOLERANCE = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 5e-2}
_LONG_ROW = 1800  # Words: enough that every backend's local layers use their band.


def measure(model: Path, texts: Texts) -> dict[str, Any]:
    checkpoint = read_checkpoint(model)
    agents = dict(_runnable(checkpoint))
    states = [*texts.mixed(12), texts.of(_LONG_ROW)]
    errors: dict[str, dict[str, float]] = {name: {} for name in agents}
    for layout in ("sequential", "parallel"):
        config = dataclasses.replace(checkpoint.config, option_layout=layout)
        for name, error in _errors(dataclasses.replace(checkpoint, config=config), agents, states):
            errors[name][layout] = error
    passed = {
        name: all(error <= TOLERANCE[agent.backend.dtype] for error in errors[name].values())
        for name, agent in agents.items()
    }
    sound = {name: agent for name, agent in agents.items() if passed[name]}
    return {"errors": errors, "passed": passed} | (_speeds(sound, texts) if sound else {})


def _runnable(checkpoint: Checkpoint) -> Iterator[tuple[str, laya_jax.Agent]]:
    for kernels in BACKENDS:
        try:
            agent = laya_jax.load(checkpoint, kernels=kernels, deterministic=True)
        except laya_jax.ArgumentError as refusal:
            print(refusal, file=sys.stderr)
        else:
            yield f"{kernels}, {agent.backend.dtype}", agent


def _errors(
    checkpoint: Checkpoint, agents: dict[str, laya_jax.Agent], states: list[str]
) -> Iterator[tuple[str, float]]:
    """Of packed rows, from each row alone in float32 on the CPU."""

    def packed(agent: laya_jax.Agent) -> Any:
        with laya_jax.load(checkpoint, kernels=agent.backend.kernels, deterministic=True) as twin:
            return twin.logits(states, QUESTIONS, max_len=2048).values

    with ThreadPoolExecutor() as pool, laya_jax.load(checkpoint, "cpu") as exact:
        found = pool.map(packed, agents.values())
        alone = [exact.logits([state], QUESTIONS, max_len=2048).values[0] for state in states]
    for name, values in zip(agents, found, strict=True):
        yield name, float(np.abs(values - alone).max())


def _speeds(agents: dict[str, laya_jax.Agent], texts: Texts) -> dict[str, Any]:
    first = next(iter(agents.values()))
    on_cpu = first.device.platform == "cpu"
    overhead = int((first.encode([""], QUESTIONS).segments > 0).sum())
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda agent: agent.warmup([(1, 64), (1280, 512)]), agents.values()))
    field = [contenders.ours(agent, name) for name, agent in agents.items()]
    requests, dense, mixed = (5, 1, 8) if on_cpu else (200, 1280, 4000)
    short = [texts.of(64 - overhead) for _ in range(2 + requests)]
    return {
        "request": compare_requests(field, short, warm_ups=2, block=50),
        "dense": compare_batches(
            field, [[texts.of(512 - overhead) for _ in range(dense)] for _ in range(6)]
        ),
        "mixed": compare_batches(field, [list(texts.mixed(mixed)) for _ in range(6)]),
    }
