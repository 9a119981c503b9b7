"""How far one run's answers and probabilities are from another's. This needs no labels."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from laya_jax.errors import brief
from laya_jax.evaluation.pairing import Rows
from laya_jax.logits.column import Column
from laya_jax.logits.origin import QuestionKey
from laya_jax.prompt.questions import Label

_Kind = Literal["same", "renamed", "resized", "unmatched"]
_NOTES: dict[_Kind, str] = {
    "renamed": "the options of {ids} have other names in the two runs, and are matched by position",
    "resized": "an option of {ids} that one run lacks counts as having no probability there",
    "unmatched": "the changes leave out {rows:,} rows of {ids}, whose options cannot be matched",
}


class Changes(NamedTuple):
    """What differs between two runs' answers, whether for better or for worse.

    A row's change in probability is the largest absolute change among its options, as served.

    Attributes:
        n: The number of rows that were compared, with or without a label.
        changed: The rows whose answer is another option.
        share: `changed` over `n`.
        mean: The mean of the rows' changes in probability.
        largest: The largest of them.
    """

    n: int
    changed: int
    share: float
    mean: float
    largest: float


class _Match(NamedTuple):
    kind: _Kind
    places: tuple[int, ...] = ()  # Of each new option among the old, or after them if it is added.


def changes_between(old: Rows, new: Rows) -> tuple[Changes | None, list[str]]:
    """Of paired rows, with notes on how their options were matched. None if no row's can be."""
    matches = old.logits.questions.zip(new.logits.questions).map(lambda keys: _match(*keys))
    notes = list(_notes(old.logits.questions, matches))
    is_matched = matches.array(lambda it: it.kind != "unmatched", bool)
    if not is_matched.any():
        return None, notes
    if not is_matched.all():
        old, new, matches = old.take(is_matched), new.take(is_matched), matches.take(is_matched)

    before, after = old.predictions.probabilities, new.predictions.probabilities
    spare = max(before.shape[1], after.shape[1])  # A column for the padding, which is all zeros.
    places = matches.array(
        lambda it: (*it.places, *[spare] * after.shape[1])[: after.shape[1]], int
    )
    gaps = np.zeros((len(places), spare + 1))
    np.put_along_axis(gaps, places, after, axis=1)
    gaps[:, : before.shape[1]] -= before
    sizes = np.abs(gaps).max(1)

    old_answers, new_answers = (it.predictions.answers(it.logits.questions) for it in (old, new))
    count = len(sizes)
    changed = int((places[np.arange(count), new_answers] != old_answers).sum())
    return Changes(count, changed, changed / count, float(sizes.mean()), float(sizes.max())), notes


def _match(old: QuestionKey, new: QuestionKey) -> _Match:
    """By name where the names allow it, and by position where options were only renamed."""
    in_place = tuple(range(len(new.options)))
    if old.options == new.options:
        return _Match("same", in_place)
    before, after = ({_name(it): n for n, it in enumerate(key.options)} for key in (old, new))
    if (len(before), len(after)) != (len(old.options), len(new.options)):
        return _Match("unmatched")  # Another model's outputs may repeat a name.
    if before.keys() == after.keys():
        return _Match("same", tuple(before[name] for name in after))
    if len(before) == len(after):
        is_moved = any(before.get(name, place) != place for name, place in after.items())
        return _Match("unmatched") if is_moved else _Match("renamed", in_place)
    # A score's levels are named by number, so on a longer scale the same name is another level.
    is_nested = before.keys() < after.keys() or after.keys() < before.keys()
    if is_nested and old.type == new.type == "choice":
        union = {name: place for place, name in enumerate(before | after)}
        return _Match("resized", tuple(union[name] for name in after))
    return _Match("unmatched")


def _name(label: Label) -> str:
    """As a file spells it, so that 1 matches "1", and True a noul's "true"."""
    return str(label).lower() if isinstance(label, bool) else str(label)


def _notes(questions: Column[QuestionKey], matches: Column[_Match]) -> Iterator[str]:
    for kind, rows in matches.map(lambda it: it.kind).groups().items():
        if kind in _NOTES:
            ids = list(dict.fromkeys(key.id for key in questions.take(rows).values))
            named = "the question" if ids == [None] else brief(ids)
            yield _NOTES[kind].format(ids=named, rows=len(rows))
