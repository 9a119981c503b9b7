"""Which of a record's fields hold its text and its labels, decided alike for every command."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from laya_jax._util.files import parse_json
from laya_jax.datasets import columns
from laya_jax.datasets.columns import (
    LABEL,
    TEXT,
    ColumnName,
    Field,
    chosen_field,
    column_key,
    nested,
    only_item,
)
from laya_jax.datasets.spelling import is_blank
from laya_jax.errors import DataError, argument, brief

_KEYED = ("expected", "gold")  # These may hold labels by question id. The later wins, as upstream.
_PARTS = ("question", "premise", "hypothesis", "context", "title", "subject")  # Of a text.


class NoLabelError(DataError):
    """A record has no field that could hold a label."""


class TextFields(NamedTuple):
    fields: tuple[Field, ...]  # Several make a dict state.
    warning: str | None = None

    def state(self, record: Mapping[Any, Any], location: str) -> Any:
        values = [_text(field, record, location) for field in self.fields]
        if len(values) == 1:
            return values[0]
        keys = [str(field.path[-1] if field.path else field.title) for field in self.fields]
        if len(set(keys)) < len(keys):
            keys = [f"{key}_{number}" for number, key in enumerate(keys, start=1)]
        return dict(zip(keys, values, strict=True))


def find_text(
    titles: Sequence[Any], chosen: Sequence[ColumnName], location: str, taken: Collection[Any] = ()
) -> TextFields:
    """`taken` are the titles that are known to hold something else."""
    if chosen:
        return TextFields(tuple(chosen_field(titles, it, "text_column", location) for it in chosen))
    if "state" in titles and "questions" in titles:  # Upstream's own form.
        return TextFields((Field("state"),))
    others = [title for title in titles if title not in taken]
    if (text := TEXT.among(others, location)) is None:
        raise DataError(
            f"{location}: found no 'text' among {brief(list(titles))}; name it, or give its "
            f"position, with {argument('text_column')}"
        )
    known = {
        "id",
        "idx",
        "index",
        "state",
        *LABEL.names,
        *columns.LANGUAGE.names,
        *columns.TAGS.names,
    }
    unused = [title for title in others if column_key(title) not in known]
    may_be_status = column_key(text) == "state" and not any(it in titles for it in _KEYED)
    may_be_part = column_key(text) != "text" and any(column_key(it) in _PARTS for it in unused)
    if unused and (may_be_status or may_be_part):
        warning = f"the text is read from {text!r}, not {brief(unused)}"
        return TextFields((Field(text),), f"{warning}; see {argument('text_column')}")
    return TextFields((Field(text),))


class ColumnRoles(NamedTuple):
    text: TextFields
    label: Field | None
    by_question: dict[str, Any]
    keyed: Sequence[str]
    language: Any
    tags: Any

    @property
    def is_keyed(self) -> bool:
        return bool(self.keyed) and not self.by_question and self.text.fields == (Field("state"),)

    def labels(self, record: Mapping[Any, Any], location: str) -> dict[str, Any]:
        """By question id, or under "" if the record does not say which."""
        labels = {name: record[title] for name, title in self.by_question.items()}
        for title in self.keyed:
            value = nested(record[title], location)
            if isinstance(value, Mapping):
                labels |= {str(name): item for name, item in value.items() if item is not None}
            elif not (is_blank(value) or self.label or self.by_question):
                labels[""] = value
        if self.label and not labels:
            labels[""] = self.label.of(record, location)
        return {name: only_item(label) for name, label in labels.items()}


def find_roles(
    titles: list[Any],
    ids: list[str],
    text_columns: Sequence[ColumnName],
    label_column: ColumnName | None,
    location: str,
) -> ColumnRoles:
    """`ids` are those of the record's questions, if it has any."""
    keyed, label, by_question = [title for title in _KEYED if title in titles], None, {}
    texts = find_text(titles, text_columns, location) if text_columns else TextFields(())
    free = [title for title in titles if Field(title) not in texts.fields]
    if label_column is not None:
        if len(ids) > 1:
            raise DataError(
                f"{argument('label_column')} is for one question, and there are {brief(ids)}"
            )
        keyed, label = [], chosen_field(titles, label_column, "label_column", location)
        if label in texts.fields:
            raise DataError(f"{location}: {brief(str(label))} cannot be both text and label")
    elif not (keyed and "questions" in free):
        named = {name: columns.titled(free, name, location) for name in ids}
        by_question = {name: title for name, title in named.items() if title is not None}
        if not by_question and len(ids) <= 1 and (found := LABEL.among(free, location)):
            label = Field(found)

    taken = [*by_question.values(), *([label.title] if label else ())]
    texts = find_text(titles, text_columns, location, taken)
    if not (label or by_question or (keyed and ids)):
        fix = "name columns as questions"
        fix = fix if len(ids) > 1 else f"name it with {argument('label_column')}"
        wanted = [*ids, "label"] if len(ids) == 1 else ids or "label"
        raise NoLabelError(f"{location}: found no {brief(wanted)} among {brief(titles)}; {fix}")
    others = [title for title in free if title not in taken]
    language, tags = (role.among(others, location) for role in (columns.LANGUAGE, columns.TAGS))
    return ColumnRoles(texts, label, by_question, keyed, language, tags)


def _text(field: Field, record: Mapping[Any, Any], location: str) -> Any:
    value = field.of(record, location)
    if value is None or (isinstance(value, float) and value != value):
        raise DataError(f"{location}: the text is None or missing, in {brief(str(field))}")
    if field != Field("state"):  # There a list of any length is a conversation.
        return only if isinstance(only := only_item(value), str) else value
    # Whoever stored the questions as JSON text did the same with the state.
    asked = record.get("questions")
    if isinstance(asked, str) and isinstance(value, str) and value[:1] in ('"', "{", "["):
        with contextlib.suppress(DataError):
            return parse_json(value, location)
    return value
