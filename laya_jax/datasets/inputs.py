"""Files of states to ask about, and files of questions."""

import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from laya_jax._util.files import StrPath, peek, read_json
from laya_jax.datasets.columns import TEXT, column_key
from laya_jax.datasets.readers import JSON_START, JSON_SUFFIXES, READERS, Records
from laya_jax.datasets.records import read_records
from laya_jax.datasets.tables import DELIMITERS, open_table
from laya_jax.errors import (
    DataError,
    InputTypeError,
    QuestionError,
    argument,
    brief,
    suggestion,
    warn,
)
from laya_jax.prompt.questions import Questions, parse_questions
from laya_jax.prompt.states import parse_state, to_json

InputFormat = Literal["auto", "text", "csv", "jsonl"]

_SUFFIXES: dict[str, InputFormat] = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys(JSON_SUFFIXES, "jsonl"),
}


class Input(NamedTuple):
    state: Any
    kept: dict[str, Any]  # The other cells or fields that were asked for.


_Fields = Collection[tuple[str, Any]]  # A row's cells or a record's fields, by name.
_Found = Iterator[tuple[str, Any, _Fields]]  # Each state with its location.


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


def read_inputs(
    lines: Iterable[str],
    name: str,
    kind: InputFormat = "auto",
    column: str | None = None,
    keep: Sequence[str] = (),
) -> Iterator[Input]:
    """The states in a file's lines, each checked as it is read."""
    suffix = Path(name).suffix.lower()
    if kind == "auto" and suffix in READERS.keys() - _SUFFIXES.keys():
        found = _from_records(READERS[suffix](Path(name), name), name, column)
    else:
        found = _from_lines(
            lines, name, _SUFFIXES.get(suffix, kind) if kind == "auto" else kind, column
        )
    has_blanks = False
    for location, state, fields in found:
        if not parse_state(state, f"{location}: the state").text.strip() and not has_blanks:
            warn(f"{location}: the text is empty; it is answered all the same, as are any others")
            has_blanks = True
        yield Input(state, {title: _kept(title, fields, location) for title in keep})


def _from_lines(lines: Iterable[str], name: str, kind: InputFormat, column: str | None) -> _Found:
    if kind == "auto":
        first, lines = peek(lines)
        kind = _guess(first, column)
    if kind == "jsonl":
        return _from_records(read_records(lines, name), name, column)
    if kind == "csv":
        return _from_table(lines, name, column)
    if column is not None:
        raise DataError(f"{name} is read as plain text, which has no column {brief(column)}")
    numbered = ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    return ((f"{name}, line {number}", line.rstrip("\r\n"), ()) for number, line in numbered)


def _kept(title: str, fields: _Fields, location: str) -> Any:
    found = [value for field, value in fields if field == title]
    found = found or [value for field, value in fields if column_key(field) == column_key(title)]
    if len(found) != 1:
        count, names = "more than one" if found else "no", [field for field, _ in fields]
        raise DataError(f"{location}: {count} {brief(title)} to keep, among {brief(names)}")
    try:
        value = json.loads(to_json(found[0]))  # A Parquet file's dates become text.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError):
        raise DataError(
            f"{location}: {brief(title)} holds NaN, an infinity, bytes or broken Unicode"
        ) from None
    return value


def _guess(first: str, column: str | None) -> InputFormat:
    if JSON_START.match(first):
        return "jsonl"
    # Prose has a space after its commas, where a header has none.
    headers = [first.replace('"', "").split(mark) for mark in DELIMITERS if mark in first]
    is_header = any(cell.lower() in TEXT.names for cells in headers for cell in cells)
    return "csv" if is_header or column is not None else "text"


def _from_table(lines: Iterable[str], name: str, column: str | None) -> _Found:
    first, lines = peek(lines)
    if not first:
        return
    table = open_table(lines, name, TEXT.keys(column))
    if table is None:
        raise DataError(
            f"{name} has no column named {brief(column or 'text')}; it starts with {brief(first)}. "
            f"Name it with {argument('text_column')}, or pass {argument('format', 'text')} for one "
            "state to a line"
        )
    title = TEXT.among(table.columns, name, column) or ""
    index = table.columns.index(title)
    for line, cells in table.rows:
        if index >= len(cells):
            raise DataError(f"{name}, line {line}: no {title!r} cell")
        fields = list(itertools.zip_longest(table.columns, cells, fillvalue=""))
        yield f"{name}, line {line}", cells[index], fields


def _from_records(records: Records, name: str, column: str | None) -> _Found:
    """A record's `state` or `text` field if it has one, and otherwise the whole record."""
    required, warned = column, False
    for location, record in records:
        fields = list(record) if isinstance(record, dict) else []
        keys = set(map(column_key, fields))
        # Objects make good states, so a field such as `body` is not enough to discard the others.
        field = TEXT.among(fields, location, column) if column or keys & {"state", "text"} else None
        if field is None and required and (column or fields):
            raise DataError(f"{location}: no {brief(required)} field{suggestion(required, fields)}")
        if field is None and not warned and keys.intersection(TEXT.names):
            warn(
                f"{name}: each whole record is a state; to read one field, use "
                f"{argument('text_column')}"
            )
            warned = True
        required = required or field
        yield location, record if field is None else record[field], record.items() if fields else ()
