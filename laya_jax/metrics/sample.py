"""What a metric is computed from: labelled rows, and the resamples that give it an interval."""

import dataclasses
import functools
from typing import Any

import numpy as np

from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Array, Estimate, Mask, Resampling, mean
from laya_jax.metrics.classes import Classes
from laya_jax.metrics.outcomes import Outcomes, Predictions, is_type, score_errors
from laya_jax.metrics.pseudo import PseudoStates
from laya_jax.metrics.selective import Ranking


@dataclasses.dataclass(frozen=True)
class Sample:
    """The rows of the data come first, and then any pseudo-observations."""

    logits: Logits
    predictions: Predictions
    outcomes: Outcomes
    resampling: Resampling
    classes: Classes

    @classmethod
    def of(cls, logits: Logits, predictions: Predictions, pseudo: PseudoStates) -> "Sample":
        copies, predicted = pseudo.copies(logits, predictions)
        table, count = Logits.concatenate([logits, copies]), len(logits)
        parts = [(slice(count), predictions), (slice(count, None), predicted)]
        whole = Predictions.assemble(table.values.shape, parts)
        return cls(table, whole, Outcomes.of(table, whole), pseudo.resampling, Classes(logits))

    def mean(self, values: Any, rows: Any = True, *, is_rate: bool = False) -> Estimate | None:
        """Of a value for each row, over a mask of rows. `is_rate` is for values from 0 to 1."""
        return mean(self.resampling, np.where(rows, values, np.nan), is_rate=is_rate)

    @functools.cached_property
    def confidence(self) -> tuple[Resampling, Array, Array]:
        """The resampling, confidence and correctness of the `confidence_rows`."""
        rows = confidence_rows(self.logits)
        outcomes = self.outcomes
        return self.resampling.take(rows), outcomes.confidence[rows], outcomes.correct[rows]

    @functools.cached_property
    def ranking(self) -> Ranking:
        return Ranking(*self.confidence)

    @functools.cached_property
    def score_errors(self) -> tuple[Array, Array]:
        return score_errors(self.logits, self.predictions.probabilities)


def confidence_rows(logits: Logits) -> Mask:
    """The rows whose confidence is judged: as upstream, not scores, unless there are no others."""
    scores = is_type(logits, "score")
    return scores if scores.all() else ~scores
