"""The one reader of labelled data. Every label is checked before any is used."""

import collections
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from laya_jax._util.files import StrPath
from laya_jax.datasets import columns
from laya_jax.datasets.columns import ColumnRoles, find_roles, nested
from laya_jax.datasets.examples import Dataset, Example
from laya_jax.datasets.inputs import read_questions
from laya_jax.datasets.labels import LabelReader, Target, classes_of
from laya_jax.datasets.readers import Data, name_of, open_records
from laya_jax.datasets.spelling import LabelForm, Scale, as_number, form_of, is_blank
from laya_jax.errors import (
    DataError,
    LayaError,
    QuestionError,
    argument,
    brief,
    nearest,
    suggestion,
    warn,
)
from laya_jax.prompt.questions import Label, Questions, parse_questions
from laya_jax.prompt.states import State, parse_state, plain_scalar

LABEL_QUESTION, LABEL_INSTRUCTIONS = "label", "Which label fits the text best?"
_MAX_CHECKED_FOR_TYPOS = 50
_ScaleKey = tuple[str, tuple[str, ...], LabelForm]  # With a score's id and levels.


def read_dataset(
    data: Dataset | Data,
    questions: Questions | StrPath | None = None,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
) -> Dataset:
    """Read labelled data, and check every label.

    Args:
        data: A CSV, TSV, JSON or Parquet file, a data frame, or an iterable of dicts.
        questions: For rows that bring none: a dict, or a JSON file. Each question's labels are in
            the column of its name. Without it, the label column becomes one choice question.
        text_column: The text's column, if it has an unusual name.
        label_column: The label's column, likewise.

    Returns:
        The examples, for `evaluate` or `train`.

    Raises:
        DataError: If a column is missing or a row is bad. The message gives the line.

    Example:
        >>> rows = [{"text": "Great!", "label": "good"}, {"text": "Awful.", "label": "bad"}]
        >>> laya_jax.read_dataset(rows).questions["label"]["criteria"]
        ['bad', 'good']
    """
    if isinstance(data, Dataset):
        return data
    if isinstance(questions, str | os.PathLike):
        questions = read_questions(questions)
    name = name_of(data)
    reader = _Reader(questions, text_column, label_column)
    rows = (reader.row(*item) for item in open_records(data, columns.TEXT.keys(text_column)))
    # A row without questions, or with numbers for levels, waits until all the labels are known.
    read = [reader.example(row) if row.asked and not row.asked.scales else row for row in rows]
    if not read:
        raise DataError(f"{name} holds no examples")
    waiting = [row for row in read if isinstance(row, _Record)]
    reader.settle_scales(waiting)
    if unasked := [row for row in waiting if not row.asked]:
        reader.ask_for_the_label(unasked, name)
    examples = [reader.example(row) if isinstance(row, _Record) else row for row in read]
    if blank := sum(not example.state.text.strip() for example in examples):
        reader.warnings[f"{blank:,} of the texts are empty"] = None
    notes = tuple(reader.notes())
    for note in notes:
        warn(f"{name}: {note}")
    only, *others = reader.in_use.values()
    return Dataset(name, examples, None if others else only.given, notes)


class _Record(NamedTuple):
    location: str
    record: Mapping[str, Any]
    roles: ColumnRoles
    asked: "_QuestionSet | None"
    labels: dict[str, Any]


class _QuestionSet:
    def __init__(self, questions: Any) -> None:
        self.given, self.questions = questions, parse_questions(questions)
        self.readers = {str(question.id): LabelReader(question) for question in self.questions}
        if len(self.readers) < len(self.questions):
            raise QuestionError(
                f"two of the ids {brief(list(questions))} are written alike, so a label could be "
                "for either"
            )
        self.scales = {name: it for name, it in self.readers.items() if it.scale.is_ambiguous}


