"""Files of states to ask about, and files of questions."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from laya_jax.datasets.records import read_records
from laya_jax.datasets.tables import DELIMITERS, column_key, open_table
from laya_jax.errors import DataError, InputTypeError, QuestionError, brief, suggestion, warn
from laya_jax.files import StrPath, read_json
from laya_jax.prompt.questions import Questions, parse_questions
from laya_jax.prompt.states import parse_state

InputFormat = Literal["auto", "text", "csv", "jsonl"]

_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*["{]|[\[{]\s*$)')
_TEXT_NAMES = (
    "state",
    "text",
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
    if kind == "auto":
        first, lines = _peek(lines)
        kind = _SUFFIXES.get(Path(name).suffix.lower()) or _guess(first, column)
    if kind == "text" and column is not None:
        raise DataError(f"{name} is read as plain text, which has no column {brief(column)}")
    read = {"text": _from_text, "csv": _from_table, "jsonl": _from_json}[kind]
    for place, state in read(lines, name, column):
        parse_state(state, f"{place}: the state")
        yield state


def _peek(lines: Iterable[str]) -> tuple[str, Iterable[str]]:
    """The first line that is not blank, and all the lines still."""
    lines, copy = itertools.tee(lines)
    return next((line.strip() for line in copy if line.strip()), ""), lines


def _guess(first: str, column: str | None) -> InputFormat:
    if _JSON_START.match(first):
        return "jsonl"
    # Prose has a space after its commas, where a header has none.
    headers = [first.replace('"', "").split(mark) for mark in DELIMITERS if mark in first]
    is_header = any(cell.lower() in _TEXT_NAMES for cells in headers for cell in cells)
    return "csv" if is_header or column is not None else "text"


def _text_among(titles: Iterable[str], place: str, column: str | None) -> str | None:
    """The title that holds the text: the one asked for, else `text`, else the only likely one."""
    wanted = _TEXT_NAMES if column is None else (column_key(column),)
    found = [title for title in titles if column_key(title) in wanted]
    keys = [column_key(title) for title in found]
    # `state` is Laya's word for the text, and also many a table's for a status or a region.
    if keys.count("text") == 1 and "state" not in keys:
        return found[keys.index("text")]
    if len(found) > 1:
        fix = "rename one" if len(set(keys)) == 1 else "choose with --column"
        raise DataError(f"{place}: the text could be in any of {found}; {fix}")
    return found[0] if found else None


def _from_text(lines: Iterable[str], name: str, _: str | None) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            yield f"{name}, line {number}", line.rstrip("\r\n")


def _from_table(lines: Iterable[str], name: str, column: str | None) -> Iterator[tuple[str, Any]]:
    first, lines = _peek(lines)
    if not first:
        return
    table = open_table(lines, name, _TEXT_NAMES if column is None else [column_key(column)])
    if table is None:
        raise DataError(
            f"{name} has no column named {brief(column or 'text')}; it starts with {brief(first)}. "
            "Name the column with --column, or pass --format text for one state to a line"
        )
    title = _text_among(table.columns, name, column) or ""
    index = table.columns.index(title)
    for line, cells in table.rows:
        if index >= len(cells):
            raise DataError(f"{name}, line {line}: no {title!r} cell")
        yield f"{name}, line {line}", cells[index]


def _from_json(lines: Iterable[str], name: str, column: str | None) -> Iterator[tuple[str, Any]]:
    """A record's `state` or `text` field if it has one, and otherwise the whole record."""
    required, warned = column, False
    for place, record in read_records(lines, name):
        fields = list(record) if isinstance(record, dict) else []
        keys = set(map(column_key, fields))
        # Objects make good states, so a field such as `body` is not enough to discard the others.
        field = _text_among(fields, place, column) if column or keys & {"state", "text"} else None
        if field is None and required and (column or fields):
            raise DataError(f"{place}: no {brief(required)} field{suggestion(required, fields)}")
        if field is None and not warned and keys.intersection(_TEXT_NAMES):
            warn(f"{name}: each whole record is a state; to read one field, name it with --column")
            warned = True
        required = required or field
        yield place, record if field is None else record[field]
