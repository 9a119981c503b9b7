"""Resampling states, and intervals from the draws.

Every built-in metric is a function of sums over rows. States are dealt at random into a few hundred
blocks, and each block is summed once, so that a thousand draws are one small matrix product.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit

from laya_jax.logits.column import Indices

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

DRAWS = 1000
MIN_STATES = 10  # For an interval on anything but a share.
_TAIL = 0.025  # On each side of a 95% interval.
_Z = 1.96
_MAX_BLOCKS = 500
_MAX_NAMED = 4


class Estimate(NamedTuple):
    draws: Floats  # The value on the data, then on each resample.
    n: int
    states: int
    interval: tuple[float, float] | None = None
    caveat: str | None = None  # Why there is no interval, though there were draws.
    # For a biased estimate: in each resample, the least and the most that its error can be.
    errors: tuple[Floats, Floats] | None = None
    hits: Floats | None = None  # For an accuracy, whether each of its rows is right.

    @property
    def value(self) -> float:
        return float(self.draws[0])


class Resampling(NamedTuple):
    """Resamples, as weights on blocks of states. The first is the data as they are."""

    state: Indices  # [N]
    block: Indices  # [N]
    weights: Floats  # [resamples, blocks]

    @classmethod
    def bootstrap(
        cls, states: Indices, draws: int = DRAWS, seed: int = 0, blocks: int = _MAX_BLOCKS
    ) -> "Resampling":
        block, count = _deal(states, blocks, seed)
        return cls(states, block, _bootstrap_weights(count, draws, seed))

    @classmethod
    def folds(cls, states: Indices, folds: int, seed: int = 0) -> "Resampling":
        """Resample 1 + i leaves out block i."""
        block, count = _deal(states, folds, seed)
        return cls(states, block, np.vstack([np.ones(count), 1 - np.eye(count)]))

    @classmethod
    def once(cls, rows: int) -> "Resampling":
        return cls(np.arange(rows), np.zeros(rows, np.intp), np.ones((1, 1)))

    @property
    def observed(self) -> Mask:
        """The rows of the data, as against pseudo-observations, which only resamples hold."""
        return (self.weights[0] > 0)[self.block]

    def sizes(self, rows: Any = True) -> tuple[int, int]:
        """The number of observed rows under a mask, and of their states."""
        states = self.state[self.observed & rows]
        return len(states), int(np.count_nonzero(np.bincount(states)))

    def take(self, rows: Any) -> "Resampling":
        return self._replace(state=self.state[rows], block=self.block[rows])

    def block_sums(self, values: Any, bins: Any = 0, size: int = 1) -> Floats:
        """[blocks, size]: `values` summed within each block and bin."""
        weights = np.broadcast_to(values, self.block.shape)
        sums = np.bincount(self.block * size + bins, weights, self.weights.shape[1] * size)
        return sums.reshape(-1, size).astype(float)

    def sums(self, values: Any, bins: Any = 0, size: int = 1) -> Floats:
        """[resamples, size]: `values` summed within each bin."""
        return self.weights @ self.block_sums(values, bins, size)


def ratio(numerator: Floats, denominator: Floats) -> Floats:
    """NaN where a resample holds none of the rows in question."""
    result = np.full(np.broadcast_shapes(numerator.shape, denominator.shape), np.nan)
    return np.divide(numerator, denominator, out=result, where=denominator > 0)


def estimate(
    draws: Floats, n: int, states: int, errors: tuple[Floats, Floats] | None = None
) -> Estimate:
    """With the percentile interval, or that which the `errors` allow. It always holds the value."""
    found = Estimate(draws, n, states, errors=errors)
    kept = np.isfinite(draws[1:])
    if not kept.any():
        return found
    if states < MIN_STATES:
        return found._replace(caveat=f"under {MIN_STATES} distinct states are too few to resample")
    # Resamples of few states vary too little, so the tails move out as Student's t's do.
    tail = ndtr(stdtrit(states - 1, _TAIL) * math.sqrt(states / (states - 1)))
    lows, highs = (draws[0] - errors[1], draws[0] - errors[0]) if errors else (draws[1:],) * 2
    low, high = _quantile(lows[kept], tail), _quantile(highs[kept], 1 - tail)
    return found._replace(interval=(float(min(low, draws[0])), float(max(high, draws[0]))))


def _quantile(values: Floats, share: float) -> float:
    """As `np.quantile`, whose own overhead would be a third of a small report's time."""
    return float(np.interp(share * (len(values) - 1), np.arange(len(values)), np.sort(values)))


