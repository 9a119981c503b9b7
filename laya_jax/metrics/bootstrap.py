"""Resampling states, and intervals from the draws.

Every metric here is a function of sums over rows. States are dealt at random into a few hundred
blocks, and each block is summed once, so that a thousand draws are one small matrix product.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laya_jax.logits.column import Rows

Array = NDArray[np.float64]

DRAWS = 1000
TAIL = 0.025  # On each side of a 95% interval.
_Z = 1.96
_MOST_BLOCKS = 500


class Estimate(NamedTuple):
    draws: Array  # The value on the data, then on each resample.
    n: int
    interval: tuple[float, float] | None  # None with a single state.

    @property
    def value(self) -> float:
        return float(self.draws[0])


class Resampling(NamedTuple):
    """Ways of weighting blocks of states. The first weights each once."""

    block: Rows  # [N]
    weights: Array  # [ways, blocks]

    @classmethod
    def bootstrap(
        cls, states: Rows, draws: int = DRAWS, seed: int = 0, blocks: int = _MOST_BLOCKS
    ) -> "Resampling":
        block, count = _deal(states, blocks, seed)
        return cls(block, _bootstrap_weights(count, draws if count > 1 else 0, seed))

    @classmethod
    def folds(cls, states: Rows, folds: int, seed: int = 0) -> "Resampling":
        """Way 1 + i leaves out block i."""
        block, count = _deal(states, folds, seed)
        return cls(block, np.vstack([np.ones(count), 1 - np.eye(count)]))

    @classmethod
    def once(cls, rows: int) -> "Resampling":
        return cls(np.zeros(rows, np.intp), np.ones((1, 1)))

    def take(self, rows: Any) -> "Resampling":
        return self._replace(block=self.block[rows])

    def block_sums(self, values: Any, bins: Any = 0, size: int = 1) -> Array:
        """[blocks, size]: `values` summed within each block and bin."""
        weights = np.broadcast_to(values, self.block.shape)
        sums = np.bincount(self.block * size + bins, weights, self.weights.shape[1] * size)
        return sums.reshape(-1, size).astype(float)

    def sums(self, values: Any, bins: Any = 0, size: int = 1) -> Array:
        """[ways, size]: `values` summed within each bin, under each weighting."""
        return self.weights @ self.block_sums(values, bins, size)


def ratio(numerator: Array, denominator: Array) -> Array:
    """NaN where a resample holds none of the rows in question."""
    result = np.full(np.broadcast_shapes(numerator.shape, denominator.shape), np.nan)
    return np.divide(numerator, denominator, out=result, where=denominator > 0)


def estimate(draws: Array, n: int) -> Estimate:
    """With the percentile interval, stretched if need be to hold the value."""
    resampled = draws[1:][np.isfinite(draws[1:])]
    if n < 2 or not len(resampled):
        return Estimate(draws, n, None)
    low, high = np.quantile(resampled, [TAIL, 1 - TAIL])
    return Estimate(draws, n, (float(min(low, draws[0])), float(max(high, draws[0]))))


def rate_estimate(draws: Array, n: int) -> Estimate:
    """Never narrower than Wilson's interval: resampling ten right answers finds no wrong one."""
    found = estimate(draws, n)
    if found.interval is None:
        return found
    share, extra = min(1.0, found.value), _Z**2 / n
    centre = (share + extra / 2) / (1 + extra)
    half = math.sqrt(extra * share * (1 - share) + extra**2 / 4) / (1 + extra)
    low, high = min(found.interval[0], centre - half), max(found.interval[1], centre + half)
    return found._replace(interval=(max(0.0, low), min(1.0, high)))


def mean(sample: Resampling, values: Array, *, is_rate: bool = False) -> Estimate | None:
    """Over the rows that are not NaN, if there are any."""
    counted = ~np.isnan(values)
    if not counted.any():
        return None
    draws = ratio(sample.sums(np.where(counted, values, 0)), sample.sums(counted))[:, 0]
    return (rate_estimate if is_rate else estimate)(draws, int(counted.sum()))


def _deal(states: Rows, most: int, seed: int) -> tuple[Rows, int]:
    distinct, numbered = np.unique(states, return_inverse=True)
    count = min(most, len(distinct))
    return np.random.default_rng(seed).permutation(len(distinct))[numbered] % max(count, 1), count


@functools.lru_cache(maxsize=4)
def _bootstrap_weights(blocks: int, draws: int, seed: int) -> Array:
    picks = np.random.default_rng([seed, 1]).integers(blocks, size=(draws, blocks))
    counts = np.bincount((picks + blocks * np.arange(draws)[:, None]).ravel(), minlength=picks.size)
    return np.vstack([np.ones(blocks), counts.reshape(draws, blocks)])
