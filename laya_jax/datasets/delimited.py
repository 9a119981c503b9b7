"""Delimited text as rows of cells: by RFC 4180, and otherwise only where its quotes break that."""

import importlib.util
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from laya_jax._util.text import MAX_LINE_CHARS
from laya_jax.errors import DataError, argument

DELIMITERS = (",", "\t", ";", "|")
# For a table of one column, in which spreadsheets may not quote commas. No text holds it.
NO_DELIMITER = "\ud800"
_JUDGED_LINES = 2000
_ALL_QUOTED = re.compile(r'"[^"]*"(\t"[^"]*")+\s*')

# The `csv` module's limit on a cell is shared by the whole process. A second instance has its own.
_SPEC: Any = importlib.util.find_spec("_csv")
csv = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(csv)
csv.field_size_limit(MAX_LINE_CHARS)


class QuotingError(DataError):
    """The quotes make no sense, perhaps because the delimiter is another."""


class Row(NamedTuple):
    number: int  # Of the line that it starts on.
    cells: list[str]


def parse_rows(lines: Iterable[str], name: str, delimiter: str, quotes: bool) -> Iterator[Row]:
    """How quotes are meant is judged at the first one, so that a pipe need not wait before it."""
    lines, before = iter(lines), 0
    for line in lines:
        if quotes and ('"' in line or (before == 0 and f"{delimiter} " in line)):
            break
        text = line.rstrip("\r\n")
        yield Row(before := before + 1, text.split(delimiter) if text else [])
    else:
        return
    lines, ahead = itertools.tee(itertools.chain([line], lines))
    dialect = _dialect(line, ahead, delimiter)
    del ahead  # Or every line would be kept for it.
    reader, start = csv.reader(lines, delimiter=delimiter, strict=True, **dialect), before + 1
    try:
        for cells in reader:
            yield Row(start, cells)
            start = before + reader.line_num + 1
    except csv.Error:
        raise QuotingError(
            f"{name}, line {start}: broken quoting; a quoted text must end with a quote, within "
            f'{MAX_LINE_CHARS:,} characters, and a quote inside it is written "". If the file '
            f"never quotes, pass {argument('quotes', False)}"
        ) from None


def _dialect(first: str, lines: Iterator[str], delimiter: str) -> dict[str, Any]:
    # Many TSV files never quote, so that a quote in them is only a letter.
    if delimiter == "\t":
        never_quotes = not _ALL_QUOTED.fullmatch(first) and _has_stray_quote(lines)
        return {"quoting": csv.QUOTE_NONE} if never_quotes else {}
    # Those written by hand may have a space before an opening quote, which the RFC forbids.
    text = "".join(itertools.islice(lines, _JUDGED_LINES if f"{delimiter} " in first else 1))
    return {"skipinitialspace": any(it.endswith(f"{delimiter} ") for it in text.split('"')[:-1:2])}


def _has_stray_quote(lines: Iterator[str]) -> bool:
    """Whether a quote that neither opens nor closes a cell comes before one that is doubled."""
    is_inside, chars = False, 0
    for number, line in enumerate(lines):
        if (number > _JUDGED_LINES and not is_inside) or (chars := chars + len(line)) > 10**8:
            return False
        parts = line.rstrip("\r\n").split('"')
        for index in range(is_inside, len(parts), 2):  # The parts that lie outside quotes.
            if index > 0 and parts[index][:1] not in ("", "\t"):
                return True
            if index < len(parts) - 1 and parts[index][-1:] not in ("", "\t"):
                return True
        if any(not part for part in parts[2 - is_inside : -1 : 2]):
            return False
        is_inside ^= len(parts) % 2 == 0
    return is_inside
