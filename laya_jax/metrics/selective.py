"""How the error falls as the less confident answers are set aside."""

from collections.abc import Callable

import numpy as np

from laya_jax.logits.column import Indices
from laya_jax.metrics.bootstrap import (
    Estimate,
    Floats,
    Resampling,
    estimate,
    rate_estimate,
    ratio,
)

_RESAMPLED_LEVELS = 200


class Ranking:
    """Running counts of answers and of errors, from the most confident down. Ties go together."""

    def __init__(self, resampling: Resampling, confidence: Floats, correct: Floats) -> None:
        self._resampling, self._confidence = resampling, confidence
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

    def _draws(self, metric: Callable[..., Floats]) -> Floats:
        draws = metric(*self._resampled)
        return np.clip(draws - draws[0] + metric(*self._exact), 0, 1)
