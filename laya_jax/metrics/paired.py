"""The difference in a metric between two runs that were resampled together."""

import math

import numpy as np

from laya_jax.metrics.bootstrap import Array, Estimate, estimate, padded


def difference(before: Estimate, after: Estimate, *, is_bounded: bool) -> Estimate:
    """`after` less `before`. A bias can differ between runs, so each counts at its worst."""
    draws = after.draws - before.draws
    n, states = min(before.n, after.n), min(before.states, after.states)
    if caveat := before.caveat or after.caveat:
        return Estimate(draws, n, states, caveat=caveat)
    if before.errors and after.errors:
        errors = after.errors[0] - before.errors[1], after.errors[1] - before.errors[0]
        return estimate(draws, n, states, errors)
    change = estimate(draws, n, states)
    change = padded(change) if is_bounded else change
    if before.hits is not None and after.hits is not None and before.n == after.n:
        return _with_agresti_min(change, after.hits - before.hits)
    return change


def _with_agresti_min(change: Estimate, gained: Array) -> Estimate:
    """For an accuracy, never narrower than their interval: resampling four gains finds no loss."""
    if change.interval is None:
        return change
    size, net = len(gained) + 2, float(gained.sum())
    half = 1.96 * math.sqrt(np.abs(gained).sum() + 1 - net**2 / size)
    low, high = change.interval
    return change._replace(interval=(min(low, (net - half) / size), max(high, (net + half) / size)))
