"""Integrating a gradient along a path, with the steps spent where they are needed.

A pretrained encoder changes in jumps, as when a token becomes an attention sink, and evenly spaced
steps miss those. Here the function is known beside its gradient, so each panel of Simpson's rule
has an exact error, and the worst panels are halved.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
# From N places between 0 and 1 to the function's values [N], and its slope's shares [N, parts].
Path = Callable[[Sequence[float]], tuple[Floats, Floats]]
_Panel = tuple[float, float, float]  # Its start, middle and end.

MIN_STEPS = 15
_SPLITS_AT_ONCE = 4
# A change near zero is a difference of larger ones, which no number of steps would match in ratio.
_LEAST_CHANGE = 0.1


class Integral(NamedTuple):
    shares: Floats  # [parts], which sum to about `end - start`.
    start: float
    end: float
    steps: int
    is_converged: bool


def integrate(path: Path, tolerance: float, max_steps: int) -> Integral:
    """Refine until the panels' errors, taken without their signs, are `tolerance` of the change."""
    values: dict[float, float] = {}
    slopes: dict[float, Floats] = {}

    def visit(places: list[float]) -> None:
        for place, value, slope in zip(places, *path(places), strict=True):
            values[place], slopes[place] = float(value), slope

    def area(panel: _Panel) -> Floats:
        start, middle, end = panel
        return (slopes[start] + 4 * slopes[middle] + slopes[end]) * (end - start) / 6

    def error(panel: _Panel) -> float:
        return abs(area(panel).sum() - (values[panel[2]] - values[panel[0]]))

    places = np.linspace(0, 1, MIN_STEPS).tolist()
    visit(places)
    panels: list[_Panel] = list(zip(places[::2], places[1::2], places[2::2], strict=False))
    errors = {panel: error(panel) for panel in panels}
    allowed, steps = tolerance * max(abs(values[1] - values[0]), _LEAST_CHANGE), MIN_STEPS
    while sum(errors.values()) > allowed and steps + 2 <= max_steps:
        count = min(_SPLITS_AT_ONCE, (max_steps - steps) // 2)
        worst = sorted(errors, key=errors.__getitem__, reverse=True)[:count]
        halves = [(a, (a + b) / 2, b) for panel in worst for a, b in itertools.pairwise(panel)]
        visit([middle for _, middle, _ in halves])
        errors = {panel: it for panel, it in errors.items() if panel not in worst}
        errors |= {panel: error(panel) for panel in halves}
        steps += len(halves)
    shares = np.sum([area(panel) for panel in errors], axis=0)
    return Integral(shares, values[0], values[1], steps, bool(sum(errors.values()) <= allowed))
