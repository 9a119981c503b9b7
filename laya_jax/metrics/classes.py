"""Options as classes that recur across rows: macro-F1, confusions and the majority's answer."""

from typing import NamedTuple

import numpy as np

from laya_jax.logits.column import Column, Indices
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Estimate, Floats, Resampling, clipped, estimate, ratio

_MAX_CONFUSIONS, _MAX_CONFUSED_CLASSES = 20, 256
_MIN_ROWS_AMONG_MANY, _MAX_FAMILIES = 20, 200
# Macro-F1 has no interval if classes with fewer states make up more of its average.
_MIN_CLASS_STATES, _MAX_RARE_WEIGHT = 5, 0.05


class Confusion(NamedTuple):
    """A confusion matrix.

    Attributes:
        labels: The classes' names.
        counts: The number of rows, indexed by the true class and then by the answer.
    """

    labels: list[str]
    counts: list[list[int]]

    def commonest(self, count: int) -> list[tuple[str, str, int]]:
        """List the most frequent mistakes.

        Args:
            count: How many to list, at most.

        Returns:
            For each, the label, the answer given, and how often.
        """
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
        least = _MIN_ROWS_AMONG_MANY if len(sizes) > _MAX_CONFUSIONS else min(2, len(sizes))
        least = max(least, sizes[_MAX_FAMILIES] + 1) if len(sizes) > _MAX_FAMILIES else least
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
        self._true = self.of(logits, logits.labels)

    def macro_f1(self, logits: Logits, predicted: Indices, resampling: Resampling) -> Estimate:
        """Over the classes that occur or are answered, then averaged over the questions."""
        codes = logits.questions.codes
        used, (true, given) = _renumbered(*self._table[codes, [logits.labels, predicted]])
        hits = resampling.sums(true == given, true, len(used))
        sizes = resampling.sums(1, true, len(used)) + resampling.sums(1, given, len(used))
        scores = np.nan_to_num(ratio(2 * hits, sizes))
        means = np.array(
            [
                ratio(scores[:, members].sum(1), (sizes[:, members] > 0).sum(1))
                for members in self._families.take(used).groups().values()
            ]
        )
        draws = ratio(np.nansum(means, 0), np.isfinite(means).sum(0))
        found = estimate(draws, *resampling.sizes())
        if not found.interval:
            return found
        # No resample gives a hit to a class that has none, though it might have had two.
        unhit = np.zeros(len(self._names))
        unhit[used] = (hits[0] == 0) * 4 / (sizes[0] + 2)
        return self._debiased(found, resampling, used[true], unhit)

    def frequencies(self) -> Floats:
        """[N, K]: how often each of a row's options is the label, as probabilities."""
        logits = self._logits
        rows, options = np.nonzero(logits.targets)
        classes = self._table[logits.questions.codes[rows], options]
        counts = np.bincount(classes, logits.targets[rows, options], len(self._names))
        shares = counts[self._table][logits.questions.codes] * np.isfinite(logits.values)
        return shares / shares.sum(1, keepdims=True)

    def confusions(self, predicted: Indices) -> dict[str, Confusion]:
        given, found = self.of(self._logits, predicted), {}
        for family, named in self.listed().items():
            members = list(named.values())
            rows = np.isin(self._true, members)
            counts = np.zeros((len(members), len(members)), int)
            np.add.at(counts, tuple(np.searchsorted(members, [self._true[rows], given[rows]])), 1)
            found[family] = Confusion(list(named), counts.tolist())
        return found

    def listed(self) -> dict[str, dict[str, int]]:
        """For the most asked questions, each class's number by the name to show."""
        members = self._families.groups()
        largest = sorted(self._families.take(self._true).groups().items(), key=lambda g: -len(g[1]))
        return {
            family: dict(
                zip(self._shown(members[family], rows), members[family].tolist(), strict=True)
            )
            for family, rows in largest[:_MAX_CONFUSIONS]
            if len(members[family]) <= _MAX_CONFUSED_CLASSES
        }

    def of(self, logits: Logits, options: Indices) -> Indices:
        """The class of one option in each row."""
        return self._table[logits.questions.codes, options]

    def of_each_option(self, logits: Logits) -> Indices:
        """[N, K], with -1 for padding."""
        return np.where(np.isfinite(logits.values), self._table[logits.questions.codes], -1)

    def _shown(self, members: Indices, rows: Indices) -> list[str]:
        """A score's levels are shown in words, if all its rows agree on those."""
        names = [self._names[number] for number in members]
        asked = self._logits.questions.zip(self._logits.wordings).take(rows).values
        levels = {wording and key.type == "score" and wording.levels for key, wording in asked}
        words = levels.pop() if len(levels) == 1 else None
        return list(words) if words and len(set(words)) == len(names) else names

    def _debiased(
        self, f1: Estimate, resampling: Resampling, true: Indices, unhit: Floats
    ) -> Estimate:
        """Few rows in a class lower F1. Resampling shows by how much, unless they are very few."""
        size, families = len(self._names), self._families
        labelled = np.unique((resampling.state * size + true)[resampling.observed]) % size
        states = np.bincount(labelled, minlength=size)
        weights = 1 / (np.bincount(families.codes)[families.codes] * len(families.values))
        is_rare = states < _MIN_CLASS_STATES
        if weights[is_rare].sum() > _MAX_RARE_WEIGHT:
            caveat = (
                f"some options are the label of under {_MIN_CLASS_STATES} states, which biases it "
                "by an amount that these rows cannot show"
            )
            return f1._replace(interval=None, caveat=caveat)
        noise = f1.draws[1:] - np.nanmean(f1.draws[1:])
        bias = max(0.0, f1.value - np.nanmean(f1.draws[1:]))
        # A small class may never have been answered rightly, or wrongly, by chance alone.
        unseen = (weights / np.maximum(states, _MIN_CLASS_STATES)).max() / 2
        errors = -noise - bias - unseen - (weights * unhit).max(), -noise + unseen
        return clipped(estimate(f1.draws, f1.n, f1.states, errors))

    def _labels_recur(self, rows: Indices) -> bool:
        questions, labels = self._logits.questions, self._logits.labels
        return 2 * len({questions[row].options[labels[row]] for row in rows}) <= len(rows)


def _renumbered(*classes: Indices) -> tuple[Indices, Indices]:
    used, numbers = np.unique(np.concatenate(classes), return_inverse=True)
    return used, numbers.reshape(len(classes), -1)
