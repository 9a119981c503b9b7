"""Logits from a file: a saved table, or another model's outputs in any format."""

import dataclasses
import os
import warnings
import zipfile
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from laya_jax._util.files import StrPath, expanded, is_array_archive
from laya_jax.datasets.columns import TEXT, ColumnName, Field, TextColumns, column_names, only_item
from laya_jax.datasets.readers import Data, name_of, open_records
from laya_jax.datasets.sources import ReadOptions, Source, Wanted, open_source
from laya_jax.errors import DataError, InputTypeError, LayaError, argument, warn
from laya_jax.logits import archive, outputs as found_in
from laya_jax.logits.arrays import UNLABELLED
from laya_jax.logits.foreign import table_of
from laya_jax.logits.outputs import GOLD, OUTPUTS, PLAIN_OUTPUTS, first_of
from laya_jax.logits.table import Logits
from laya_jax.prompt.questions import Label

_ARRAY_MAGIC = b"\x93NUMPY"
_SUFFIXES = (".npz", ".npy")


def read_logits(
    data: Data,
    labels: Any = None,
    *,
    outputs: TextColumns = None,
    label_column: ColumnName | None = None,
    options: Sequence[Label] | None = None,
    header: bool = True,
    encoding: str | None = None,
    sheet: str | None = None,
    format: str = "auto",
    delimiter: str | None = None,
    quotes: bool = True,
) -> Logits:
    """Read any model's logits or probabilities, with their labels.

    Args:
        data: An array, a .npz or .npy file, or any file or table that `read_dataset` takes.
        labels: If `data` has none, a file of them or a sequence: indices from 0, or names.
        outputs: The field or array that holds the outputs; or a column for each option, as a list
            or as a pattern such as "p_*". By default they are found by their usual names.
        label_column: The labels' column or array, if it has an unusual name.
        options: The options' names. They order those that `data` gives, or else replace them.
        header, encoding, sheet, format, delimiter, quotes: As for `read_dataset`.

    Returns:
        The table, for `Report.of`, `compare` or `calibrate`. A blank or -1 means no label.

    Raises:
        DataError: If the outputs are not found, or a row is bad. The message gives the line.

    Example:
        >>> rows = [{"gold": "no", "p_yes": 0.2, "p_no": 0.8}]
        >>> laya_jax.read_logits(rows).options
        (('yes', 'no'),)
    """
    name = name_of(data)
    reading = ReadOptions(
        format=format,
        header=header,
        delimiter=delimiter,
        quotes=quotes,
        encoding=encoding,
        sheet=sheet,
    )
    chosen, own_column = column_names(outputs, "outputs"), label_column if labels is None else None
    if (arrays := _arrays(data)) is None:
        named = [own_column] if own_column else [it for it in chosen if "*" not in str(it)]
        wanted = Wanted(GOLD._replace(names=GOLD.names + OUTPUTS), tuple(named), is_required=False)
        records = open_records(data, reading, wanted)
        found = found_in.outputs_of_records(records, name, chosen, own_column)
    elif not isinstance(arrays, Logits):
        found = found_in.outputs_of_arrays(arrays, name, chosen, own_column)
    elif labels is None and not chosen and label_column is None:
        return arrays
    else:
        raise DataError(f"{name} holds saved logits, which bring their own labels")
    if isinstance(labels, str | os.PathLike):
        labels = _read_labels(labels, reading, label_column)
    found = found if labels is None else dataclasses.replace(found, labels=labels)
    return table_of(found, options, name)


def given_logits(source: Logits | StrPath) -> Logits:
    """A table that a caller gave as it is, or as a file."""
    if not isinstance(source, Logits | str | os.PathLike):
        raise InputTypeError(
            f"give Logits, such as report.logits, or a file of them, not {type(source).__name__}"
        )
    return source if isinstance(source, Logits) else read_logits(source)


