"""Predictions held against their labels, row by row."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laya_jax.logits.column import Indices
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Floats

DECIMALS = 4  # Answers are rounded to this many, and upstream's metrics read the rounded ones.


class Predictions(NamedTuple):
    """What `predict` would say for each row of a table. NaN stands for no threshold."""

    probabilities: Floats  # [N, K]
    confidence: Floats  # `answer_confidence`, before rounding.
    min_confidence: Floats  # Answers under it abstain.
    set_floor: Floats  # Options at least this probable are in the prediction set.

    @classmethod
    def plain(cls, probabilities: Floats) -> "Predictions":
        absent = np.full((2, len(probabilities)), np.nan)
        return cls(probabilities, probabilities.max(1), absent[0], absent[1])

    @classmethod
    def assemble(
        cls, shape: tuple[int, ...], parts: list[tuple[Any, "Predictions"]]
    ) -> "Predictions":
        """From the predictions for sets of rows that together make up a table."""
        whole = cls(np.zeros(shape), *np.zeros((3, shape[0])))
        for rows, part in parts:
            whole.probabilities[rows, : part.probabilities.shape[1]] = part.probabilities
            for vector, values in zip(whole[1:], part[1:], strict=True):
                vector[rows] = values
        return whole

    @property
    def sets(self) -> NDArray[np.bool_]:
        """[N, K]: each row's prediction set, which always holds its answer."""
        top = self.probabilities.max(1)
        return self.probabilities >= np.fmin(self.set_floor, top)[:, None]


class Outcomes(NamedTuple):
    predicted: Indices
    correct: Floats
    confidence: Floats
    nll: Floats

    @classmethod
    def of(cls, logits: Logits, predictions: Predictions) -> "Outcomes":
        p = predictions.probabilities
        predicted = answers(logits, p)
        rows, options = np.nonzero(logits.targets)
        losses = -logits.targets[rows, options] * np.log(np.maximum(p[rows, options], 1e-300))
        return cls(
            predicted,
            (predicted == logits.labels).astype(float),
            np.round(predictions.confidence, DECIMALS),
            np.bincount(rows, losses, len(p)).astype(float),
        )


def answers(logits: Logits, probabilities: Floats) -> Indices:
    """Each row's most probable option. A noul that rounds to one half is true, as in `predict`."""
    predicted = probabilities.argmax(1)
    if (noul := is_type(logits, "noul")).any():
        predicted[noul] = np.round(probabilities[noul, 1], DECIMALS) >= 0.5
    return predicted


def subset(logits: Logits, predictions: Predictions, rows: Any) -> tuple[Logits, Predictions]:
    table, (probabilities, *vectors) = logits.take(rows), (field[rows] for field in predictions)
    return table, Predictions(probabilities[:, : table.values.shape[1]], *vectors)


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
