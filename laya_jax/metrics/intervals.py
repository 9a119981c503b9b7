"""The formulas of the 95% intervals and paired tests, each of which the manual cites."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import betainc, betaincinv, expit, logit, ndtr, ndtri, stdtr, stdtrit

from laya_jax.metrics.bootstrap import Floats
from laya_jax.metrics.figures import LEVEL

Interval = tuple[float, float]
Paired = tuple[Interval, float]  # A difference's interval, and its two-sided p-value.

_TAIL = LEVEL / 2
Z = float(ndtri(1 - _TAIL))


def korn_graubard(share: float, variance: float, rows: float, texts: float) -> Interval:
    """Clopper and Pearson's interval, on as many independent rows as would have this variance.

    Where under five texts have the rarer outcome, too few to show it, each text counts as one row.
    """
    size = texts
    if texts * min(share, 1 - share) >= 5 and variance > 1e-15:
        size = min(rows, share * (1 - share) / variance * (_t(rows) / _t(texts)) ** 2)
    hits, misses = share * size, (1 - share) * size
    low = betaincinv(hits, misses + 1, _TAIL) if hits > 0 else 0.0
    high = betaincinv(hits + 1, misses, 1 - _TAIL) if misses > 0 else 1.0
    return low, high


def studentised(values: Floats, errors: Floats) -> Interval:
    """The bootstrap-t interval, from values and standard errors on the data and in each draw."""
    pivots = (values[1:] - values[0]) / np.maximum(errors[1:], 1e-12)
    least, most = _quantiles(pivots[np.isfinite(pivots)], _TAIL, 1 - _TAIL)
    return values[0] - most * errors[0], values[0] - least * errors[0]


def bca(values: Floats, weights: Floats, texts: float) -> Interval:
    """The bias-corrected and accelerated interval. `weights` [resamples, blocks] gave `values`."""
    (kept,) = np.nonzero(np.isfinite(values))
    value, draws = values[0], values[kept[1:]]
    bias = ndtri((np.sum(draws < value) + np.sum(draws <= value) + 1) / (2 * len(draws) + 2))
    # Regressing the draws on the weights finds each block's influence with no jackknife.
    influence = (draws - draws.mean()) @ weights[kept[1:]] / len(draws)
    acceleration = np.sum(influence**3) / (6 * draws.std() ** 3 or 1)
    z = bias + np.array([-1, 1]) * expanded_z(texts)
    return _quantiles(draws, *ndtr(bias + z / np.maximum(1 - acceleration * z, 1e-9)))


def area_interval(area: float, variance: float, texts: Sequence[float]) -> Interval:
    """A t interval on an AUROC's log odds, from its variance and the texts of each kind.

    The variance is raised to Newcombe's, which allows for confident mistakes that were not seen.
    """
    spread = (1 - area) / (2 - area) + area / (1 + area)
    floor = area * (1 - area) * (1 + (sum(texts) / 2 - 1) * spread) / math.prod(texts)
    margin = _t(min(texts)) * math.sqrt(max(variance, floor)) / (area * (1 - area))
    return expit(logit(area) - margin), expit(logit(area) + margin)


def mcnemar(gains: np.ndarray, sizes: np.ndarray) -> Paired:
    """McNemar's mid-p test with Agresti and Min's interval, from each text's net gain and rows.

    The counts are divided by the design effect, which is 1 where each text has one row.
    """
    moved = np.abs(gains).sum()
    effect = gains @ gains / moved if moved > 1e-3 else sizes @ sizes / sizes.sum()
    fixed, broken = gains.clip(min=0).sum() / effect, -gains.clip(max=0).sum() / effect
    count = sizes.sum() / effect + 2
    margin = Z * math.sqrt(fixed + broken + 1 - (fixed - broken) ** 2 / count)
    fewer, more = sorted((max(fixed, 1e-12), max(broken, 1e-12)))
    # The binomial tail with the count that was seen, and the tail without it.
    p_value = betainc(more, fewer + 1, 0.5) + betainc(more + 1, fewer, 0.5)
    return ((fixed - broken - margin) / count, (fixed - broken + margin) / count), p_value


def paired_bootstrap(values: Floats, weights: Floats, texts: float, mistakes: float) -> Paired:
    """A difference's expanded percentile interval, and the test that it implies.

    Skewed losses leave its end that is away from zero too short, so that is BCa's if further. It
    rests on the texts with `mistakes`, so it is expanded for so few.
    """
    draws, z = values[1:][np.isfinite(values[1:])], expanded_z(texts)
    tail = min(0.5, (min(np.sum(draws <= 0), np.sum(draws >= 0)) + 1) / (len(draws) + 1))
    p_value = 2 * stdtr(texts - 1, ndtri(tail) * math.sqrt((texts - 1) / texts))
    low, high = _quantiles(draws, ndtr(-z), ndtr(z))
    least, most = bca(values, weights, min(texts, mistakes))
    interval = (min(low, least), high) if values[0] < 0 else (low, max(high, most))
    return interval, p_value


def z_test(difference: float, error: float, biases: tuple[float, float] = (0, 0)) -> Paired:
    """A normal test. `biases` are the most that noise can have added to each of the two values."""
    least, most = difference - biases[1], difference + biases[0]
    p_value = 2 * ndtr(-max(least, -most, 0) / max(error, 1e-12))
    return (least - Z * error, most + Z * error), p_value


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Correct for testing many: any true null then falls under a level at most that often."""
    p = np.array([1.0 if value is None else value for value in p_values])
    order, adjusted = np.argsort(p), np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return [
        None if old is None else float(new) for old, new in zip(p_values, adjusted, strict=True)
    ]


def expanded_z(texts: float) -> float:
    """Hesterberg's wider tails for a bootstrap, since resamples of few texts vary too little."""
    return _t(texts) * math.sqrt(texts / (texts - 1))


def _quantiles(draws: Floats, low: float, high: float) -> Interval:
    """Two quantiles. `np.quantile`'s own overhead would be a third of a small report's time."""
    ranks = np.arange(1, len(draws) + 1) / (len(draws) + 1)
    least, most = np.interp([low, high], ranks, np.sort(draws))
    return least, most


def _t(count: float) -> float:
    return float(stdtrit(count - 1, 1 - _TAIL))
