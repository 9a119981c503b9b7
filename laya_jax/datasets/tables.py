"""CSV and TSV files: finding the delimiter and the header, and checking each row."""

import dataclasses
import importlib.util
import itertools
import re
import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from laya_jax._util.files import MAX_LINE_CHARS, peek
from laya_jax.datasets.columns import column_key
from laya_jax.errors import DataError, brief, warn

DELIMITERS = (",", "\t", ";", "|")
_HEADER_WITHIN_LINES = 30
_CARRIAGE_RETURN = re.compile("\r\n?")
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)

# The `csv` module's limit on a cell is shared by the whole process. A second instance has its own.
_SPEC: Any = importlib.util.find_spec("_csv")
csv = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(csv)
csv.field_size_limit(MAX_LINE_CHARS)


@dataclasses.dataclass(frozen=True)
class DelimitedTable:
    columns: tuple[str, ...]
    rows: Iterator[tuple[int, list[str]]]  # The line that a row starts on, and its cells.


def open_table(lines: Iterable[str], name: str, known: Collection[str]) -> DelimitedTable | None:
    """Read the table whose header has one of the `known` column keys, if there is such a header."""
    lines = iter(lines)
    sample = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    hint = _EXCEL_HINT.fullmatch(sample[0]) if sample else None
    if hint:
        sample[0] = "\n"
    delimiters = [hint[1]] if hint else sorted(DELIMITERS, key=lambda d: not _is_named_for(name, d))
    headers = [found for d in delimiters if (found := _find_header(sample, d, known))]
    if not headers:
        return None
    # A wrong delimiter leaves a header in one piece. Ties go to the most usual delimiter.
    index, columns, delimiter = max(headers, key=lambda found: len(found[1]))
    if titles := sum(bool(line.strip(f"{delimiter} \r\n")) for line in sample[:index]):
        warn(
            f"{name}: the header is on line {index + 1}; skipped {titles} line(s) of text above it"
        )
    body: Iterator[str] = itertools.chain(sample[index + 1 :], lines)
    if delimiter == "\t" and len(columns) > 1:
        body = _with_literal_quotes(body, len(columns))
    widths = [len(row) for row in csv.reader(sample[index:], delimiter=delimiter) if row]
    width = max(widths[0], statistics.median_high(widths))
    return DelimitedTable(columns, _rows(body, name, index + 2, columns, delimiter, width))


def _is_named_for(name: str, delimiter: str) -> bool:
    return delimiter == "\t" and name.lower().endswith((".tsv", ".tab"))


def _find_header(
    sample: Sequence[str], delimiter: str, known: Collection[str]
) -> tuple[int, tuple[str, ...], str] | None:
    rows = [
        _trimmed(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for line in sample
    ]
    candidates = [i for i, row in enumerate(rows) if any(column_key(cell) in known for cell in row)]
    # A one-word title can look like a column's name, so a wider header goes first.
    for index in sorted(candidates, key=lambda i: len(rows[i]) == 1):
        width = len(rows[index])
        above = rows[index - 1] if index else []
        # Under a row as wide, unless that is "Label:, value", this is data with a known word.
        if len(above) < width or above[0].endswith(":") or (width == 1 and index == 1):
            return index, tuple(cell.strip() for cell in rows[index]), delimiter
    return None


def _with_literal_quotes(lines: Iterator[str], width: int) -> Iterator[str]:
    """Many TSV files never quote. Whole rows whose quotes make no sense as such are quoted here."""
    is_inside = False  # A quoted cell that spans lines.
    while (line := next(lines, None)) is not None:
        if is_inside:
            is_inside = line.count('"') % 2 == 0
        elif '"' in line and not _parses(line):
            following, rest = peek(lines)
            lines, tabs = iter(rest), line.count("\t")
            is_inside = tabs < width - 1 or (following != "" and "\t" not in following)
            if not is_inside:
                cells = line.rstrip("\r\n").replace('"', '""').split("\t")
                line = "\t".join(f'"{cell}"' for cell in cells) + "\n"
        yield line


def _parses(line: str) -> bool:
    try:
        return bool(next(csv.reader([line], delimiter="\t", skipinitialspace=True, strict=True)))
    except csv.Error:
        return False


def _rows(
    lines: Iterable[str],
    name: str,
    first_line: int,
    columns: tuple[str, ...],
    delimiter: str,
    width: int,
) -> Iterator[tuple[int, list[str]]]:
    """`width` is the usual number of cells in a row, empty ones included."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            filled = _trimmed(cells)
            # Where the last column may be empty, a shifted row shows only by its extra cell.
            is_shifted = len(cells) > width and len(filled) == len(columns) > 2
            if len(filled) > len(columns) or is_shifted:
                count = len(cells if is_shifted else filled)
                raise DataError(
                    f"{name}, line {line}: {count} cells under a header of {len(columns)}; "
                    f"put double quotes around a text that holds {delimiter!r}: {brief(filled)}"
                )
            # Files that were joined repeat their header.
            repeats_header = (
                len(filled) > 1
                and filled[0].strip() == columns[0]
                and tuple(map(str.strip, filled)) == columns
            )
            is_empty_text = len(columns) == 1 and cells == [""]  # Quoted, unlike a blank line.
            if (filled and not repeats_header) or is_empty_text:
                yield line, [_CARRIAGE_RETURN.sub("\n", c) if "\r" in c else c for c in cells]
            line = first_line + reader.line_num
    except csv.Error as error:
        raise DataError(
            f"{name}, line {line}: broken quoting ({error}); a quoted text must end with a "
            'quote, and a quote inside it is written ""'
        ) from None


def _trimmed(cells: list[str]) -> list[str]:
    """The cells without the empty ones that spreadsheets append."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return cells[:count]
