"""From `class_weights` to a weight for each training row."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from laya_jax.datasets.labels import LabelReader
from laya_jax.errors import ArgumentError, argument, brief, suggestion
from laya_jax.logits.origin import QuestionKey
from laya_jax.prompt.questions import Question
from laya_jax.training.batches import Item
from laya_jax.training.config import ClassWeights

ByQuestion = dict[QuestionKey, np.ndarray]  # A number for each option, in declared order.


def row_weights(items: Sequence[Item], given: ClassWeights) -> np.ndarray:
    """The weight of each row's label, or for a soft target the mean under its shares.

    It comes from the row's own target, so that shuffling, sampling and smoothing do not move it.
    """
    if given is None:
        return np.ones(len(items), np.float32)
    keys = [QuestionKey.of(item.question) for item in items]
    if isinstance(given, str):
        classes = _balanced(keys, items)
    else:
        classes = _named({key: it.question for key, it in zip(keys, items, strict=True)}, given)
    weights = [classes[key] @ item.shares for key, item in zip(keys, items, strict=True)]
    if not any(weights):
        raise ArgumentError(f"{argument('class_weights')} gives every training row a weight of 0")
    return np.array(weights, np.float32)


def _balanced(keys: Sequence[QuestionKey], items: Sequence[Item]) -> ByQuestion:
    """Within a question, the labels that occur count equally, and the mean row weighs 1."""
    counts: dict[QuestionKey, Any] = {}
    for key, item in zip(keys, items, strict=True):
        counts[key] = counts.get(key, 0) + item.shares
    return {
        key: count.sum() / (np.count_nonzero(count) * np.where(count > 0, count, np.inf))
        for key, count in counts.items()
    }


def _named(questions: Mapping[QuestionKey, Question], given: Mapping[str, Any]) -> ByQuestion:
    classes = {key: np.ones(len(key.options)) for key in questions}
    readers = {key: LabelReader(question) for key, question in questions.items()}
    # What is said of one question comes last, so that it overrules what is said of all.
    for name, value in sorted(given.items(), key=lambda entry: isinstance(entry[1], Mapping)):
        if not isinstance(value, Mapping):
            _assign(classes, readers, name, value)
            continue
        own = {key: reader for key, reader in readers.items() if str(key.id) == name}
        if not own:
            ids = list(dict.fromkeys(str(key.id) for key in questions))
            raise ArgumentError(
                f"{argument('class_weights')} names the question {name!r}, which is none of "
                f"{brief(ids)}{suggestion(name, ids)}"
            )
        for label, weight in value.items():
            _assign(classes, own, label, weight)
    return classes


def _assign(
    classes: ByQuestion, readers: Mapping[QuestionKey, LabelReader], label: str, weight: float
) -> None:
    found = {key: _option(reader, label) for key, reader in readers.items()}
    if all(option is None for option in found.values()):
        asked = [reader.question for reader in readers.values()]
        known = list(dict.fromkeys(str(name) for it in asked for name in it.legend or it.labels))
        raise ArgumentError(
            f"{argument('class_weights')} names the label {label!r}, which is none of "
            f"{brief(known)}{suggestion(label, known)}"
        )
    for key, option in found.items():
        if option is not None:
            classes[key][option] = weight


def _option(reader: LabelReader, label: str) -> int | None:
    if label in reader.question.legend:  # A level's own name comes before a position.
        return reader.question.legend.index(label)
    with contextlib.suppress(ValueError):
        if isinstance(option := reader.read(label), int):
            return option
    return None
