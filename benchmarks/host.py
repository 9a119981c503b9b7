"""The host's limit: short rows through the demo model, whose device time is next to nothing."""

import functools
import gc
import math
from collections.abc import Callable, Sequence
from typing import Any

import laya_jax
from benchmarks.comparisons import timed
from benchmarks.workloads import QUESTIONS

MIN_ROWS, TURNS = 20_000, 5


def measure(texts: Sequence[Any]) -> dict[str, Any]:
    # Which compiles just the buckets that the calls need, and none while they are timed.
    agent = laya_jax.load("demo", deterministic=True)
    states = list(texts) * math.ceil(MIN_ROWS / len(texts))
    agent.logits(states, QUESTIONS)
    tokens = agent.stats.tokens
    calls: dict[str, Any] = {}
    for name in ("logits", "predict_batch"):
        call = functools.partial(getattr(agent, name), states, QUESTIONS)
        call()
        seconds, collections = zip(*(_turn(call) for _ in range(TURNS)), strict=True)
        calls[name] = {"seconds": seconds, "full_collections": collections}
    # Frozen objects are spared by a full collection, which is then far shorter than a user's.
    return {"rows": len(states), "tokens": tokens, "frozen": gc.get_freeze_count(), "calls": calls}


def _turn(call: Callable[[], object]) -> tuple[float, int]:
    """The call's seconds, and the full collections during it."""
    generations = []

    def note(phase: str, about: dict[str, int]) -> None:
        if phase == "stop":
            generations.append(about["generation"])

    gc.callbacks.append(note)
    try:
        seconds, _ = timed(call)
    finally:
        gc.callbacks.remove(note)
    return round(seconds, 4), generations.count(2)
