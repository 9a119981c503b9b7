"""What a metric is computed from: labelled rows, pseudo-observations, and resamples of them all.

A hundred answers of a model that is 97% right may include no confident mistake, and then no
resample has one. So each resample may also draw a pseudo-observation: a copy of a real state, whose
answers are all made wrong in half of the draws and all right in the others. For an accuracy, that
comes close to the mid-p binomial interval.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from laya_jax.logits.predictions import Predictions
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Estimate, Floats, Mask, Resampling, mean
from laya_jax.metrics.calibration_error import BINS
from laya_jax.metrics.classes import Classes
from laya_jax.metrics.outcomes import Outcomes, is_type, score_errors, subset
from laya_jax.metrics.selective import Ranking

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
        repeats = rng.poisson(1, resamples - 1)
        weights[np.arange(1, resamples), rng.integers(2 * count, size=resamples - 1)] = repeats
        self.resampling = Resampling(
            np.concatenate([states, states[self.rows]]),
            np.concatenate([bootstrap.block, blocks + ranks[self.rows] + count * self._is_wrong]),
            np.hstack([bootstrap.weights, weights]),
        )

    def copies(self, logits: Logits, predictions: Predictions) -> tuple[Logits, Predictions]:
        """The rows that `resampling` expects after those of the data."""
        table, predictions = subset(logits, predictions, self.rows)
        rows, right = np.arange(len(table)), predictions.answers(table.questions)
        # A wrong label is chosen by its rank, so that the options' declared order has no effect.
        others = predictions.probabilities.copy()
        others[rows, right] = -1
        ranks = (self._quantiles * (np.isfinite(table.values).sum(1) - 1)).astype(np.intp)
        wrong = np.argsort(-others, axis=1, kind="stable")[rows, ranks]
        targets = np.zeros_like(table.targets)
        is_wrong = self._is_wrong & np.isfinite(table.values[rows, wrong])
        targets[rows, np.where(is_wrong, wrong, right)] = 1
        flips = np.where(np.isnan(table.flips), table.flips, self._is_wrong)
        return dataclasses.replace(table, targets=targets, flips=flips), predictions


@dataclasses.dataclass(frozen=True)
class Sample:
    """The rows of the data come first, and then any pseudo-observations."""

    logits: Logits
    predictions: Predictions
    outcomes: Outcomes
    resampling: Resampling
    classes: Classes
    bins: int = BINS

    @classmethod
    def of(
        cls, logits: Logits, predictions: Predictions, pseudo: PseudoStates, bins: int = BINS
    ) -> "Sample":
        copies, predicted = pseudo.copies(logits, predictions)
        table, count = Logits.concatenate([logits, copies]), len(logits)
        parts = [(slice(count), predictions), (slice(count, None), predicted)]
        whole = Predictions.assemble(table.values.shape, parts)
        return cls(
            table, whole, Outcomes.of(table, whole), pseudo.resampling, Classes(logits), bins
        )

    def mean(self, values: Any, rows: Any = True, *, is_rate: bool = False) -> Estimate | None:
        """Of a value for each row, over a mask of rows. `is_rate` is for values from 0 to 1."""
        return mean(self.resampling, np.where(rows, values, np.nan), is_rate=is_rate)

    @functools.cached_property
    def confidence(self) -> tuple[Resampling, Floats, Floats]:
        """The resampling, confidence and correctness of the `confidence_rows`."""
        rows = confidence_rows(self.logits)
        outcomes = self.outcomes
        return self.resampling.take(rows), outcomes.confidence[rows], outcomes.correct[rows]

    @functools.cached_property
    def ranking(self) -> Ranking:
        return Ranking(*self.confidence)

    @functools.cached_property
    def set_outcomes(self) -> tuple[Floats, Floats]:
        """Whether each row's prediction set holds its label, and the set's size."""
        sets = self.predictions.sets & np.isfinite(self.logits.values)
        return sets[np.arange(len(sets)), self.logits.labels].astype(float), sets.sum(1, float)

    @functools.cached_property
    def score_errors(self) -> tuple[Floats, Floats]:
        return score_errors(self.logits, self.predictions.probabilities)


def confidence_rows(logits: Logits) -> Mask:
    """The rows whose confidence is judged: as upstream, not scores, unless there are no others."""
    scores = is_type(logits, "score")
    return scores if scores.all() else ~scores
