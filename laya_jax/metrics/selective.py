"""How the error falls as the less confident answers are set aside."""

import math
from collections.abc import Callable

import numpy as np

from laya_jax.logits.column import Indices
from laya_jax.metrics.bootstrap import (
    Estimate,
    Floats,
    Resampling,
    clipped,
    estimate,
    padded,
    rate_estimate,
    ratio,
)

_RESAMPLED_LEVELS = 200
_RARER_STATES, _MISSED_STATES = 10, 3


class Ranking:
    """Running counts of answers and of errors, from the most confident down. Ties go together."""

    def __init__(self, resampling: Resampling, confidence: Floats, correct: Floats) -> None:
        self._resampling, self._confidence, self._correct = resampling, confidence, correct
        self.n, self._states = resampling.sizes()
        levels, level = np.unique(-confidence, return_inverse=True)
        self._levels, counts = -levels, np.bincount(level, resampling.observed).astype(np.intp)
        errors = np.bincount(level, (1 - correct) * resampling.observed)
        self._exact = counts.cumsum()[None], errors.cumsum()[None]
        # Resamples use merged levels, and are then shifted by what the merging changed.
        size = min(len(counts), _RESAMPLED_LEVELS)
        if size < len(counts):
            level = ((counts.cumsum() - counts) * size // self.n).clip(max=size - 1)[level]
        self._resampled = tuple(resampling.sums(x, level, size).cumsum(1) for x in (1, 1 - correct))

    def aurc(self) -> Estimate:
        def area(accepted: Floats, errors: Floats) -> Floats:
            risks = errors / np.maximum(accepted, 1)
            return ratio((risks * np.diff(accepted, prepend=0)).sum(1), accepted[:, -1])

        return estimate(self._draws(area), self.n, self._states)

    def accuracy_at(self, coverage: float) -> Estimate:
        """Among the most confident `coverage` of the answers."""

        def cut(accepted: Floats) -> Indices:
            wanted = np.maximum(1, np.ceil(coverage * accepted[:, -1:]))
            return (accepted >= wanted).argmax(1)

        def accuracy(accepted: Floats, errors: Floats) -> Floats:
            at = np.arange(len(accepted)), cut(accepted)
            return 1 - ratio(errors[at], accepted[at])

        accepted = self._confidence >= self._levels[cut(self._exact[0])[0]]
        return rate_estimate(self._draws(accuracy), *self._resampling.sizes(accepted))

    def auroc(self) -> Estimate | None:
        """The chance that a right answer is more confident than a wrong one. A tie counts half."""

        def area(accepted: Floats, errors: Floats) -> Floats:
            right = accepted - errors
            above = right - np.diff(right, prepend=0) / 2
            return ratio((np.diff(errors, prepend=0) * above).sum(1), right[:, -1] * errors[:, -1])

        return self._of_both_kinds(area)

    def average_precision(self) -> Estimate | None:
        """Of flagging the errors, from the least confident up."""

        def area(accepted: Floats, errors: Floats) -> Floats:
            flagged, caught = _from_below(accepted), _from_below(errors)
            precision = caught / np.maximum(flagged, 1)
            return ratio((np.diff(errors, prepend=0) * precision).sum(1), errors[:, -1])

        return self._of_both_kinds(area)

    def false_alarms_at(self, recall: float) -> Estimate | None:
        """The share of right answers that are flagged when this share of the errors is."""

        def share(accepted: Floats, errors: Floats) -> Floats:
            is_enough = _from_below(errors) >= recall * errors[:, -1:] - 1e-9
            alarms = _from_below(accepted - errors)
            return ratio(np.where(is_enough, alarms, np.inf).min(1), alarms[:, 0])

        # The threshold rests on the few errors that are missed.
        return self._of_both_kinds(share, least=math.ceil(_MISSED_STATES / (1 - recall)))

    def _of_both_kinds(
        self, metric: Callable[..., Floats], least: int = _RARER_STATES
    ) -> Estimate | None:
        """For a metric whose precision is set by the rarer of right and wrong answers."""
        rarer = min(self._resampling.sizes(self._correct == kind)[1] for kind in (0, 1))
        if not rarer:
            return None
        found = estimate(self._draws(metric), self.n, max(rarer, least))
        if rarer >= least or not found.interval:
            return clipped(padded(found))
        caveat = f"it takes {least} states of each of the two kinds that it tells apart"
        return found._replace(interval=None, caveat=caveat)

    def _draws(self, metric: Callable[..., Floats]) -> Floats:
        draws = metric(*self._resampled)
        return np.clip(draws - draws[0] + metric(*self._exact), 0, 1)


def _from_below(running: Floats) -> Floats:
    """From counts down to each level, to counts up to it."""
    return running[:, -1:] - running + np.diff(running, prepend=0)
