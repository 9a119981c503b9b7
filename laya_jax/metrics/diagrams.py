"""Diagrams as data, for plots and reports to draw."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from laya_jax.metrics.bootstrap import Estimate, Floats, Resampling, rate_estimate, ratio
from laya_jax.metrics.calibration_error import equal_mass_edges, equal_width_bins
from laya_jax.metrics.selective import Ranking

_ROWS_TO_A_POINT, _MAX_POINTS = 20, 15
_STEP = 0.05
_CELLS, _BARS, _LEAST_WEIGHT = 100, 20, 3


class Curve(NamedTuple):
    """The points of a diagram, with a 95% band.

    Attributes:
        x: Each point's confidence, or its coverage.
        y: Its accuracy, or its risk.
        low: The band's lower edge.
        high: The band's upper edge.
        n: The number of rows behind each point.
    """

    x: list[float]
    y: list[float]
    low: list[float]
    high: list[float]
    n: list[int]

    @classmethod
    def through(cls, points: Iterable[tuple[float, Estimate]]) -> "Curve":
        """Make a curve.

        Args:
            points: Each point's x, and an estimate of its y.

        Returns:
            The curve through them.
        """
        rows = [(float(x), y.value, *(y.interval or (0.0, 1.0)), y.n) for x, y in points]
        return cls(*map(list, zip(*rows, strict=True)))


class SmoothedReliability(NamedTuple):
    """Accuracy against confidence with no bins, and where the confidences lie.

    Attributes:
        curve: The smoothed curve.
        histogram: The number of answers in each twentieth of the range of confidence.
    """

    curve: Curve
    histogram: list[int]


def reliability(resampling: Resampling, confidence: Floats, correct: Floats) -> Curve:
    """Accuracy against mean confidence, in bins of about equal mass."""
    observed = confidence[resampling.observed]
    size = int(np.clip(len(observed) // _ROWS_TO_A_POINT, 2, _MAX_POINTS))
    # Bins narrower than a step are joined, or a sure model's points would pile up in the corner.
    edges = equal_mass_edges(observed, size)
    bins = np.searchsorted(np.floor(edges / _STEP).clip(max=1 / _STEP - 1) * _STEP, confidence)
    counts = resampling.sums(1, bins, size)
    accuracy = ratio(resampling.sums(correct, bins, size), counts)
    centres = ratio(resampling.sums(confidence, bins, size), counts)[0]
    return Curve.through(
        (centres[index], rate_estimate(accuracy[:, index], *resampling.sizes(bins == index)))
        for index in np.flatnonzero(counts[0])
    )


def smoothed(resampling: Resampling, confidence: Floats, correct: Floats) -> SmoothedReliability:
    """Both axes are averaged under one Gaussian kernel, so calibration is still the diagonal."""
    cells, (n, states) = equal_width_bins(confidence, _CELLS), resampling.sizes()
    counts, hits, totals = (resampling.sums(it, cells, _CELLS) for it in (1, correct, confidence))
    distances = (np.arange(_CELLS)[:, None] + 0.5) / _CELLS - np.linspace(0, 1, 26)
    kernel = np.exp(-0.5 * np.square(distances / max(0.03, 0.25 * states**-0.2)))
    weights = counts[0] @ kernel
    kernel = kernel[:, weights >= min(_LEAST_WEIGHT, weights.max())]  # Elsewhere there are no rows.
    weights = counts @ kernel
    accuracy, centres = ratio(hits @ kernel, weights), totals[0] @ kernel / weights[0]
    worth = np.square(weights[0]) / (counts[0] @ np.square(kernel))  # In rows of equal weight.
    curve = Curve.through(
        (centre, rate_estimate(draws, round(rows), round(max(1, rows * states / n))))
        for centre, draws, rows in zip(centres, accuracy.T, worth.tolist(), strict=True)
    )
    bars = np.bincount(equal_width_bins(confidence, _BARS), minlength=_BARS)
    return SmoothedReliability(curve, bars.tolist())


def risk_coverage(resampling: Resampling, confidence: Floats, correct: Floats) -> Curve:
    """The error among accepted answers against the share accepted."""
    ranking = Ranking(resampling, confidence, correct)
    cuts = {cut.n: cut for cut in map(ranking.accuracy_at, np.arange(1, 26) / 25)}
    return Curve.through(
        (n / ranking.n, rate_estimate(1 - cut.draws, n, cut.states)) for n, cut in cuts.items()
    )
