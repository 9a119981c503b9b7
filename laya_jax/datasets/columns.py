"""Finding the columns or fields that hold the text, the labels and the rest."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from laya_jax._util.files import parse_json
from laya_jax.datasets.spelling import is_blank
from laya_jax.errors import DataError, argument, brief


class Role(NamedTuple):
    what: str  # Also the name that wins when several are present.
    names: tuple[str, ...]

    def keys(self, chosen: str | None) -> tuple[str, ...]:
        return self.names if chosen is None else (column_key(chosen),)

    def among(self, titles: Iterable[str], location: str, chosen: str | None = None) -> str | None:
        """The title asked for, else the role's own name, else the only likely one."""
        found = [title for title in titles if column_key(title) in self.keys(chosen)]
        keys = [column_key(title) for title in found]
        # `state` is Laya's word for the text, and also many a table's for a status or a region.
        if keys.count(self.what) == 1 and "state" not in keys:
            return found[keys.index(self.what)]
        if len(found) > 1:
            can_choose = len(set(keys)) > 1 and self.what in ("text", "label")
            fix = f"choose with {argument(f'{self.what}_column')}" if can_choose else "rename one"
            raise DataError(f"{location}: the {self.what} could be in any of {found}; {fix}")
        return found[0] if found else None


TEXT = Role(
    "text",
    (
        *("state", "text", "message", "utterance", "sentence", "query"),
        *("body", "content", "review", "comment"),
    ),
)
LABEL = Role(
    "label",
    ("label", "labels", "category", "intent", "class", "target", "expected", "gold", "sentiment"),
)
LANGUAGE = Role("language", ("language", "lang", "locale"))
TAGS = Role("tags", ("tags", "tag"))


def column_key(name: object) -> str:
    """A column's name without the case and spacing that people vary."""
    return re.sub(r"[\s_-]+", " ", str(name)).strip().casefold()


class ColumnRoles(NamedTuple):
    """Which of a record's fields holds what."""

    text: str
    label: str | None
    by_question: dict[str, str]
    keyed: Sequence[str]  # Those that may hold labels by question id. The later wins, as upstream.
    language: str | None
    tags: str | None
    is_label_chosen: bool
    warning: str | None

    @property
    def is_keyed(self) -> bool:
        return bool(self.keyed) and not self.by_question and self.text == "state"

    def labels(self, record: Mapping[str, Any], location: str) -> dict[str, Any]:
        """By question id, or under "" if the record does not say which."""
        labels = {name: record[field] for name, field in self.by_question.items()}
        if self.is_label_chosen:
            return {"": record[self.label or ""]}
        for field in self.keyed:
            value = nested(record[field], location)
            if isinstance(value, Mapping):
                labels |= {str(name): item for name, item in value.items() if item is not None}
            elif not (is_blank(value) or self.label or self.by_question):
                labels[""] = value
        return labels or ({"": record[self.label]} if self.label else {})


def find_roles(
    fields: list[str],
    ids: list[str],
    text_column: str | None,
    label_column: str | None,
    location: str,
) -> ColumnRoles:
    """`ids` are those of the record's questions, if it has any."""
    named = {name: LABEL.among(fields, location, name) for name in ids}
    by_question = {name: field for name, field in named.items() if field is not None}
    keyed = [field for field in ("expected", "gold") if field in fields]
    is_keyed = keyed and "questions" in fields
    label = None
    if label_column is not None:
        if len(ids) > 1:
            raise DataError(
                f"{argument('label_column')} is for one question, and there are {brief(ids)}"
            )
        by_question, label = {}, LABEL.among(fields, location, label_column)
    elif is_keyed:
        by_question = {}
    elif not by_question and len(ids) <= 1:
        label = LABEL.among(fields, location)

    others = [field for field in fields if field != label and field not in by_question.values()]
    text = "state" if is_keyed and "state" in others and not text_column else None
    text = text or TEXT.among(others, location, text_column)
    if text is None:
        raise DataError(
            f"{location}: found no {brief(text_column or 'text')} among {brief(fields)}; "
            f"name it with {argument('text_column')}"
        )
    if not (label or by_question or (keyed and ids)):
        fix = (
            f"name it with {argument('label_column')}"
            if len(ids) <= 1
            else "name columns as questions"
        )
        wanted = label_column or ([*ids, "label"] if len(ids) == 1 else ids or "label")
        raise DataError(f"{location}: found no {brief(wanted)} among {brief(fields)}; {fix}")
    language, tags = (role.among(others, location) for role in (LANGUAGE, TAGS))
    unused = [field for field in others if field not in (text, language, tags, *keyed, "id")]
    warning = None
    if column_key(text) == "state" and unused and not (keyed or text_column):
        warning = (
            f"the text is read from {text!r}, not {brief(unused)}; see {argument('text_column')}"
        )
    return ColumnRoles(
        text, label, by_question, keyed, language, tags, label_column is not None, warning
    )


def nested(value: Any, location: str) -> Any:
    """Tables and Parquet files hold objects as JSON text."""
    is_json = isinstance(value, str) and value.lstrip().startswith('{"')
    return parse_json(value, f"{location}, in a cell") if is_json else value
