"""Timing contenders in turn on the same requests, and checking that their answers agree."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.contenders import Contender

# The peers compute in 16 bits, upstream in bfloat16.
PROBABILITY_TOLERANCE = 0.02


def in_rotation(contenders: Sequence[Contender], turn: int) -> list[Contender]:
    shift = turn % len(contenders)
    return [*contenders[shift:], *contenders[:shift]]


def timed(call: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - start, result


def largest_gap(name: str, results: Sequence[Any], reference: Sequence[Any]) -> float:
    """The largest difference in a probability. Raises if the results are not the same answers."""
    gap = 0.0
    for result, expected in zip(results, reference, strict=False):
        if result["usage"]["input_tokens"] != expected["usage"]["input_tokens"]:
            raise ValueError(f"{name} read other tokens: {result} against {expected}")
        for question, answer in expected["answers"].items():
            for label, share in answer["probabilities"].items():
                difference = abs(result["answers"][question]["probabilities"][label] - share)
                if not difference <= PROBABILITY_TOLERANCE:
                    raise ValueError(f"{name} disagrees: {result} against {expected}")
                gap = max(gap, difference)
    return round(gap, 4)


def compare_requests(
    contenders: Sequence[Contender],
    states: Sequence[str],
    *,
    warm_ups: int,
    block: int,
    rest: float = 0,
) -> dict[str, Any]:
    """One request at a time. In each turn a contender answers `block`, or what 0.4 s allows."""
    for contender in contenders:
        for state in states[:warm_ups]:
            contender.one(state)
    entries: dict[str, Any] = {c.name: {"ms": [], "gap": 0.0} for c in contenders}
    for turn, start in enumerate(range(warm_ups, len(states), block)):
        results: dict[str, list[Any]] = {contender.name: [] for contender in contenders}
        for contender in in_rotation(contenders, turn):
            time.sleep(rest)
            deadline = time.perf_counter() + 0.4
            for state in states[start : start + block]:
                seconds, result = timed(contender.one, state)
                entries[contender.name]["ms"].append(round(1e3 * seconds, 3))
                results[contender.name].append(result)
                if time.perf_counter() > deadline:
                    break
        for name, entry in entries.items():
            gap = largest_gap(name, results[name], results[contenders[0].name])
            entry["gap"] = max(entry["gap"], gap)
    return entries


def compare_batches(
    contenders: Sequence[Contender], batches: Sequence[Sequence[str]]
) -> dict[str, Any]:
    """Whole batches, from texts to answers. The first warms up."""
    entries: dict[str, Any] = {c.name: {"seconds": [], "gap": 0.0} for c in contenders}
    tokens = []
    for turn, states in enumerate(batches):
        runs = {c.name: timed(c.many, states) for c in in_rotation(contenders, turn)}
        reference = runs[contenders[0].name][1]
        for name, (seconds, results) in runs.items():
            if len(results) != len(states):
                raise ValueError(f"{name} gave {len(results)} results for {len(states)} states")
            entries[name]["gap"] = max(entries[name]["gap"], largest_gap(name, results, reference))
            entries[name]["seconds"] += [round(seconds, 4)] if turn else []
        tokens += [sum(result["usage"]["input_tokens"] for result in reference)] if turn else []
    return {"states": len(batches[-1]), "tokens": tokens, "contenders": entries}
