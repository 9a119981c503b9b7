"""Abstention thresholds and prediction sets whose guarantees hold for any number of rows.

Both assume that the calibration examples and future ones are independent draws from one
distribution, and that these rows played no part in fitting the probabilities.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from laya_jax.calibration.abstention import ABSTAIN_ALWAYS
from laya_jax.calibration.rules import Calibration
from laya_jax.errors import DataError
from laya_jax.logits.column import Indices
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Floats
from laya_jax.metrics.outcomes import DECIMALS, Outcomes, subset

Judged = tuple[Floats, Floats]  # Rounded confidences, and whether each answer was right.
_STEPS = 10**DECIMALS


class Abstention(NamedTuple):
    threshold: float
    n: int
    accepted: float  # The share of the n rows.
    error: float | None  # Among those.


class PredictionSets(NamedTuple):
    floor: float
    n: int
    mean_size: float


def abstention_threshold(
    pilot: Judged, reserved: Judged, target_error: float, certainty: float
) -> float:
    """With probability `certainty`, answers this confident have at most the target error.

    Thresholds are tested on the reserved answers in a fixed sequence, downward until one fails,
    which needs no correction for testing many. The pilot says where best to start.
    """
    # The pilot's very best threshold lies just above its first errors, which is a matter of luck.
    evidence = _p_values(*pilot, target_error)
    ample = max(evidence.min(), min(evidence.min() ** 0.6, (1 - certainty) / 4))
    start = int(np.flatnonzero(evidence <= ample)[-1])
    failed = np.flatnonzero(_p_values(*reserved, target_error)[: start + 1] > 1 - certainty)
    lowest = int(failed.max(initial=-1)) + 1
    return lowest / _STEPS if lowest <= start else ABSTAIN_ALWAYS


def _p_values(confidence: Floats, correct: Floats, target_error: float) -> Floats:
    """At each threshold, how likely so few errors would be if their rate were the target."""
    level = np.rint(confidence * _STEPS).astype(np.intp)
    accepted, errors = (
        np.bincount(level, weights, _STEPS + 1)[::-1].cumsum()[::-1].round().astype(int)
        for weights in (None, 1 - correct)
    )
    return bdtr(errors, accepted, target_error)


def set_floor(label_probability: Floats, coverage: float) -> float:
    """Options at least this probable hold the label at least `coverage` of the time."""
    count = len(label_probability)
    missed = count - math.ceil((count + 1) * coverage - 1e-9)
    # The margin keeps a tie in the set however the softmax happens to round.
    return 0.0 if missed < 0 else float(np.sort(label_probability)[missed]) * (1 - 1e-6)


def halves(logits: Logits, seed: int) -> tuple[Logits, Logits]:
    """By example and not by text: a text that recurs in traffic must weigh as often as it does."""
    examples, numbers = np.unique(logits.state_index, return_inverse=True)
    if len(examples) < 2:
        raise DataError("a guarantee needs two examples or more")
    first = np.random.default_rng(seed).permutation(len(examples))[numbers] % 2 == 0
    return logits.take(first), logits.take(~first)


def fit_abstention(
    calibration: Calibration,
    pilot: Logits,
    reserved: Logits,
    target_error: float,
    certainty: float,
    seed: int,
) -> dict[str, Abstention]:
    tried, tested = (Outcomes.of(table, calibration.apply(table)) for table in (pilot, reserved))
    pilot_rows, found = pilot.buckets.groups(), {}
    for bucket, rows in _independent_rows(reserved, seed).items():
        confidence, correct = tested.confidence[rows], tested.correct[rows]
        earlier = pilot_rows.get(bucket, rows[:0])
        hint = tried.confidence[earlier], tried.correct[earlier]
        threshold = abstention_threshold(hint, (confidence, correct), target_error, certainty)
        kept = confidence >= threshold
        error = float(1 - correct[kept].mean()) if kept.any() else None
        found[bucket] = Abstention(threshold, len(rows), float(kept.mean()), error)
    return found


def fit_sets(
    calibration: Calibration, logits: Logits, coverage: float, seed: int
) -> dict[str, PredictionSets]:
    predictions, found = calibration.apply(logits), {}
    for bucket, rows in _independent_rows(logits, seed).items():
        table, part = subset(logits, predictions, rows)
        floor = set_floor(predictions.probabilities[rows, logits.labels[rows]], coverage)
        sets = part._replace(set_floor=np.full(len(rows), floor)).sets
        sizes = (sets & np.isfinite(table.values)).sum(1)
        found[bucket] = PredictionSets(floor, len(rows), float(sizes.mean()))
    return found


def abstention_notes(
    found: Mapping[str, Abstention], target: float, certainty: float
) -> Iterator[str]:
    yield (
        f"with probability {certainty:g} in each option bucket, accepted answers are wrong at most "
        f"{target:g} of the time, on data drawn like these; upstream does not read the thresholds"
    )
    if failed := [name for name, it in found.items() if it.threshold == ABSTAIN_ALWAYS]:
        # The fewest accepted answers, all of them right, that can certify the target.
        needed = math.ceil(math.log(1 - certainty) / math.log(1 - target))
        yield (
            f"no threshold can guarantee an error of {target:g} for {', '.join(failed)}, so it "
            f"abstains on all. Loosen the target or label more: it takes {2 * needed} examples if "
            "no answer is wrong, and many more if some are"
        )


def set_notes(found: Mapping[str, PredictionSets], coverage: float) -> Iterator[str]:
    yield (
        f"prediction sets hold the label at least {coverage:g} of the time, on average over data "
        "drawn like these; upstream does not give them"
    )
    if full := [name for name, it in found.items() if it.floor == 0]:
        yield f"{', '.join(full)} has too few rows for that, so its sets hold every option"


def _independent_rows(logits: Logits, seed: int) -> dict[str, Indices]:
    """In each bucket, one row of each example, since its rows fail together."""
    rng, found = np.random.default_rng(seed), {}
    for bucket, rows in logits.buckets.groups().items():
        shuffled = rng.permutation(rows)
        found[bucket] = shuffled[np.unique(logits.state_index[shuffled], return_index=True)[1]]
    return found
