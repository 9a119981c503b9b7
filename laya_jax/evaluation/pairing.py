"""Finding the rows that two runs share."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laya_jax.errors import DataError, brief
from laya_jax.logits.arrays import UNLABELLED
from laya_jax.logits.column import Column, Indices
from laya_jax.logits.predictions import Predictions
from laya_jax.logits.table import Logits
from laya_jax.metrics.outcomes import subset


class Rows(NamedTuple):
    """Rows of one run, with what was served for them."""

    logits: Logits
    predictions: Predictions

    def take(self, rows: Any) -> "Rows":
        return Rows(*subset(*self, rows))

    def labelled(self) -> "Rows":
        """Those that have a label, or are marked as out of scope."""
        is_kept = (self.logits.labels != UNLABELLED) | self.logits.out_of_scope
        return self if is_kept.all() else self.take(is_kept)


def paired(old: Rows, new: Rows) -> tuple[Rows, Rows]:
    """The rows that both have, in the old run's order. Repeats pair up in order."""
    old_keys, new_keys = _keys(old.logits, new.logits)
    order = np.argsort(new_keys, kind="stable")
    first, end = (np.searchsorted(new_keys[order], old_keys, side) for side in ("left", "right"))
    partners = first + _earlier_repeats(old_keys)
    is_shared = partners < end
    return old.take(is_shared), new.take(order[partners[is_shared]])


def pairs_by_text(old: Logits, new: Logits) -> bool:
    """Whether both know every row's text. If not, states pair up by their position."""
    return bool(old.state_digest.all() and new.state_digest.all())


def require_same_labels(old: Logits, new: Logits) -> None:
    """Options may be reordered or renamed between runs, but not both."""
    for row in np.flatnonzero(old.labels != new.labels).tolist():
        first, second = (
            "out of scope" if it.out_of_scope[row] else it.questions[row].options[it.labels[row]]
            for it in (old, new)
        )
        if first != second:
            raise DataError(
                f"state {old.state_index[row]}, question {brief(old.questions[row].id)} is "
                f"labelled {brief(first)} in one run and {brief(second)} in the other; compare "
                "runs on the same data"
            )


def _keys(old: Logits, new: Logits) -> list[NDArray[np.intp]]:
    """For each table, a number for each row that stands for its state and its question's id."""
    by_text = pairs_by_text(old, new)
    states = np.concatenate([it.state_digest if by_text else it.state_index for it in (old, new)])
    keys = np.unique(states, return_inverse=True)[1]
    ids = Column.concatenate([it.questions.map(lambda key: key.id) for it in (old, new)])
    if None not in ids.values:  # Another model's outputs may name no question.
        keys = keys * len(ids.values) + ids.codes
    return np.split(keys, [len(old)])


def _earlier_repeats(keys: NDArray[np.intp]) -> Indices:
    """For each key, how often it has occurred before."""
    order = np.argsort(keys, kind="stable")
    repeats = np.empty_like(order)
    repeats[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return repeats
