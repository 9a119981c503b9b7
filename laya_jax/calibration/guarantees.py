"""Abstention thresholds whose guarantee holds for any number of rows."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtr, expit, log_expit, logit, ndtri

from laya_jax.calibration.abstention import ABSTAIN_ALWAYS
from laya_jax.calibration.posterior import Parameter, posterior_mode
from laya_jax.calibration.reserve import independent_rows
from laya_jax.calibration.rules import Calibration
from laya_jax.logits.predictions import DECIMALS
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Floats
from laya_jax.metrics.outcomes import Outcomes

Judged = tuple[Floats, Floats]  # Rounded confidences, and whether each answer was right.

_STEPS = 10**DECIMALS
_TRUSTED_ROWS = 400  # With so many, the errors that were seen count as much as the smooth curve.
_POWER = 0.8  # The chance of success for which the examples needed are given.


class Abstention(NamedTuple):
    threshold: float
    n: int
    accepted: float  # The share of the n rows.
    error: float | None  # Among those.


def fit_abstention(
    calibration: Calibration,
    tables: tuple[Logits, Logits],
    target_error: float,
    certainty: float,
    seed: int,
) -> tuple[dict[str, Abstention], list[str]]:
    """From the rows that were fitted on and the reserved ones: the thresholds, and notes."""
    pilot, reserved = tables
    tried, tested = (Outcomes.of(table, calibration.apply(table)) for table in tables)
    pilot_rows, found = pilot.buckets.groups(), {}
    notes = [
        f"with probability {certainty:g} in each option bucket, accepted answers are wrong at most "
        f"{target_error:g} of the time, on data drawn like these; upstream does not read the "
        "thresholds"
    ]
    examples = sum(len(np.unique(table.state_index)) for table in tables)
    for bucket, rows in independent_rows(reserved, reserved.buckets.groups(), seed).items():
        earlier = pilot_rows.get(bucket, rows[:0])
        hint, judged = (
            (it.confidence[own], it.correct[own]) for it, own in ((tried, earlier), (tested, rows))
        )
        threshold = abstention_threshold(hint, judged, target_error, certainty)
        kept = judged[0] >= threshold
        error = float(1 - judged[1][kept].mean()) if kept.any() else None
        found[bucket] = Abstention(threshold, len(rows), float(kept.mean()), error)
        if threshold == ABSTAIN_ALWAYS:
            needed = rows_needed(np.hstack([hint, judged]), target_error, certainty)
            notes += _advice(bucket, target_error, needed and needed / len(rows), examples)
    return found, notes


def abstention_threshold(
    pilot: Judged, reserved: Judged, target_error: float, certainty: float
) -> float:
    """With probability `certainty`, answers this confident have at most the target error.

    Thresholds are tested on the reserved answers in a fixed sequence, downward until one fails,
    which needs no correction for testing many. The pilot says where best to start.
    """
    shares, errors = _expected(pilot)
    margins = (target_error - errors) * np.sqrt(shares * len(reserved[0]))
    margins /= math.sqrt(target_error * (1 - target_error))  # In standard errors.
    # Where success is likely from many starts, the highest is safest from the curve's faults.
    margins[shares == 0] = -np.inf
    ample = min(margins.max(), max(0.8 * margins.max(), ndtri(certainty) + 1.5))
    start = int(np.flatnonzero(margins >= ample)[-1])
    accepted, wrong = (_from_the_top(reserved[0], it) for it in (None, 1 - reserved[1]))
    p_values = bdtr(wrong.round().astype(int), accepted, target_error)[: start + 1]
    lowest = int(np.flatnonzero(p_values > 1 - certainty).max(initial=-1)) + 1
    return lowest / _STEPS if lowest <= start else ABSTAIN_ALWAYS


def rows_needed(judged: Any, target_error: float, certainty: float) -> float | None:
    """About how many reserved rows would certify some threshold, or None if no number would."""
    shares, errors = _expected(judged)
    if not (meets := (errors < target_error) & (shares > 0)).any():
        return None
    shares, errors = shares[meets], errors[meets]
    gap = target_error - errors
    noise = ndtri(certainty) * math.sqrt(target_error * (1 - target_error))
    noise += ndtri(_POWER) * np.sqrt(errors * (1 - errors))
    return float((((noise / gap) ** 2 + 1 / gap) / shares).min())  # 1 / gap is for discreteness.


def _advice(bucket: str, target: float, growth: float | None, examples: int) -> Iterator[str]:
    failed = (
        f"no threshold can guarantee an error of {target:g} for {bucket}, so it abstains on all"
    )
    if growth is None:
        yield f"{failed}; even its surest answers seem to be wrong more often, so loosen the target"
    else:
        needed = float(f"{max(growth, 1.5) * examples:.2g}")
        yield (
            f"{failed}; judging by these rows, about {needed:,.0f} examples would be enough, or "
            "loosen the target"
        )


def _expected(judged: Judged) -> tuple[Floats, Floats]:
    """At each threshold, the share of answers that it would accept, and their error.

    Where a few rows happen to be wrong is mostly luck, so they count through a logistic curve.
    """
    confidence, correct = judged
    features = np.stack([logit(confidence.clip(1e-4, 1 - 1e-4)), np.ones(len(confidence))])

    def loss(shift: Floats) -> tuple[float, Any]:
        scores = features[0] + shift @ features
        return -(correct * scores + log_expit(-scores)).sum(), [
            features @ (expit(scores) - correct)
        ]

    curvature = np.square(features) @ (confidence * (1 - confidence) + 0.01)
    (shift,) = posterior_mode(loss, Parameter(0.5, curvature))
    smooth, trust = expit(features[0] + shift @ features), len(correct) / _TRUSTED_ROWS
    wrong = 1 - (smooth + trust * correct) / (1 + trust)
    accepted, errors = (_from_the_top(confidence, it) for it in (None, wrong))
    return accepted / max(1, len(correct)), errors / np.maximum(1, accepted)


def _from_the_top(confidence: Floats, weights: Floats | None) -> np.ndarray:
    """At each threshold, the sum over the rows that reach it."""
    level = np.rint(confidence * _STEPS).astype(np.intp)
    return np.bincount(level, weights, _STEPS + 1)[::-1].cumsum()[::-1]
