"""Diagrams as data, for plots and reports to draw."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from laya_jax.metrics.bootstrap import Estimate, Floats, Resampling, rate_estimate, ratio
from laya_jax.metrics.calibration_error import equal_mass_edges
from laya_jax.metrics.selective import Ranking

_ROWS_TO_A_POINT, _MAX_POINTS = 20, 15
_STEP = 0.05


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


def risk_coverage(resampling: Resampling, confidence: Floats, correct: Floats) -> Curve:
    """The error among accepted answers against the share accepted."""
    ranking = Ranking(resampling, confidence, correct)
    cuts = {cut.n: cut for cut in map(ranking.accuracy_at, np.arange(1, 26) / 25)}
    return Curve.through(
        (n / ranking.n, rate_estimate(1 - cut.draws, n, cut.states)) for n, cut in cuts.items()
    )
