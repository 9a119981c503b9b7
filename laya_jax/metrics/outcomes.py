"""Predictions held against their labels, row by row."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laya_jax.logits.column import Indices
from laya_jax.logits.predictions import DECIMALS, Predictions
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Floats


class Outcomes(NamedTuple):
    predicted: Indices
    correct: Floats
    confidence: Floats
    nll: Floats

    @classmethod
    def of(cls, logits: Logits, predictions: Predictions) -> "Outcomes":
        p = predictions.probabilities
        predicted = predictions.answers(logits.questions)
        rows, options = np.nonzero(logits.targets)
        losses = -logits.targets[rows, options] * np.log(np.maximum(p[rows, options], 1e-300))
        return cls(
            predicted,
            (predicted == logits.labels).astype(float),
            np.round(predictions.confidence, DECIMALS),
            np.bincount(rows, losses, len(p)).astype(float),
        )


def subset(logits: Logits, predictions: Predictions, rows: Any) -> tuple[Logits, Predictions]:
    table = logits.take(rows)
    return table, predictions.take(rows, table.values.shape[1])


def in_scope(logits: Logits, predictions: Predictions) -> tuple[Logits, Predictions]:
    outside = logits.out_of_scope
    return subset(logits, predictions, ~outside) if outside.any() else (logits, predictions)


def is_type(logits: Logits, kind: str) -> NDArray[np.bool_]:
    return logits.questions.array(lambda key: key.type == kind, bool)


def score_errors(logits: Logits, probabilities: Floats) -> tuple[Floats, Floats]:
    """Each score row's absolute error and ranked probability score; NaN in the other rows."""
    errors = np.full((2, len(logits)), np.nan)
    rows = is_type(logits, "score")
    p, targets = probabilities[rows], logits.targets[rows].astype(float)
    levels = np.arange(p.shape[1])
    steps = logits.questions.array(lambda key: max(1, len(key.options) - 1))[rows]
    errors[0, rows] = np.abs(np.round(p @ levels, DECIMALS) - targets @ levels)
    errors[1, rows] = np.square((p - targets).cumsum(1)).sum(1) / steps
    return errors[0], errors[1]
