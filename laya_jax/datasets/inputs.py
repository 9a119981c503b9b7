"""Files of states to ask about, and files of questions."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from laya_jax.datasets.records import read_records
from laya_jax.datasets.tables import DELIMITERS, column_key, open_table
from laya_jax.errors import DataError, InputTypeError, QuestionError, brief, suggestion
from laya_jax.files import StrPath, read_json
from laya_jax.prompt.questions import Questions, parse_questions
from laya_jax.prompt.states import parse_state

InputFormat = Literal["auto", "text", "csv", "jsonl"]

_STATE_FIELDS = ("state", "text")
_TEXT_COLUMNS = (
    "message",
    "utterance",
    "sentence",
    "query",
    "body",
    "content",
    "review",
    "comment",
)
_SUFFIXES: dict[str, InputFormat] = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
}


def read_questions(path: StrPath) -> Questions:
    """A JSON object of questions by id, or a request that has one under `questions`."""
    questions = read_json(path)
    inner = questions.get("questions") if isinstance(questions, dict) else None
    if isinstance(inner, dict) and all(isinstance(item, dict) for item in inner.values()):
        questions = inner
    try:
        if not parse_questions(questions):
            raise QuestionError("it holds no questions")
    except (QuestionError, InputTypeError) as error:
        raise DataError(f"{path}: {error}") from None
    return questions


def read_states(
    lines: Iterable[str], name: str, kind: InputFormat = "auto", column: str | None = None
) -> Iterator[Any]:
    """The states in a file's lines, each checked as it is read."""
    lines = iter(lines)
    if kind == "auto":
        sample = list(itertools.islice(lines, 5))
        kind = _SUFFIXES.get(Path(name).suffix.lower()) or _guess(sample, column)
        lines = itertools.chain(sample, lines)
    if kind == "text" and column is not None:
        raise DataError(f"{name} is read as plain text, which has no column {brief(column)}")
    read = {"text": _from_text, "csv": _from_table, "jsonl": _from_json}[kind]
    for place, state in read(lines, name, column):
        parse_state(state, f"{place}: the state")
        yield state


def _guess(sample: Sequence[str], column: str | None) -> InputFormat:
    first = next((line for line in sample if line.strip()), "")
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(json.loads(first), dict):
            return "jsonl"
    headers = [first.replace('"', "").split(mark) for mark in DELIMITERS if mark in first]
    is_header = any(column_key(cell) in _STATE_FIELDS for cells in headers for cell in cells)
    return "csv" if is_header or column is not None else "text"


def _from_text(lines: Iterable[str], name: str, _: str | None) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            yield f"{name}, line {number}", line.rstrip("\r\n")


def _from_table(lines: Iterable[str], name: str, column: str | None) -> Iterator[tuple[str, Any]]:
    ranks = [_STATE_FIELDS, _TEXT_COLUMNS] if column is None else [(column_key(column),)]
    lines, copy = itertools.tee(lines)
    first = next((line.strip() for line in copy if line.strip()), None)
    del copy
    if first is None:
        return
    table = open_table(lines, name, {key for rank in ranks for key in rank})
    if table is None:
        raise DataError(
            f"{name} has no column named {brief(column or 'text')}; it starts with {brief(first)}. "
            "Name the column with --column, or pass --format text for one state to a line"
        )
    keys = [column_key(title) for title in table.columns]
    matches = next(
        found for rank in ranks if (found := [i for i, k in enumerate(keys) if k in rank])
    )
    if len(matches) > 1:
        raise DataError(
            f"{name}: the text could be in any of {[table.columns[i] for i in matches]}; "
            "give the one you mean a name of its own, and pass that with --column"
        )
    for line, cells in table.rows:
        if matches[0] >= len(cells):
            raise DataError(f"{name}, line {line}: no {table.columns[matches[0]]!r} cell")
        yield f"{name}, line {line}", cells[matches[0]]


def _from_json(lines: Iterable[str], name: str, column: str | None) -> Iterator[tuple[str, Any]]:
    """A record's `state` or `text` field if it has one, and otherwise the whole record."""
    wanted = _STATE_FIELDS if column is None else (column_key(column),)
    required = column
    for place, record in read_records(lines, name):
        fields = {column_key(key): key for key in record} if isinstance(record, dict) else {}
        field = next((fields[key] for key in wanted if key in fields), None)
        if field is None and required and (column or isinstance(record, dict)):
            hint = suggestion(required, fields.values())
            raise DataError(f"{place}: no {brief(required)} field{hint}")
        required = required or field
        yield place, record if field is None else record[field]
