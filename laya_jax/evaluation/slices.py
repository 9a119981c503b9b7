"""The subsets of a table that a report gives figures for."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from laya_jax.logits.column import Column, Indices
from laya_jax.logits.table import Logits

MAX_SLICES = 100  # In each dimension, the largest.
_FEW_VALUES = 20


def slices_of(logits: Logits) -> dict[str, dict[str, Indices]]:
    """For each dimension, each value's rows, largest first. The first names are upstream's."""
    return {
        "qid": _groups(logits.questions, lambda key: [key.id]),
        "type": _groups(logits.questions, lambda key: [key.type]),
        "language": _groups(logits.languages, lambda language: [language]),
        "tag": _groups(logits.tags, lambda tags: tags),
        "model": _groups(logits.sources, lambda source: [source.name]),
        **{
            name: _groups(column, lambda value: ["(blank)" if value is None else value])
            for name, column in logits.columns.items()
            if len(column.values) <= max(_FEW_VALUES, logits.states.max() / 2)  # Not ids or prose.
        },
    }


def title_of(dimension: str) -> str:
    return "question" if dimension == "qid" else dimension


def _groups(column: Column[Any], names_of: Callable[[Any], Iterable[object]]) -> dict[str, Indices]:
    parts = collections.defaultdict(list)
    for value, rows in column.groups().items():
        for name in names_of(value):
            if name is not None:
                parts[str(name)].append(rows)
    groups = {name: np.sort(np.concatenate(rows)) for name, rows in parts.items()}
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))
