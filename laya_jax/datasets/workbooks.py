"""A sheet of an Excel workbook, read as the CSV file that Excel would save from it."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from laya_jax.datasets.delimited import Row
from laya_jax.datasets.sources import Records, Source
from laya_jax.datasets.tables import table_records
from laya_jax.errors import DataError, LayaError, argument, brief, require_extra, suggestion, warn
from laya_jax.prompt.states import plain_scalar

MAX_CELLS = 10_000_000
_CELL = re.compile(rb"<(?:\w{1,8}:)?c[ >/]")


def read_workbook(source: Source) -> Records:
    return table_records(_rows(source), source, unit="row")


def _rows(source: Source) -> Iterator[Row]:
    openpyxl, file = require_extra("openpyxl", "excel"), source.seekable()
    unescape, count = require_extra("openpyxl.utils.escape", "excel").unescape, 0
    try:
        _require_size(file, source)
        with warnings.catch_warnings(action="ignore"):  # About styles and the like.
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheet = _sheet(workbook.worksheets, source)
        sheet.reset_dimensions()  # What a file declares is often wrong.
        for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
            _require_cells(count := count + max(1, len(values)), source)  # Gaps count too.
            cells = ["" if it is None else unescape(str(plain_scalar(it))) for it in values]
            yield Row(number, cells)
    except (LayaError, MemoryError):
        raise
    except Exception as error:  # `zipfile`, the XML parser and openpyxl raise many types.
        raise DataError(
            f"{source.name} is damaged, has a password, or is no .xlsx workbook ({error})"
        ) from None


def _require_size(file: Any, source: Source) -> None:
    """Counting the cells' tags takes a hundredth of the time that parsing them would."""
    with zipfile.ZipFile(file) as archive:
        source.require_unpacked_size(sum(member.file_size for member in archive.infolist()))
        count = 0
        for name in (it for it in archive.namelist() if it.startswith("xl/worksheets/")):
            with archive.open(name) as member:
                while block := member.read(1 << 20):
                    _require_cells(count := count + len(_CELL.findall(block)), source)


def _require_cells(count: int, source: Source) -> None:
    if count > MAX_CELLS:
        raise DataError(
            f"{source.name} has over {MAX_CELLS:,} cells, the limit; save the sheet as CSV"
        )


def _sheet(sheets: list[Any], source: Source) -> Any:
    chosen = source.options.sheet
    titles = [it.title for it in sheets if chosen or it.sheet_state == "visible"]
    if chosen is not None and chosen not in titles:
        hint = suggestion(chosen, titles)
        raise DataError(f"{source.name} has no sheet {brief(chosen)} among {brief(titles)}{hint}")
    if chosen is None and len(titles) > 1:
        warn(f"{source.name}: reading the first of {brief(titles)}; see {argument('sheet')}")
    return next(it for it in sheets if it.title == (chosen or titles[0]))
