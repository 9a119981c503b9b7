"""Labelled logits from a file: a saved table, or JSON Lines of any model's outputs."""

import os
import warnings
from pathlib import Path
from typing import Any

from laya_jax._util.files import StrPath, expanded, read_lines, starts_with
from laya_jax.datasets.readers import JSON_SUFFIXES
from laya_jax.datasets.records import read_records
from laya_jax.errors import DataError, InputTypeError, brief, warn
from laya_jax.logits.archive import MAGIC
from laya_jax.logits.arrays import UNLABELLED, naming_rows
from laya_jax.logits.table import Logits

_OUTPUTS = ("logits", "probs", "probabilities")
_SHAPE = 'such as {"logits": [1.2, -0.3], "gold": 0}'


def labelled_logits(source: Logits | StrPath) -> Logits:
    """The rows that have a label. Leaving any out is said in a warning."""
    if not isinstance(source, Logits | str | os.PathLike):
        raise InputTypeError(
            f"give Logits, such as report.logits, or a file of them, not {type(source).__name__}"
        )
    name = "the table" if isinstance(source, Logits) else str(source)
    table = source if isinstance(source, Logits) else _read(expanded(source), name)
    missing = table.labels == UNLABELLED
    if missing.all():
        raise DataError(f"{name} holds no labelled rows; `evaluate` gives logits with labels")
    if not missing.any():
        return table
    warn(f"{name}: left out {missing.sum():,} of {len(table):,} rows, which have no label")
    return table.take(~missing)


def holds_logits(path: Path) -> bool:
    """Whether a file is for `labelled_logits` rather than texts with labels."""
    if starts_with(path, MAGIC):
        return path.suffix.lower() not in (".xlsx", ".ods", ".zip")
    if not path.is_file() or path.suffix.lower() not in JSON_SUFFIXES:
        return False
    with warnings.catch_warnings(action="ignore"):
        _, first = next(read_records(read_lines(path), str(path), lists_are_states=False), ("", 0))
    return isinstance(first, dict) and any(isinstance(first.get(key), list) for key in _OUTPUTS)


def _read(path: Path, name: str) -> Logits:
    if starts_with(path, MAGIC) or path.suffix.lower() == ".npz":
        return Logits.load(path)
    if path.suffix.lower() in (".csv", ".tsv"):
        raise DataError(f"{name} is a table; give saved logits, or JSON Lines {_SHAPE}")
    locations, records, field = [], [], None
    for location, record in read_records(read_lines(path), name, lists_are_states=False):
        keys = record.keys() if isinstance(record, dict) else ()
        field = field or next((key for key in _OUTPUTS if key in keys), _OUTPUTS[0])
        if field not in keys or not ("gold" in keys or "label" in keys):
            raise DataError(
                f"{location}: expected {field!r} and 'gold', {_SHAPE}; got {brief(record)}"
            )
        locations.append(location)
        records.append(record)

    def each(*keys: str, default: Any = None) -> list[Any]:
        key = next((key for key in keys if any(key in record for record in records)), keys[0])
        return [record.get(key, default) for record in records]

    states, labels = each("state_id"), each("gold", "label")
    named = [(name, row) if state is None else state for row, state in enumerate(states)]
    build = Logits.from_logits if field == "logits" else Logits.from_probabilities
    with naming_rows(locations.__getitem__):
        return build(
            each(field or _OUTPUTS[0]),
            [UNLABELLED if label is None else label for label in labels],
            question_ids=each("question", "qid"),
            types=each("type", default="choice"),
            states=named if any(state is not None for state in states) else None,
            languages=each("language", "lang"),
            tags=each("tags"),
        )
