"""Testing two models that were each run with several seeds, all on the same texts.

The difference of their means is uncertain twice over. Its variance over texts comes from resampling
the same texts in every run. Its variance over seeds is known in closed form, and gets Welch's t,
since resampling a few seeds gives far too many false alarms. The two margins are squared and
added, as in the method of variance estimates recovery (MOVER).
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtrit

from laya_jax.metrics.bootstrap import Floats
from laya_jax.metrics.estimates import ROUNDING, Estimate
from laya_jax.metrics.figures import LEVEL, Difference

TEST = "MOVER of a cluster bootstrap over texts and Welch's t over seeds"
_LEAST_P = 1e-12


class _Part(NamedTuple):
    variance: float
    freedom: float  # Its degrees of freedom.


def difference_of_means(old: Sequence[Estimate], new: Sequence[Estimate]) -> Difference:
    """Compare one metric's means over two models' runs, which all had the same resamples."""
    if len(old) == len(new) == 1:
        return new[0].since(old[0])
    before, after = (float(np.mean([run.value for run in runs])) for runs in (old, new))
    values = before, after, after - before
    if len(old[0].resampling.weights) == 1:
        return Difference(*values)
    reasons = [later.no_test(earlier) for earlier, later in itertools.product(old, new)]
    if all(reasons):
        return Difference(*values, withheld=reasons[0])
    old_draws, new_draws = (np.array([run.resampled() for run in runs]) for runs in (old, new))
    is_defined = np.isfinite(old_draws).all(0) & np.isfinite(new_draws).all(0)
    texts = min(run.texts for run in (*old, *new))
    if texts < 2 or is_defined.mean() < 0.95:
        return Difference(*values, withheld="it is undefined in many resamples")

    old_draws, new_draws = old_draws[:, is_defined], new_draws[:, is_defined]
    gains = new_draws.mean(0) - old_draws.mean(0)
    over_texts = _Part(float(gains.var()) * texts / (texts - 1), texts - 1)
    parts = over_texts, _over_seeds(old_draws, new_draws)
    old_bias, new_bias = (float(np.mean([run.bias for run in runs])) for runs in (old, new))
    least, most = after - before - new_bias, after - before + old_bias
    gap = max(least, -most, 0.0)
    p_value = 1.0 if gap <= ROUNDING * abs(after) else _p_value(gap, parts)
    margin, span = _margin(parts, LEVEL), old[0].bounds[1] - old[0].bounds[0]
    return Difference(*values, max(least - margin, -span), min(most + margin, span), p_value, TEST)


def _over_seeds(*sides: Floats) -> _Part:
    """Each side is [runs, resamples], with the data as they are in the first column."""
    variance, total, squares = 0.0, 0.0, 0.0
    for draws in sides:
        if (count := len(draws)) == 1:
            continue
        between = float(draws[:, 0].var(ddof=1))
        # Runs differ partly by the luck of these texts, which resampling has counted already.
        by_luck = float((draws - draws.mean(0)).var(1).sum()) / (count - 1)
        variance += max(between - by_luck, 0) / count
        total += between / count
        squares += (between / count) ** 2 / (count - 1)
    return _Part(variance, total**2 / squares if squares else 1.0)  # Welch and Satterthwaite's.


def _margin(parts: Sequence[_Part], level: float) -> float:
    return math.sqrt(sum(part.variance * stdtrit(part.freedom, level / 2) ** 2 for part in parts))


def _p_value(gap: float, parts: Sequence[_Part]) -> float:
    """The level at which the interval would just reach zero."""
    if _margin(parts, _LEAST_P) <= gap:
        return _LEAST_P
    found = brentq(lambda log_p: _margin(parts, math.exp(log_p)) - gap, math.log(_LEAST_P), 0)
    return math.exp(found)
