"""P-values that agree with the intervals, and their correction for testing many."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr, ndtri


def p_value(value: float, low: float | None, high: float | None) -> float | None:
    """Two-sided, from the 95% interval, so it is under 0.05 just when that leaves out zero."""
    if low is None or high is None:
        return None
    margin = value - low if value > 0 else high - value
    return float(2 * ndtr(ndtri(0.025) * abs(value) / margin)) if margin > 0 else float(value == 0)


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Then the chance that any true null falls under a level is at most that level."""
    p = np.array([1.0 if it is None else it for it in p_values])
    order, adjusted = np.argsort(p), np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return [
        None if old is None else float(new) for old, new in zip(p_values, adjusted, strict=True)
    ]
