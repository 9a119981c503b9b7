"""From another model's outputs, as they were found, to a table: scale, options and labels."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from laya_jax.datasets.frames import ClassName
from laya_jax.datasets.spelling import as_number, is_blank, spelling_key
from laya_jax.errors import DataError, argument, brief, warn
from laya_jax.logits.arrays import UNLABELLED, RowError, naming_rows, padded
from laya_jax.logits.outputs import Outputs
from laya_jax.logits.table import Logits
from laya_jax.prompt.questions import QUESTION_TYPES, Label
from laya_jax.prompt.states import plain_scalar

_LOGARITHMS = re.compile(r"\blog(its?| ?p| ?probs?)\b")
_SHARES = re.compile(r"\b(p|prob[as]?|probabilit(y|ies))\b")


def table_of(found: Outputs, options: Sequence[Label] | None, name: str) -> Logits:
    """`options` are the caller's, which order the file's own names or else replace them."""
    with naming_rows(name, found.location):
        given = None if options is None else list(map(plain_scalar, options))
        found = _in_one_order(dataclasses.replace(found, labels=_listed(found.labels)), given)
        values, are_logits = _scaled(found, name)
        build = Logits.from_logits if are_logits else Logits.from_probabilities
        return build(values, _named(found, name), options=found.options, **_about(found, name))


def _listed(labels: Any) -> list[Any] | None:
    """Plain values, with None for a blank."""
    if labels is None:
        return None
    if hasattr(labels, "__array__"):
        labels = np.asarray(labels)
        labels = (labels[:, 0] if labels.shape[1:] == (1,) else np.atleast_1d(labels)).tolist()
    if not hasattr(labels, "__len__"):
        raise DataError(f"give one label for each row, not {brief(labels)}")
    return [None if is_blank(label) else plain_scalar(label) for label in labels]


def _in_one_order(found: Outputs, given: list[Label] | None) -> Outputs:
    """Rows may name their options, each in an order of its own."""
    first = next((it for it in found.labels or () if it is not None), None)
    declared = found.options or (first.names if isinstance(first, ClassName) else None)
    if found.row_options or (isinstance(found.values, list) and _has_keys(found.values)):
        found = _keyed_by_name(found, given or declared)
        declared = found.options
    if not (given and declared):
        return dataclasses.replace(found, options=given or declared)
    names, wanted = list(map(str, declared)), list(map(str, given))
    if sorted(names) == sorted(wanted):
        table, _ = padded(found.values, 0, "outputs")
        if table.shape[1] == len(names):
            found = dataclasses.replace(found, values=table[:, list(map(names.index, wanted))])
    elif set(names) & set(wanted):
        raise DataError(f"its options are {brief(names)}, not {brief(wanted)}")
    return dataclasses.replace(found, options=given)


def _has_keys(values: list[Any]) -> bool:
    return any(isinstance(row, Mapping) for row in values)


def _keyed_by_name(found: Outputs, order: Sequence[Any] | None) -> Outputs:
    """Puts each row in `order`, if it has those names, and otherwise in the first row's."""
    names, values = [], []
    for row, value in enumerate(found.values):
        own = (
            list(value)
            if isinstance(value, Mapping)
            else found.row_options and found.row_options[row]
        )
        values.append(list(value.values()) if isinstance(value, Mapping) else value)
        names.append(list(map(str, own or ())))
    labels = found.labels if found.labels and len(found.labels) == len(values) else None
    is_keyed, varies = _has_keys(found.values), any(own != names[0] for own in names)
    if not (varies or is_keyed):
        return dataclasses.replace(found, options=names[0] or found.options)
    if not is_keyed:  # As in an exam, where an option is known by its place in its own row.
        placed = labels and [
            own.index(it) if isinstance(it, str) and it in own else it
            for own, it in zip(names, labels, strict=True)
        ]
        return dataclasses.replace(found, labels=placed or found.labels, options=None)
    common = list(map(str, order or ()))
    if sorted(common) != sorted(names[0]):
        common = sorted(names[0]) if varies else names[0]
        if varies and any(_is_index(it, common) for it in labels or ()):
            raise DataError(
                f"its rows order {brief(common)} differently, so a label's number could mean any; "
                f"give their order with {argument('options')}"
            )
    for row, own in enumerate(names):
        if sorted(own) != sorted(common):
            raise RowError(row, f"the options are {brief(common)}, not {brief(own)}")
        by_name = dict(zip(own, values[row], strict=True))
        values[row] = [by_name[option] for option in common]
    return dataclasses.replace(found, values=values, options=common)


def _scaled(found: Outputs, name: str) -> tuple[Any, bool]:
    """The outputs with a column for each option, and whether they are logits."""
    values, words = found.values, spelling_key(found.title)
    if isinstance(values, np.ndarray):
        is_single = values.ndim == 1 or values.shape[1:] == (1,)
    else:
        is_single = {*map(type, values)} == {float}
    table, _ = padded(np.reshape(values, (-1, 1)) if is_single else values, 0, "outputs")
    are_logits = bool(_LOGARITHMS.search(words))
    if not (are_logits or _SHARES.search(words)) and ((table < 0) | (table > 1)).any():
        warn(f"{name}: the outputs are taken for logits, since some lie outside 0 to 1")
        are_logits = True
    if not is_single:
        return values, are_logits
    if (table == table.round()).all():
        raise DataError("the outputs are whole numbers, and so answers, not probabilities")
    warn(f"{name}: each row's one output is taken for that of the second of two options")
    return np.hstack([np.zeros_like(table) if are_logits else 1 - table, table]), are_logits


def _named(found: Outputs, name: str) -> Any:
    """Under the columns p_1 to p_5 a 1 is that name, whether it is stored as text or not."""
    options, labels = found.options or (), found.labels or ()
    used = {it for it in labels if isinstance(it, Label)}
    indices = {it for it in used if _is_index(it, options)}
    if options and not indices:
        return found.labels and [str(it) if isinstance(it, Label) else it for it in labels]
    if not options and set(map(as_number, used)) == {-1, 1}:
        warn(
            f"{name}: -1 means no label; if it is a class, name the two with {argument('options')}"
        )
    if options and all(as_number(plain_scalar(it)) is None for it in options):
        warn(f"{name}: the labels are read as positions in {brief(list(options))}, from 0")
    return found.labels


def _is_index(label: Any, options: Sequence[Any]) -> bool:
    """Whether it is a number, or a bool, that names no option."""
    number = float(label) if isinstance(label, bool) else as_number(label)
    is_number = number not in (None, UNLABELLED)
    return is_number and spelling_key(label) not in map(spelling_key, options)


def _about(found: Outputs, name: str) -> dict[str, Any]:
    about = dict(found.about)
    states, kinds = about.pop("states", ()), about.pop("types", ())
    if any(state is not None for state in states):
        about["states"] = [(name, row) if it is None else it for row, it in enumerate(states)]
    # Many tables have a column called `type` for something else.
    if any(kind in QUESTION_TYPES for kind in kinds):
        about["types"] = [kind or "choice" for kind in kinds]
    return about