def labelled_logits(
    source: Logits | StrPath, name: str = "the table", *, with_out_of_scope: bool = False
) -> Logits:
    """The rows that have a label. Leaving out any that should have had one is said in a warning."""
    if not isinstance(source, Logits):
        source, name = given_logits(source), str(source)
    missing = source.labels == UNLABELLED
    if missing.all():
        raise DataError(
            f"{name} holds no labelled rows; `evaluate` gives logits with labels, and another "
            f"model's outputs take theirs from {argument('label_column')} or {argument('labels')}"
        )
    if count := (missing & ~source.out_of_scope).sum():
        warn(f"{name}: left out {count:,} of {len(source):,} rows, which have no label")
    kept = ~missing | (source.out_of_scope & with_out_of_scope)
    return source if kept.all() else source.take(kept)


def kind_of_file(
    path: StrPath, options: ReadOptions | None = None
) -> Literal["saved logits", "outputs", "texts with logits", "texts with outputs", "texts"]:
    """What its first rows hold. A pipe is taken for texts, since looking would use it up."""
    if not expanded(path).is_file():
        return "texts"
    if (arrays := _arrays(path)) is not None:
        return "saved logits" if isinstance(arrays, Logits) else "outputs"
    with warnings.catch_warnings(action="ignore"):
        records = open_records(path, options or ReadOptions(), Wanted(GOLD, is_required=False))
        try:
            fields, _, rows = found_in.start_of(records, "", ())
            location, record = next(rows)
            fields.of(record, location)
        except DataError:
            return "texts"  # Whose reader will say what is wrong.
    if first_of(TEXT.names, list(record)) is None:
        return "outputs"
    is_plain = any(isinstance(record.get(key), list) for key in PLAIN_OUTPUTS)
    return "texts with logits" if is_plain else "texts with outputs"


def _arrays(data: Data) -> Logits | dict[str, Any] | None:
    """What a NumPy file holds, or None for any other data."""
    if not isinstance(data, str | os.PathLike):
        is_array = hasattr(data, "ndim") and not hasattr(data, "columns")
        return {"": np.asarray(data)} if is_array else None
    if not (expanded(data).is_file() or os.fspath(data).lower().endswith(_SUFFIXES)):
        return None
    with open_source(data, name_of(data), ReadOptions(), Wanted()) as source:
        if source.suffix in _SUFFIXES or is_array_archive(source.stream.peek(100)):
            return _load(source)
    return None


def _load(source: Source) -> Logits | dict[str, Any]:
    is_one, file = source.stream.peek(6).startswith(_ARRAY_MAGIC), source.seekable()
    try:
        if is_one:
            return {"": np.load(file, allow_pickle=False)}
        with zipfile.ZipFile(file) as zipped:
            source.require_unpacked_size(sum(member.file_size for member in zipped.infolist()))
            names = [it.removesuffix(".npy") for it in zipped.namelist()]
            if "state_digest" in names or "header" in names:
                return Logits(**archive.read(file, source.name))
            return {name: archive.read_array(zipped, name) for name in names}
    except LayaError:
        raise
    except Exception as error:  # `zipfile` and NumPy raise many types.
        if "Object arrays" in str(error):
            raise DataError(
                f"{source.name} holds Python objects; save texts with .astype(str)"
            ) from None
        raise DataError(
            f"{source.name} is damaged, or is no NumPy file of plain arrays ({error})"
        ) from None


def _read_labels(path: StrPath, options: ReadOptions, column: ColumnName | None) -> Any:
    arrays = _arrays(path)
    if isinstance(arrays, Logits):
        return arrays.targets
    if arrays is not None:
        return _label_in(arrays, column, name_of(path))
    wanted = Wanted(GOLD, column_names(column, "label_column"), needs_fields=False)
    records = open_records(path, dataclasses.replace(options, format="auto"), wanted)
    return [only_item(_label_in(record, column, location)) for location, record in records]


def _label_in(record: Any, column: ColumnName | None, location: str) -> Any:
    if not isinstance(record, dict):
        return record
    field = found_in.find_gold(list(record), column, location)
    if field is None and len(record) != 1:
        raise DataError(f"{location}: found no label; name it with {argument('label_column')}")
    return (field or Field(*record)).of(record, location)
