"""The table of file readers, by suffix; and records from a data frame or an iterable of dicts."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from laya_jax._util.files import StrPath, expanded, peek, read_lines, starts_with
from laya_jax.datasets.records import read_records
from laya_jax.datasets.tables import open_table
from laya_jax.errors import DataError, InputTypeError, argument, brief, require_extra

Data = StrPath | Iterable[Mapping[str, Any]] | Any  # The last is a data frame.
Records = Iterator[tuple[str, Any]]  # Each with its location, for errors.

JSON_START = re.compile(r'\s*(\{\s*"|\[\s*["{]|[\[{]\s*$)')
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def name_of(data: Data) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"


def open_records(data: Data, header_keys: Collection[str]) -> Records:
    """`header_keys` are column keys by which to know a table's header."""
    if isinstance(data, str | os.PathLike):
        return _from_file(expanded(data), name_of(data), header_keys)
    if hasattr(data, "to_pylist"):  # Arrow
        data = [_without_absent(row, "the data") for row in data.to_pylist()]
    elif hasattr(data, "to_dicts"):  # Polars
        data = [_without_absent(row, "the data") for row in data.to_dicts()]
    elif hasattr(data, "notna") and hasattr(data, "columns"):  # pandas, where NaN means blank
        frame: Any = data
        data = frame.astype(object).where(frame.notna(), None).to_dict("records")
    elif isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise InputTypeError(
            f"data must be a path, a DataFrame or an iterable of dicts, not {type(data).__name__}"
        )
    return ((f"data[{index}]", record) for index, record in enumerate(data))


def _from_file(path: Path, name: str, header_keys: Collection[str]) -> Records:
    suffix = ".parquet" if starts_with(path, b"PAR1") else path.suffix.lower()
    return READERS[suffix](path, name) if suffix in READERS else _from_text(path, name, header_keys)


def _from_json(path: Path, name: str) -> Records:
    return read_records(read_lines(path), name, lists_are_states=False)


def _from_text(path: Path, name: str, header_keys: Collection[str]) -> Records:
    """Delimited text, or JSON under another name."""
    first, lines = peek(read_lines(path))
    if not first:
        return
    if JSON_START.match(first):
        yield from read_records(lines, name, lists_are_states=False)
        return
    table = open_table(lines, name, header_keys)
    if table is None:
        raise DataError(
            f"{name} has no column named {' or '.join(map(repr, list(header_keys)[:2]))}; it "
            f"starts with {brief(first)}. Add a header row, or name the column with "
            f"{argument('text_column')}"
        )
    titles = list(table.columns)
    if repeated := [title for title in titles if title and titles.count(title) > 1]:
        raise DataError(f"{name}: two columns are named {brief(repeated[0])}; rename one")
    for line, cells in table.rows:
        cells += [""] * (len(titles) - len(cells))
        yield f"{name}, line {line}", dict(zip(titles, cells, strict=False))


def _without_absent(row: dict[str, Any], location: str) -> dict[str, Any]:
    """A column of objects gives each row the keys of all rows, with null for those it lacked."""
    if not isinstance(row.get("questions"), dict):
        return row
    questions = {name: spec for name, spec in row["questions"].items() if spec is not None}
    for name, spec in questions.items():
        if isinstance(spec, dict):
            questions[name] = {key: value for key, value in spec.items() if value is not None}
            if isinstance(spec.get("criteria"), dict) and None in spec["criteria"].values():
                raise DataError(
                    f"{location}: question {brief(name)} has null options, which may be other "
                    "rows'; store the 'questions' column as JSON text"
                )
    return row | {"questions": questions}


def _from_parquet(path: Path, name: str) -> Records:
    arrow, parquet = (require_extra(module, "parquet") for module in ("pyarrow", "pyarrow.parquet"))
    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches() for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield f"{name}, row {number}", _without_absent(row, f"{name}, row {number}")
    except FileNotFoundError:
        raise
    except (arrow.ArrowException, OSError) as error:
        raise DataError(f"{name} is a damaged Parquet file ({error})") from None


# From a file and its name in messages to its records. Any other suffix is read as text.
READERS: dict[str, Callable[[Path, str], Records]] = {
    **dict.fromkeys(JSON_SUFFIXES, _from_json),
    ".parquet": _from_parquet,
}
