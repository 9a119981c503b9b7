"""From labels as people write them to targets over a question's options."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from laya_jax.datasets.spelling import NUMBER, Scale, as_number, spelling_key
from laya_jax.errors import brief, nearest
from laya_jax.prompt.questions import Label, Question
from laya_jax.prompt.states import plain_scalar

Target = int | tuple[float, ...]  # An option's index, or a probability for each. Declared order.

_SIDES = (("false", "no", "n", "f", "0"), ("true", "yes", "y", "t", "1"))
_AMBIGUOUS = -1


class LabelReader:
    """Reads the labels of one question. A bad label raises `ValueError`."""

    def __init__(self, question: Question) -> None:
        self.question = question
        self._exact = {str(label): index for index, label in enumerate(question.labels)}
        self.scale, counts = Scale(question.legend), collections.Counter(question.legend)
        self._levels = {
            level: index for index, level in enumerate(question.legend) if counts[level] == 1
        }
        self._loose: dict[str, int] = {}
        for index, spellings in enumerate(_spellings(question)):
            for key in map(spelling_key, spellings):
                is_taken = self._loose.get(key, index) != index
                self._loose[key] = _AMBIGUOUS if is_taken else index

    def read(self, label: Any, *, by_level: bool = False) -> Target:
        """With `by_level`, a number means a level of the score's `scale`, and not a position."""
        if by_level and not isinstance(label, Mapping):
            return self._by_level(plain_scalar(label))
        if type(label) is str and label in self._exact:
            return self._exact[label]
        label = plain_scalar(label)
        if isinstance(label, Mapping):
            return self._distribution(label.get("probabilities", label), by_level)
        if not isinstance(label, Label):
            raise ValueError(f"a label must be one string, number or bool, not {brief(label)}")
        if self.question.type == "score" and (level := as_number(label)) is not None:
            return self._level(level)
        return self._option(label)

    def position(self, label: Any) -> int | None:
        """A choice's label as an index, if it is an integer within range."""
        number = as_number(plain_scalar(label))
        if self.question.type != "choice" or number is None or not number.is_integer():
            return None
        return int(number) if 0 <= number < len(self._exact) else None

    def has_numbers(self) -> bool:
        return any(map(NUMBER.fullmatch, self._loose))

    def _by_level(self, label: Any) -> Target:
        if isinstance(label, Label) and (position := self.scale.position_of(label)) is not None:
            return self._level(float(position))
        if as_number(label) is not None:
            raise ValueError(self.scale.refusal(label))
        return self.read(label)

    def _option(self, label: Label) -> int:
        index = self._exact.get(str(label), self._levels.get(str(label)))
        if index is None:
            index = self._loose.get(spelling_key(label))
        names = list(self.question.legend or self._exact)
        if index is None:
            near = nearest(label, names, cutoff=0)
            raise ValueError(
                f"{brief(label)} is none of {brief(names)}; the nearest option is {brief(near)}"
            )
        if index == _AMBIGUOUS:
            raise ValueError(
                f"{brief(label)} could mean several of {brief(names)}; spell it exactly"
            )
        return index

    def _level(self, level: float) -> Target:
        """A fraction is split between the levels on either side."""
        count = len(self.question.labels)
        if not 0 <= level <= count - 1:
            raise ValueError(f"a score runs from 0 to {count - 1}, so it cannot be {level:g}")
        if level.is_integer():
            return int(level)
        return tuple(max(0.0, 1 - abs(level - index)) for index in range(count))

    def _distribution(self, shares: Any, by_level: bool) -> Target:
        if not isinstance(shares, Mapping):
            raise ValueError(f"'probabilities' must be a dict by option, not {brief(shares)}")
        # As upstream has it, a noul's unstated side counts a half.
        weights = [0.5 * (self.question.type == "noul")] * len(self.question.labels)
        for label, share in shares.items():
            if share is None:  # Parquet gives every row the keys of all rows.
                continue
            number = as_number(plain_scalar(share))
            if number is None or not 0 <= number < math.inf:
                raise ValueError(f"the probability of {brief(label)} cannot be {brief(share)}")
            option = (
                self.read(label, by_level=True) if by_level else self._option(plain_scalar(label))
            )
            if not isinstance(option, int):
                raise ValueError(
                    f"{brief(label)} lies between two levels, so it has no probability"
                )
            weights[option] = number
        total = sum(weights)
        if not (shares and 0 < total < math.inf):
            raise ValueError(f"its probabilities {brief(shares)} give no option any weight")
        return tuple(weight / total for weight in weights)


def classes_of(labels: Iterable[Label]) -> dict[Label, list[Label]]:
    """The classes in a column, sorted: each one's most usual spelling, with all its spellings."""
    spellings = collections.defaultdict(list)
    tidied = (label.strip() if isinstance(label, str) else label for label in labels)
    for label, _ in collections.Counter(tidied).most_common():
        spellings[spelling_key(label)].append(label)
    ordered = sorted(spellings, key=lambda key: (as_number(key) or 0, key))
    return {spellings[key][0]: spellings[key] for key in ordered}


def _spellings(question: Question) -> Sequence[Sequence[Label]]:
    if question.type == "noul":  # Its sides may have names of their own.
        names = [option.partition(": ")[0] for option in question.options]
        return [(*side, name) for side, name in zip(_SIDES, names, strict=True)]
    return [(name,) for name in question.legend or question.labels]
