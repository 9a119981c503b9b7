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
from laya_jax.prompt.prompts import OptionLayout

# The largest logit error that rounding explains.
TOLERANCE = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 5e-2}
_LAYOUTS: tuple[OptionLayout, ...] = ("sequential", "parallel")
_LONG_ROW = 1800  # Words: enough that every backend's local layers use their band.


def measure(model: Path, texts: Texts) -> dict[str, Any]:
    checkpoint = read_checkpoint(model)
    agents = dict(_runnable(checkpoint))
    states = [*texts.mixed(12), texts.of(_LONG_ROW)]

    def logits(layout: OptionLayout, states: list[str], **options: Any) -> Any:
        config = dataclasses.replace(checkpoint.config, option_layout=layout)
        laid_out = dataclasses.replace(checkpoint, config=config)
        with laya_jax.load(laid_out, deterministic=True, **options) as agent:
            return agent.logits(states, QUESTIONS, max_len=2048).values

    def errors_in(layout: OptionLayout) -> dict[str, float]:
        kernels = {name: agent.backend.kernels for name, agent in agents.items()}
        found = {
            name: pool.submit(logits, layout, states, kernels=kernels[name]) for name in agents
        }
        # In the opposite order, so that each row has other neighbours.
        exact = logits(layout, states[::-1], device="cpu")[::-1]
        return {name: float(np.abs(it.result() - exact).max()) for name, it in found.items()}

    with ThreadPoolExecutor(16) as pool:  # Nearly all of the time is compiling.
        warming = [pool.submit(it.warmup, [(1, 64), (1280, 512)]) for it in agents.values()]
        by_layout = dict(zip(_LAYOUTS, pool.map(errors_in, _LAYOUTS), strict=True))
    for warmed in warming:
        warmed.result()
    errors = {name: {layout: by_layout[layout][name] for layout in _LAYOUTS} for name in agents}
    passed = {
        name: all(error <= TOLERANCE[agent.backend.dtype] for error in errors[name].values())
        for name, agent in agents.items()
    }
    print(f"errors: {errors}", file=sys.stderr, flush=True)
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


def _speeds(agents: dict[str, laya_jax.Agent], texts: Texts) -> dict[str, Any]:
    first = next(iter(agents.values()))
    on_cpu = first.device.platform == "cpu"
    overhead = int((first.encode([""], QUESTIONS).segments > 0).sum())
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
