"""Pseudo-observations, which stand in a bootstrap for what a sample happened not to hold.

A hundred answers of a model that is 97% right may include no confident mistake, and then no
resample has one. So each resample may also draw one more state: a copy of a real one, whose answers
are all made wrong in half of the draws and all right in the others. For an accuracy, that comes
close to the mid-p binomial interval.
"""

import dataclasses

import numpy as np

from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Resampling
from laya_jax.metrics.outcomes import Predictions, answers, subset

_COPIED_STATES = 50


class PseudoStates:
    """Which states are copied, and which draws hold them. Two runs on the same rows share one."""

    def __init__(self, bootstrap: Resampling, seed: int) -> None:
        (resamples, blocks), states = bootstrap.weights.shape, bootstrap.state
        rng, count = np.random.default_rng([seed, 2]), min(_COPIED_STATES, states.max() + 1)
        ranks = rng.permutation(states.max() + 1)[states]
        (copied,) = np.nonzero(ranks < count)
        self.rows = np.tile(copied, 2)  # The wrong copies, then the right ones.
        self._is_wrong = np.repeat([True, False], len(copied))
        self._quantiles = rng.random(count)[ranks[self.rows]]

        weights = np.zeros((resamples, 2 * count))
        weights[np.arange(1, resamples), rng.integers(2 * count, size=resamples - 1)] = rng.poisson(
            1, resamples - 1
        )
        self.resampling = Resampling(
            np.concatenate([states, states[self.rows]]),
            np.concatenate([bootstrap.block, blocks + ranks[self.rows] + count * self._is_wrong]),
            np.hstack([bootstrap.weights, weights]),
        )

    def copies(self, logits: Logits, predictions: Predictions) -> tuple[Logits, Predictions]:
        """The rows that `resampling` expects after those of the data."""
        table, predictions = subset(logits, predictions, self.rows)
        rows, right = np.arange(len(table)), answers(table, predictions.probabilities)
        # A wrong label is chosen by its rank, so that the options' declared order has no effect.
        others = predictions.probabilities.copy()
        others[rows, right] = -1
        ranks = (self._quantiles * (np.isfinite(table.values).sum(1) - 1)).astype(np.intp)
        wrong = np.argsort(-others, axis=1, kind="stable")[rows, ranks]
        targets = np.zeros_like(table.targets)
        targets[
            rows, np.where(self._is_wrong & np.isfinite(table.values[rows, wrong]), wrong, right)
        ] = 1
        flips = np.where(np.isnan(table.flips), table.flips, self._is_wrong)
        return dataclasses.replace(table, targets=targets, flips=flips), predictions
