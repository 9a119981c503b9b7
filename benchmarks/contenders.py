"""The runtimes under test, behind one interface."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import laya_jax
from benchmarks.upstream import Upstream
from benchmarks.workloads import QUESTIONS

OURS, UPSTREAM, LAYA_CUDA = "laya-jax", "laya", "laya-cuda"


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    runtime: Any
    one: Callable[[str], Any]
    many: Callable[[Sequence[str]], list[Any]]
    peak_bytes: Callable[[], int | None]  # Of device memory.


def ours(agent: laya_jax.Agent, name: str = OURS) -> Contender:
    return Contender(
        name,
        agent,
        lambda state: agent.predict(state, QUESTIONS),
        lambda states: agent.predict_batch(states, QUESTIONS),
        lambda: (agent.device.memory_stats() or {}).get("peak_bytes_in_use"),
    )


def peers(model: Path, on_gpu: bool) -> list[Contender]:
    """Those that are installed and can run here."""
    found = []
    if importlib.util.find_spec("laya"):
        found.append(_upstream(model, on_gpu))
    if on_gpu and importlib.util.find_spec("laya_cuda"):
        found.append(laya_cuda_on(model))
    return found


def under_autocast(model: Path) -> Contender:
    """Upstream on a CPU, as `LAYA_CPU_AMP=bf16` sets it up."""
    import torch

    contender = _upstream(model, on_gpu=False)
    contender.runtime.agent.amp_enabled, contender.runtime.agent.dtype = True, torch.bfloat16
    return dataclasses.replace(contender, name=f"{UPSTREAM}, bfloat16")


def _upstream(model: Path, on_gpu: bool) -> Contender:
    import torch

    upstream = Upstream(model, "cuda" if on_gpu else "cpu")
    options = {"batch_size": 64 if on_gpu else 8, "sort_by_length": True}

    def many(states: Sequence[str]) -> list[Any]:
        # cuDNN's attention plans for over 0.1 s at each new shape, which would swamp the work.
        torch.backends.cuda.enable_cudnn_sdp(False)
        results = upstream.agent.predict_batch(list(states), QUESTIONS, **options)
        torch.backends.cuda.enable_cudnn_sdp(True)
        return results

    return Contender(
        UPSTREAM,
        upstream,
        lambda state: upstream.agent.predict(state, QUESTIONS),
        many,
        lambda: torch.cuda.max_memory_allocated() if on_gpu else None,
    )


def asking(contender: Contender, questions: Any) -> Contender:
    """Ours or laya-cuda, with other questions in each request."""
    one = functools.partial(contender.runtime.predict, questions=questions)
    return dataclasses.replace(contender, one=one)


def laya_cuda_on(model: Path) -> Contender:
    import laya_cuda

    engine = laya_cuda.Engine(str(model))

    @functools.cache
    def batcher() -> Any:
        limits = {"max_batch_size": 64, "max_batch_tokens": 16_384, "max_pending": 10**6}
        return laya_cuda.BatchEngine(str(model), **limits)

    def many(states: Sequence[str]) -> list[Any]:
        futures = [batcher().submit(state, QUESTIONS) for state in states]
        return [future.result() for future in futures]

    # It allocates outside the pools that can be asked for their peak.
    return Contender(
        LAYA_CUDA, engine, lambda state: engine.predict(state, QUESTIONS), many, lambda: None
    )
