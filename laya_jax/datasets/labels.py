"""From labels as people write them to targets over a question's options."""

import collections
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from laya_jax.errors import brief, nearest
from laya_jax.prompt.questions import Label, Question
from laya_jax.prompt.states import plain_scalar

Target = int | tuple[float, ...]  # An option's index, or a probability for each. Declared order.

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.ASCII)
_SIDES = (("false", "no", "n", "f", "0"), ("true", "yes", "y", "t", "1"))
_AMBIGUOUS = -1


class LabelReader:
    """Reads the labels of one question. A bad label raises `ValueError`."""

    def __init__(self, question: Question) -> None:
        self.question = question
        self._exact = {str(label): index for index, label in enumerate(question.labels)}
        self.ratings = _ratings(question.legend)
        self._loose: dict[str, int] = {}
        for index, spellings in enumerate(_spellings(question)):
            for key in map(spelling_key, spellings):
                is_taken = self._loose.get(key, index) != index
                self._loose[key] = _AMBIGUOUS if is_taken else index

    def read(self, label: Any, *, by_rating: bool = False) -> Target:
        """With `by_rating`, a score whose levels are numbers takes those, and not positions."""
        if by_rating and self.ratings and (rating := as_number(plain_scalar(label))) is not None:
            low, high = self.ratings[0], self.ratings[-1]
            if not low <= rating <= high:
                raise ValueError(
                    f"its levels run from {low:g} to {high:g}, so it cannot be {rating:g}"
                )
            return self._level(float(np.interp(rating, self.ratings, range(len(self.ratings)))))
        if type(label) is str and label in self._exact:
            return self._exact[label]
        label = plain_scalar(label)
        if isinstance(label, Mapping):
            return self._distribution(label.get("probabilities", label))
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
        return any(map(_NUMBER.fullmatch, self._loose))

    def _option(self, label: Label) -> int:
        index = self._exact.get(str(label))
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

    def _distribution(self, shares: Any) -> Target:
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
            weights[self._option(plain_scalar(label))] = number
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


def spelling_key(label: Label) -> str:
    """A label without the case, spacing and decimal zeros that people and spreadsheets vary."""
    text = unicodedata.normalize("NFKC", str(label)).casefold().replace("_", " ")
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", " ".join(text.split()))


def as_number(value: object) -> float | None:
    if isinstance(value, str):
        text = value.strip().lower()
        return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if isinstance(value, float) or value.bit_length() < 1000 else math.inf


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _ratings(legend: Sequence[str]) -> list[float]:
    """Levels such as 1 to 5, whose numbers are not their positions; otherwise none."""
    numbers = [number for number in map(as_number, legend) if number is not None]
    is_scale = len(numbers) == len(legend) and numbers == sorted(set(numbers))
    return numbers if is_scale and numbers != list(range(len(legend))) else []


def _spellings(question: Question) -> Sequence[Sequence[Label]]:
    if question.type == "noul":  # Its sides may have names of their own.
        names = [option.partition(": ")[0] for option in question.options]
        return [(*side, name) for side, name in zip(_SIDES, names, strict=True)]
    return [(name,) for name in question.legend or question.labels]
