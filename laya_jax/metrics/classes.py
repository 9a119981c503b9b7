"""Options as classes that recur across rows: macro-F1, confusions and the majority's answer."""

from typing import NamedTuple

import numpy as np

from laya_jax.logits.column import Column, Rows
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Array, Estimate, Resampling, estimate, ratio

_MOST_CONFUSIONS, _MOST_CONFUSED_CLASSES = 20, 256
_LEAST_ROWS_AMONG_MANY, _MOST_FAMILIES = 20, 200


class Confusion(NamedTuple):
    labels: list[str]
    counts: list[list[int]]  # [true, predicted]

    def commonest(self, count: int) -> list[tuple[str, str, int]]:
        """The most frequent mistakes: the label, the answer given, and how often."""
        wrong = np.array(self.counts) * (1 - np.eye(len(self.labels), dtype=int))
        cells = np.unravel_index(np.argsort(-wrong, axis=None, kind="stable")[:count], wrong.shape)
        return [
            (self.labels[true], self.labels[given], int(wrong[true, given]))
            for true, given in zip(*cells, strict=True)
            if wrong[true, given]
        ]


class Classes:
    """A class is a question's option, by name.

    Where each row has options or an id of its own, as in an exam, a class is a position instead.
    """

    def __init__(self, logits: Logits) -> None:
        questions, self._logits = logits.questions, logits
        numbers: dict[tuple[str, str], int] = {}
        self._table = np.zeros((len(questions.values), logits.values.shape[1]), np.intp)
        groups = questions.map(lambda key: key[:2]).groups()
        sizes = sorted(map(len, groups.values()), reverse=True)
        # Among many ids, a rare one's majority would be little more than its own label.
        least = _LEAST_ROWS_AMONG_MANY if len(sizes) > _MOST_CONFUSIONS else min(2, len(sizes))
        least = max(least, sizes[_MOST_FAMILIES] + 1) if len(sizes) > _MOST_FAMILIES else least
        for (name, kind), rows in groups.items():
            codes = np.unique(questions.codes[rows])
            is_lone = len(rows) < least
            by_name = not is_lone and (len(codes) == 1 or self._labels_recur(rows))
            family = kind if is_lone or name is None else str(name)
            for code in codes:
                for index, option in enumerate(questions.values[code].options):
                    key = family, str(option) if by_name else f"option {index + 1}"
                    self._table[code, index] = numbers.setdefault(key, len(numbers))
        self._names = [name for _, name in numbers]
        self._families = Column.of(family for family, _ in numbers)
        self._true = self._of(logits.labels)

    def macro_f1(self, sample: Resampling, predicted: Rows) -> Estimate:
        """Over the classes that occur or are answered, then averaged over the questions."""
        used, (true, given) = _renumbered(self._true, self._of(predicted))
        hits = sample.sums(true == given, true, len(used))
        sizes = sample.sums(1, true, len(used)) + sample.sums(1, given, len(used))
        scores = np.nan_to_num(ratio(2 * hits, sizes))
        means = np.array(
            [
                ratio(scores[:, members].sum(1), (sizes[:, members] > 0).sum(1))
                for members in self._families.take(used).groups().values()
            ]
        )
        draws = ratio(np.nansum(means, 0), np.isfinite(means).sum(0))
        # A resample has fewer distinct rows for each class, which lowers F1. Take that shift out.
        if len(draws) > 1:
            draws[1:] = np.clip(draws[1:] + draws[0] - np.nanmean(draws[1:]), 0, 1)
        return estimate(draws, len(true))

    def frequencies(self) -> Array:
        """[N, K]: how often each of a row's options is the label, as probabilities."""
        logits = self._logits
        rows, options = np.nonzero(logits.targets)
        classes = self._table[logits.questions.codes[rows], options]
        counts = np.bincount(classes, logits.targets[rows, options], len(self._names))
        shares = counts[self._table][logits.questions.codes] * np.isfinite(logits.values)
        return shares / shares.sum(1, keepdims=True)

    def confusions(self, predicted: Rows) -> dict[str, Confusion]:
        given, found = self._of(predicted), {}
        members_of = self._families.groups()
        largest = sorted(self._families.take(self._true).groups().items(), key=lambda g: -len(g[1]))
        for family, rows in largest[:_MOST_CONFUSIONS]:
            members = members_of[family]
            if len(members) <= _MOST_CONFUSED_CLASSES:
                counts = np.zeros((len(members), len(members)), int)
                np.add.at(
                    counts, tuple(np.searchsorted(members, [self._true[rows], given[rows]])), 1
                )
                found[family] = Confusion([self._names[n] for n in members], counts.tolist())
        return found

    def _of(self, options: Rows) -> Rows:
        return self._table[self._logits.questions.codes, options]

    def _labels_recur(self, rows: Rows) -> bool:
        questions, labels = self._logits.questions, self._logits.labels
        return 2 * len({questions[row].options[labels[row]] for row in rows}) <= len(rows)


def _renumbered(*classes: Rows) -> tuple[Rows, Rows]:
    used, numbers = np.unique(np.concatenate(classes), return_inverse=True)
    return used, numbers.reshape(len(classes), -1)
