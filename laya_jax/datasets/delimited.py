"""Delimited text as rows of cells: by RFC 4180, and otherwise only where its quotes break that."""

import importlib.util
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from laya_jax._util.text import MAX_LINE_CHARS
from laya_jax.errors import DataError

DELIMITERS = (",", "\t", ";", "|")
# For a table of one column, in which spreadsheets may not quote commas. No text holds it.
NO_DELIMITER = "\ud800"
_JUDGED_LINES = 10_000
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


def parse_rows(lines: Iterable[str], name: str, delimiter: str) -> Iterator[Row]:
    lines, before = iter(lines), 0
    for line in lines:
        if '"' in line:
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
    except csv.Error as error:
        raise QuotingError(
            f"{name}, line {start}: broken quoting ({error}); a quoted text must end with a "
            'quote, and a quote inside it is written ""'
        ) from None


def _dialect(first: str, lines: Iterator[str], delimiter: str) -> dict[str, Any]:
    """Judged from the first line that holds a quote, and those after it."""
    # Many TSV files never quote, so that a quote in them is only a letter.
    if delimiter == "\t" and not _ALL_QUOTED.fullmatch(first) and _has_stray_quote(lines):
        return {"quoting": csv.QUOTE_NONE}
    return {"skipinitialspace": first.partition('"')[0].endswith(f"{delimiter} ")}


def _has_stray_quote(lines: Iterator[str]) -> bool:
    """Whether some quote of a TSV file neither opens nor closes a cell, nor is doubled in one."""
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
        is_inside ^= len(parts) % 2 == 0
    return is_inside
