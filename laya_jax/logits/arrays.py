"""Checking the logits, probabilities and labels that come from other models."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from laya_jax.errors import DataError, brief
from laya_jax.prompt.questions import MAX_OPTIONS

Floats = NDArray[np.float32]
Place = Callable[[int], str]  # Names a row in an error.

UNLABELLED = -1
_LARGEST_LOGIT = 1e15  # Its square still fits float32.
_LEAST_ROUNDED = 1e-4


def row_number(row: int) -> str:
    return f"row {row}"


def refuse_any(bad: Any, place: Place, problem: str) -> None:
    if bad.any():
        raise DataError(f"{place(int(bad.argmax()))}: {problem}")


def padded(rows: Any, fill: float, what: str, place: Place) -> tuple[Floats, NDArray[np.intp]]:
    """An array, or rows of different lengths, as [N, K] with each row's length."""
    is_array = hasattr(rows, "__array__") and np.asarray(rows).dtype != object
    try:
        rows = np.asarray(rows) if is_array else list(rows)
    except TypeError:
        raise DataError(f"{what} must be rows of numbers, not {brief(rows)}") from None
    if is_array and (rows.ndim != 2 or rows.dtype.kind in "bcSUMm"):
        raise DataError(f"{what} must be numbers of shape [rows, options], not {rows.shape}")
    if not is_array:
        rows = [_vector(row, what, place, index) for index, row in enumerate(rows)]
    widths = np.full(len(rows), rows.shape[1]) if is_array else np.fromiter(map(len, rows), np.intp)
    refuse_any((widths < 1) | (widths > MAX_OPTIONS), place, f"give 1 to {MAX_OPTIONS:,} {what}")
    table = np.full((len(rows), widths.max(initial=0)), fill, np.float32)
    if len(rows):
        flat = rows.ravel() if is_array else np.concatenate(rows)
        with np.errstate(over="ignore"):
            table[np.arange(table.shape[1]) < widths[:, None]] = flat
    return table, widths


def checked_logits(rows: Any, place: Place) -> tuple[Floats, NDArray[np.intp]]:
    """Trailing -inf is padding."""
    values, _ = padded(rows, -np.inf, "logits", place)
    used = values != -np.inf
    widths = used.sum(1)
    expected = np.arange(values.shape[1]) < np.maximum(widths, 1)[:, None]
    bad = expected & ~(np.abs(values) <= _LARGEST_LOGIT)
    refuse_any(bad.any(1), place, f"logits must be finite, and no larger than {_LARGEST_LOGIT:g}")
    return values, widths


def logits_of_probabilities(rows: Any, place: Place) -> Floats:
    shares, widths = _distributions(rows, "probabilities", place)
    # A zero is taken for a value that rounding lost, or its option could never recover.
    floor = float(shares[shares > 0].min(initial=_LEAST_ROUNDED)) / 4
    logits = np.log(np.maximum(shares, floor, dtype=float)).astype(np.float32)
    logits[np.arange(shares.shape[1]) >= widths[:, None]] = -np.inf
    return logits


def checked_targets(labels: Any, widths: NDArray[np.intp], place: Place) -> Floats:
    """From an index or a distribution for each row. An unlabelled row is all zeros."""
    targets = np.zeros((len(widths), widths.max(initial=0)), np.float32)
    if labels is None:
        return targets
    if not hasattr(labels, "__len__") or len(labels) != len(widths):
        raise DataError(f"give one label for each of the {len(widths):,} rows, not {brief(labels)}")
    labels = np.asarray(labels) if hasattr(labels, "__array__") else labels
    is_numeric = isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype != object
    if not is_numeric and any(map(_is_vector, labels)):
        absent = np.array([isinstance(label, int) and label == UNLABELLED for label in labels])
        if absent.any():
            labels = [
                [1] if is_absent else it for it, is_absent in zip(labels, absent, strict=True)
            ]
        shares, _ = _distributions(labels, "target probabilities", place)
        beyond = (shares > 0) & (np.arange(shares.shape[1]) >= widths[:, None])
        refuse_any(beyond.any(1), place, "the target gives weight to an option that is not there")
        shared = min(shares.shape[1], targets.shape[1])
        targets[:, :shared] = (shares / shares.sum(1, keepdims=True))[:, :shared]
        return targets * ~absent[:, None]
    index = _indices(labels)
    bad = ~((index >= UNLABELLED) & (index < widths) & (index == np.round(index)))
    if bad.any():
        row = int(bad.argmax())
        wanted = f"an index from 0 to {widths[row] - 1}"
        raise DataError(f"{place(row)}: the label must be {wanted}, not {brief(labels[row])}")
    (labelled,) = np.nonzero(index != UNLABELLED)
    targets[labelled, index[labelled].astype(np.intp)] = 1
    return targets


def _is_vector(label: object) -> bool:
    return isinstance(label, list | tuple) or bool(getattr(label, "ndim", 0))


def _indices(labels: Sequence[Any]) -> NDArray[np.float64]:
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "biuf":
        return labels.astype(float)
    usable: Any = (int, float, np.number, np.bool_)
    return np.array(
        [n if isinstance(n, usable) and abs(n) < 1e9 else np.nan for n in labels], float
    )


def _distributions(rows: Any, what: str, place: Place) -> tuple[Floats, NDArray[np.intp]]:
    shares, widths = padded(rows, 0, what, place)
    is_valid = (shares >= 0).all(1) & (np.abs(shares.sum(1) - 1) <= 0.02 + widths * 5e-5)
    refuse_any(~is_valid, place, f"{what} must be non-negative and sum to 1")
    return shares, widths


def _vector(row: Any, what: str, place: Place, index: int) -> NDArray[Any]:
    try:
        vector = np.asarray(row)
    except ValueError:
        vector = np.empty((0, 0))
    if vector.ndim != 1 or vector.dtype.kind not in "iuf":
        raise DataError(f"{place(index)}: {what} must be a list of numbers, not {brief(row)}")
    return vector