def rate_estimate(draws: Floats, n: int, states: int) -> Estimate:
    """Never narrower than Wilson's interval, on as many rows as these are worth if independent."""
    found, resampled = estimate(draws, n, states), draws[1:][np.isfinite(draws[1:])]
    if not len(resampled):
        return found
    if states < 2:
        return found._replace(caveat="all the rows are about one state")
    share, spread = min(1.0, found.value), resampled.var()
    is_measured = states >= MIN_STATES and spread > 1e-15
    extra = _Z**2 / (np.clip(share * (1 - share) / spread, states, n) if is_measured else states)
    centre = (share + extra / 2) / (1 + extra)
    half = math.sqrt(extra * share * (1 - share) + extra**2 / 4) / (1 + extra)
    low, high = found.interval or (share, share)
    wide = min(low, centre - half), max(high, centre + half)
    return clipped(found._replace(interval=wide, caveat=None))


def padded(found: Estimate) -> Estimate:
    """Wider by what one state can do to a bounded metric, for events that no resample holds."""
    if found.interval is None:
        return found
    low, high = found.interval
    return found._replace(interval=(low - 1 / found.states, high + 1 / found.states))


def clipped(found: Estimate) -> Estimate:
    """For a metric that lies between 0 and 1."""
    if found.interval is None:
        return found
    low, high = found.interval
    return found._replace(interval=(max(0.0, float(low)), min(1.0, float(high))))


def mean(resampling: Resampling, values: Floats, *, is_rate: bool = False) -> Estimate | None:
    """Over the rows that are not NaN, if there are any."""
    counted = ~np.isnan(values)
    n, states = resampling.sizes(counted)
    if not n:
        return None
    draws = ratio(resampling.sums(np.where(counted, values, 0)), resampling.sums(counted))[:, 0]
    return (rate_estimate if is_rate else estimate)(draws, n, states)


def missing_intervals(estimates: Mapping[str, Estimate]) -> Iterator[str]:
    """In words, which of these have no interval, and why."""
    for caveat in dict.fromkeys(it.caveat for it in estimates.values() if it.caveat):
        names = [name for name, it in estimates.items() if it.caveat == caveat]
        listed = ", ".join(names) if len(names) <= _MAX_NAMED else "several figures"
        yield f"no interval is given for {listed}: {caveat}"


def _deal(states: Indices, most: int, seed: int) -> tuple[Indices, int]:
    distinct, numbered = np.unique(states, return_inverse=True)
    count = min(most, len(distinct))
    return np.random.default_rng(seed).permutation(len(distinct))[numbered] % max(count, 1), count


@functools.lru_cache(maxsize=4)
def _bootstrap_weights(blocks: int, draws: int, seed: int) -> Floats:
    picks = np.random.default_rng([seed, 1]).integers(blocks, size=(draws, blocks))
    counts = np.bincount((picks + blocks * np.arange(draws)[:, None]).ravel(), minlength=picks.size)
    return np.vstack([np.ones(blocks), counts.reshape(draws, blocks)])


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


def _with_agresti_min(change: Estimate, gained: Floats) -> Estimate:
    """For an accuracy, never narrower than their interval: resampling four gains finds no loss."""
    if change.interval is None:
        return change
    size, net = len(gained) + 2, float(gained.sum())
    half = 1.96 * math.sqrt(np.abs(gained).sum() + 1 - net**2 / size)
    low, high = change.interval
    return change._replace(interval=(min(low, (net - half) / size), max(high, (net + half) / size)))