class _Reader:
    def __init__(
        self, questions: object, text_column: str | None, label_column: str | None
    ) -> None:
        self._shared = None if questions is None else _QuestionSet(questions)
        self._chosen_columns = text_column, label_column
        self._roles: dict[tuple[Any, ...], ColumnRoles] = {}
        self._asked: dict[str, _QuestionSet] = {}
        self._blanks: collections.Counter[str] = collections.Counter()
        self._by_position: dict[str, bool] = {}
        self._by_level: dict[_ScaleKey, bool] = {}
        self.warnings: dict[str, None] = {}
        self.in_use: dict[int, _QuestionSet] = {}

    def row(self, location: str, record: Any) -> _Record:
        if not isinstance(record, dict | Mapping):
            raise DataError(
                f"{location}: expected an object with a text and a label: {brief(record)}"
            )
        asked = self._shared
        if "questions" in record and not is_blank(own := nested(record["questions"], location)):
            if (key := repr(own)) not in self._asked:
                try:
                    self._asked[key] = _QuestionSet(own)
                except LayaError as error:
                    raise DataError(f"{location}: {error}") from None
            asked = self._asked[key]
        shape = (*record, None, *(asked.readers if asked else ()))
        if shape not in self._roles:
            ids = list(asked.readers) if asked else []
            self._roles[shape] = find_roles(list(record), ids, *self._chosen_columns, location)
            if warning := self._roles[shape].warning:
                self.warnings[warning] = None
        roles = self._roles[shape]
        return _Record(location, record, roles, asked, roles.labels(record, location))

    def settle_scales(self, rows: Sequence[_Record]) -> None:
        """Decide, for each score whose levels are numbers, what all its labels mean."""
        labels = collections.defaultdict(list)
        for row in rows:
            for name, reader in row.asked.scales.items() if row.asked else ():
                if not is_blank(label := row.labels.get(name, row.labels.get(""))):
                    form = form_of(label, is_keyed=row.roles.is_keyed)
                    labels[name, reader.question.legend, form].append(label)
        for key, given in labels.items():
            name, legend, form = key
            self._by_level[key] = Scale(legend).means_levels(given, form)
            meaning = "the levels' own numbers" if self._by_level[key] else "positions from 0"
            self.warnings[f"the labels of {brief(name)} are read as {meaning}"] = None

    def ask_for_the_label(self, rows: Sequence[_Record], name: str) -> None:
        labels = [plain_scalar(row.labels.get("")) for row in rows]
        for row, label in zip(rows, labels, strict=True):
            if "" not in row.labels and row.labels:
                raise DataError(
                    f"{row.location}: it has no 'questions'; give them with {argument('questions')}"
                )
            if is_blank(label) or not isinstance(label, Label) or label != label:
                raise DataError(f"{row.location}: no usable label, found {brief(label)}")
        classes = classes_of(labels)
        if len(classes) < 2:
            raise DataError(
                f"{name} has one label only; give the options with {argument('questions')}"
            )
        if merged := [spellings for spellings in classes.values() if len(spellings) > 1]:
            self.warnings[f"these spellings count as one label: {brief(merged)}"] = None
        counts = collections.Counter(labels)
        usual = [str(label) for label in classes if counts[label] > 1]
        followed = [
            (row, label, _after_label(row)) for row, label in zip(rows, labels, strict=True)
        ]
        shifted = [item for item in followed if counts[str(item[2]).strip()] > 1]
        # Where most rows are so, the next column is only another opinion.
        for row, label, following in shifted if 2 * len(shifted) < len(rows) else ():
            if counts[label] == 1:
                raise DataError(
                    f"{row.location}: the label {brief(label)} is followed by the label "
                    f"{brief(following)}; put double quotes around a text that holds a comma"
                )
        lone = [label for label in classes if counts[label] == 1][:_MAX_CHECKED_FOR_TYPOS]
        if typos := {label: near for label in lone if (near := nearest(label, usual, 0.85))}:
            self.warnings[f"these labels occur once, and may be misspelt: {brief(typos)}"] = None
        if all(as_number(label) is not None for label in classes):
            self.warnings[
                f"the labels are numbers; name the options with {argument('questions')}"
            ] = None
        spec = {"type": "choice", "instructions": LABEL_INSTRUCTIONS, "criteria": list(classes)}
        try:
            self._shared = _QuestionSet({LABEL_QUESTION: spec})
        except LayaError as error:
            raise DataError(f"{name}: the label column makes no question: {error}") from None

    def example(self, row: _Record) -> Example:
        location, record, roles, asked, labels = row
        asked = asked or self._shared or _QuestionSet({})
        self.in_use[id(asked)] = asked
        if "" in labels and len(asked.readers) == 1:
            labels = dict.fromkeys(asked.readers, labels[""])
        for name in labels:
            if name not in asked.readers:
                hint = suggestion(name, asked.readers)
                raise DataError(f"{location}: there is no question {brief(name)}{hint}")
        questions, targets = [], []
        for name, reader in asked.readers.items():
            if is_blank(labels.get(name)):
                self._blanks[name] += 1
                continue
            try:
                targets.append(self._target(reader, labels[name], is_keyed=roles.is_keyed))
            except ValueError as error:
                raise DataError(f"{location}: question {brief(name)}: {error}") from None
            questions.append(reader.question)
        if not targets:
            raise DataError(f"{location}: no label; give it one, or remove the row")
        return Example(
            _state(record[roles.text], location),
            asked.questions if len(questions) == len(asked.questions) else tuple(questions),
            tuple(targets),
            _name(record[roles.language]) if roles.language else None,
            _tags(record[roles.tags]) if roles.tags else (),
            _name(record.get("model")) if "questions" in record else None,
            location,
        )

    def notes(self) -> Iterator[str]:
        yield from self.warnings
        if self._shared and id(self._shared) not in self.in_use:
            yield "every row has questions of its own, so those given are not used"
        if numbered := [name for name, is_numbered in self._by_position.items() if is_numbered]:
            yield f"the labels of {brief(numbered)} are read as option positions, counted from 0"
        if self._blanks:
            yield f"left out for want of a label, by question: {brief(dict(self._blanks))}"

    def _target(self, reader: LabelReader, label: Any, *, is_keyed: bool) -> Target:
        """Positions are taken only if all of a question's labels are such, so a stray is caught."""
        name = str(reader.question.id)
        if name not in self._by_position:
            self._by_position[name] = (
                reader.position(label) is not None and not reader.has_numbers()
            )
        if not self._by_position[name]:
            key = name, reader.question.legend, form_of(label, is_keyed=is_keyed)
            return reader.read(label, by_level=self._by_level.get(key, False))
        if (position := reader.position(label)) is None:
            raise ValueError(
                f"earlier labels are positions from 0 to {len(reader.question.labels) - 1}, "
                f"and {brief(label)} is not"
            )
        return position


def _after_label(row: _Record) -> object:
    """In a table, what a split text would push into the next, otherwise empty, column."""
    fields = list(row.record)
    following = fields[fields.index(row.roles.label) + 1 :][:1] if row.roles.label else []
    return row.record[following[0]] if following else None


def _state(value: Any, location: str) -> State:
    try:
        return parse_state(None if _is_nan(value) else value, "the text")
    except LayaError as error:
        raise DataError(f"{location}: {error}") from None


def _is_nan(value: Any) -> bool:
    """A data frame's blank."""
    return isinstance(value, float) and math.isnan(value)


def _name(value: Any) -> str | None:
    return None if is_blank(value) or _is_nan(value) else str(value).strip()


def _tags(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = re.split("[,;|]", value)
    items = value if hasattr(value, "__iter__") else [value]
    return tuple(dict.fromkeys(filter(None, map(_name, items))))
