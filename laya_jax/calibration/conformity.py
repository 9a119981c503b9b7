"""Which options a prediction set holds: those whose conformity reaches a floor."""

from typing import NamedTuple

import numpy as np

from laya_jax.logits.origin import QuestionKey
from laya_jax.metrics.bootstrap import Floats

Group = str | QuestionKey  # An option bucket or a question.

SCORES = ("lac", "aps", "raps")


class SetRule(NamedTuple):
    """Options whose conformity, from 0 to 1, is at least the floor are in the prediction set.

    Attributes:
        floors: One for all options, or one for each.
        score: With "lac", an option's conformity is its probability. With "aps", it is the mass of
            all options that are no more probable. With "raps", it is exp(that mass - 1 - penalty).
        penalty: For "raps", what each rank beyond the free ones adds to the penalty.
        free_ranks: How many ranks are free.
    """

    floors: tuple[float, ...]
    score: str = "lac"
    penalty: float = 0.0
    free_ranks: int = 1


def conformity(rule: SetRule, probabilities: Floats) -> Floats:
    """[N, K]. Equally probable options conform equally, so their order has no effect."""
    if rule.score == "lac":
        return probabilities
    order, width = probabilities.argsort(1), probabilities.shape[1]
    rising = np.take_along_axis(probabilities, order, 1)
    ends_tie = np.diff(rising, append=np.inf) > 0
    last = np.minimum.accumulate(np.where(ends_tie, np.arange(width), width)[:, ::-1], 1)[:, ::-1]
    scores = np.minimum(1, np.take_along_axis(rising.cumsum(1), last, 1))
    if rule.score == "raps":
        scores = np.exp(scores - 1 - rule.penalty * np.maximum(0, width - last - rule.free_ranks))
    return np.take_along_axis(scores, order.argsort(1), 1)


def bucket_of(group: Group) -> str:
    return group if isinstance(group, str) else group.bucket


def is_plain(rule: SetRule) -> bool:
    """Whether one least probability serves every row and option."""
    return rule.score == "lac" and len(rule.floors) == 1


def least_probabilities(rule: SetRule, probabilities: Floats) -> Floats:
    """[N, K], as `Predictions.set_floor` has them."""
    return np.where(conformity(rule, probabilities) >= rule.floors, 0.0, np.inf)
