"""Rows of cells, from delimited text or a workbook, as records under the header's names."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from laya_jax.datasets.columns import TEXT, column_key, distinct_titles, position_of
from laya_jax.datasets.delimited import DELIMITERS, NO_DELIMITER, QuotingError, Row, parse_rows
from laya_jax.datasets.headers import (
    HEADER_WITHIN_ROWS,
    USUAL_NAMES,
    find_header,
    named_header,
    trimmed,
    usual_width,
)
from laya_jax.datasets.sources import Records, Source
from laya_jax.errors import DataError, brief, warn

_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)


class TableRecord(dict[str, Any]):
    """A row's cells by title, with None for those that a short row lacks. It is never a state."""


def read_delimited(source: Source, lines: Iterator[str], usual: str = ",") -> Records:
    """`usual` is the delimiter that the file's suffix promises."""
    first = next(lines, "")
    hint = _EXCEL_HINT.fullmatch(first)
    lines = itertools.chain(["\n" if hint else first], lines)
    delimiters = [hint[1]] if hint else sorted(DELIMITERS, key=lambda it: it != usual)
    ranked: list[tuple[Any, ...]] = []
    for delimiter in delimiters:
        lines, sample = _sample(lines, delimiter)
        ranked.append((*_doubts(sample, source, delimiter == usual), len(ranked), delimiter))
        if not any(ranked[-1][:3]):
            break
    *_, is_one_column, _, delimiter = min(ranked)
    if is_one_column and delimiter != "\t":
        delimiter = NO_DELIMITER
    return table_records(parse_rows(lines, source.name, delimiter), source, delimiter=delimiter)


def is_plainly_table(first: str, lines: Iterator[str]) -> tuple[bool, Iterator[str]]:
    """Whether text under no telling suffix starts with a header, and all the lines still."""
    for delimiter in DELIMITERS:
        cells = first.replace('"', "").split(delimiter)
        keys = set(map(column_key, cells))
        if len(cells) < 2 or keys.isdisjoint(TEXT.names):
            continue
        if len(keys & USUAL_NAMES) > 1 and keys <= USUAL_NAMES:
            return True, lines
        # Prose has a space after its commas, and no steady number of them.
        if not any(cell.startswith(" ") for cell in cells):
            lines, sample = _sample(lines, delimiter)
            if sample and usual_width(sample) == len(sample[0].cells):
                return True, lines
    return False, lines


def table_records(
    rows: Iterator[Row], source: Source, *, delimiter: str | None = None, unit: str = "line"
) -> Records:
    """A workbook has no `delimiter`, and so none of the faults that come of one."""
    name = source.name
    # In a table of one column, a quoted empty cell is a text, where a blank line is none.
    rows = (row for row in rows if trimmed(row.cells) or (delimiter and row.cells == [""]))
    rows = itertools.dropwhile(lambda row: row.cells == [""], rows)
    if not (sample := list(itertools.islice(rows, HEADER_WITHIN_ROWS))):
        return
    header: list[str] = []
    if source.options.header:
        place = find_header(sample, source)
        header, sample = [cell.strip() for cell in sample[place].cells], sample[place + 1 :]
    width = max(len(header), usual_width(sample) if sample else 0)
    named = trimmed(header)
    titles = distinct_titles(header or [""] * width)
    last_used = max([len(named), *(position_of(it) or 0 for it in source.wanted.chosen)])
    spills = bool(header)
    for number, cells in itertools.chain(sample, rows):
        location, filled = f"{name}, {unit} {number}", trimmed(cells)
        # Where the last column may be empty, a shifted row shows only by its extra cell.
        is_shifted = len(cells) > width and len(filled) == len(named) > 2
        if delimiter and (len(filled) > len(titles) or is_shifted):
            raise DataError(
                f"{location}: {len(cells)} cells in a table of {len(titles)} columns; put double "
                f"quotes around a text that holds {delimiter!r}: {brief(filled)}"
            )
        if spills and len(filled) > last_used:
            warn(
                f"{location}: the cells {brief(filled[last_used:])} lie under no name, and are "
                "ignored, as are any others; they may be the rest of a text"
            )
            spills = False
        if len(named) > 1 and cells[0].strip() == named[0] and [*map(str.strip, filled)] == named:
            warn(f"{name}: rows that repeat the header are skipped")  # Joined files have them.
        elif filled or len(titles) == 1:
            yield location, TableRecord(itertools.zip_longest(titles, cells[: len(titles)]))


def _sample(lines: Iterable[str], delimiter: str) -> tuple[Iterator[str], list[Row]]:
    """All the lines still, and their first rows, as far as this delimiter makes any sense."""
    lines, copy = itertools.tee(lines)
    rows, sample = (row for row in parse_rows(copy, "", delimiter) if trimmed(row.cells)), []
    with contextlib.suppress(QuotingError):
        for row in itertools.islice(rows, HEADER_WITHIN_ROWS):
            sample.append(row)
    return lines, sample


def _doubts(sample: Sequence[Row], source: Source, is_usual: bool) -> tuple[int, int, float, bool]:
    """What speaks against a delimiter, gravest first, and whether it gives one column."""
    if not sample:
        return 4, 0, 0, False
    header = named_header(sample, source.wanted) if source.options.header else None
    width = len(sample[header.place].cells) if header else usual_width(sample)
    body = sample[header.place if header else 0 :]
    ragged = sum(len(row.cells) != width for row in body) / len(body)
    if header is None:
        return 2 + (width == 1), 0, ragged * (width > 1), width == 1
    is_doubtful = not header.is_sure and (width == 1 or (header.place > 0 and not is_usual))
    return is_doubtful, sample[header.place].number - 1, ragged * (width > 1), width == 1
