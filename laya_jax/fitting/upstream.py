"""Upstream's fitting functions, with its arguments, minimum counts and results.

A record is (type id, raw logits, target distribution[, option count]). A `Logits` table does too.
"""

import dataclasses
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from laya_jax.calibration.calibration import (
    ABSTAIN_ALWAYS,
    Bins,
    Calibration,
    changed_buckets,
    dropped_from,
    invalidate,
)
from laya_jax.calibration.file import parse_binning
from laya_jax.calibration.rules import rounded
from laya_jax.calibration.temperatures import CLAMP, Temperatures, parse_temperatures
from laya_jax.errors import ArgumentError, CalibrationWarning, DataError, brief, require_count, warn
from laya_jax.fitting.binning import HISTOGRAM, fit_maps
from laya_jax.fitting.reuse import recording_fit
from laya_jax.fitting.temperature_fit import FLAT_PRIOR, fit_groups, tabulate_slopes
from laya_jax.logits.external import labelled_logits
from laya_jax.logits.labels import naming_rows
from laya_jax.logits.table import LabelledRows, Logits
from laya_jax.metrics.bootstrap import Floats, Resampling
from laya_jax.metrics.calibration_error import equal_width
from laya_jax.prompt.questions import QUESTION_TYPES, type_of

_MIN_TYPE_ROWS, _MIN_BUCKET_ROWS = 10, 2000
_FOLDS = 5


def fit_temperatures(
    records: LabelledRows, compute_ece: bool = False, seed: int = 0
) -> dict[str, Any]:
    """Fit a temperature for each type with 10 records and each option bucket with 2,000.

    Args:
        records: Labelled `Logits` or their file, or a (type id, logits, target) for each row.
        compute_ece: Whether to add a `report`, cross-validated over all records.
        seed: Fixes its folds.

    Returns:
        A dict of `temperature`, `temperature_by_options`, `n_by_bucket` and `temperature_clamped`.

    Raises:
        DataError: If a record is malformed.
    """
    return _fit_temperatures(records, Temperatures(), compute_ece, seed)


def refit_temperatures(
    old: Calibration, records: LabelledRows, compute_ece: bool, seed: int
) -> tuple[Calibration, dict[str, Any]]:
    table = _table(records)
    result = _fit_temperatures(table, old.temperatures, compute_ece, seed)
    fitted = Temperatures(tuple(result["temperature"]), dict(result["temperature_by_options"]))
    stale = changed_buckets(old, fitted)
    new = _updated(old, table, "temperature", stale, temperatures=fitted)
    return new, result


def refit_binning(
    old: Calibration, records: LabelledRows, min_bucket_n: int
) -> tuple[Calibration, dict[str, Bins]]:
    table = _table(records)
    fitted = _histograms(table, Calibration(old.temperatures), HISTOGRAM.bins, min_bucket_n)
    new = _updated(old, table, "histogram", set(fitted), binning={**old.binning, **fitted})
    return new, fitted


def _updated(
    old: Calibration, table: Logits, method: str, stale_buckets: set[str], **changes: Any
) -> Calibration:
    # These fits see temperatures alone, so a question's own scaling would not suit them.
    new = dataclasses.replace(invalidate(old, "fit", stale_buckets), **changes)
    new = recording_fit(new, old, table, method)
    if new.binning != old.binning and not all(source.weights for source in table.sources.values):
        # Bare records have no texts, by which later logits of the same rows would be known.
        new = dataclasses.replace(new, provenance=new.provenance._replace(is_complete=False))
    for note in dropped_from(new, old):
        warn(note, CalibrationWarning)
    return new


def _fit_temperatures(
    records: LabelledRows, served: Temperatures, compute_ece: bool, seed: int | None
) -> dict[str, Any]:
    """Whatever the records cannot speak for is kept from `served`."""
    table, seed = _table(records), require_count("seed", seed or 0, 0)
    buckets = table.buckets
    resampling = Resampling.folds(table.states, _FOLDS, seed)
    slopes, fitted = tabulate_slopes(table), dict[str, Floats]()
    for groups in (
        table.questions.map(lambda key: str(key.type)).groups(_MIN_TYPE_ROWS),
        buckets.groups(_MIN_BUCKET_ROWS),
    ):
        if groups:
            fitted |= fit_groups(slopes, groups, resampling, dict.fromkeys(groups, 1.0), FLAT_PRIOR)

    def temperatures(resample: int) -> Temperatures:
        new = {name: float(np.clip(each[resample], *CLAMP)) for name, each in fitted.items()}
        by_type = tuple(map(new.get, QUESTION_TYPES, served.by_type))
        stale = [bucket for bucket in buckets.values if type_of(bucket) in new]
        kept = {bucket: t for bucket, t in served.by_options.items() if bucket not in stale}
        return Temperatures(by_type, kept | {name: new[name] for name in stale if name in new})

    result: dict[str, Any] = {
        "temperature": list(temperatures(0).by_type),
        "temperature_by_options": temperatures(0).by_options,
        "n_by_bucket": {bucket: len(rows) for bucket, rows in buckets.groups().items()},
        "temperature_clamped": {
            name: {
                "fitted": float(each[0]),
                "applied": CLAMP[0] if each[0] < CLAMP[0] else CLAMP[1],
                "bound": "min" if each[0] < CLAMP[0] else "max",
            }
            for name, each in fitted.items()
            if not CLAMP[0] <= each[0] <= CLAMP[1]
        },
    }
    if compute_ece:
        after = np.empty(len(table))
        for fold in range(resampling.weights.shape[1]):
            rows = resampling.block == fold
            after[rows] = Calibration(temperatures(1 + fold)).apply(table.take(rows)).confidence
        result["report"] = {
            "ece_before": _ece(table, Calibration(served).apply(table).confidence),
            "ece_after": _ece(table, after),
            "n": float(len(table)),
            "n_eval": float(len(table)),
            "buckets_excluded_from_eval": [],
        }
    return result


def fit_binning_map(
    records: LabelledRows,
    temperature: Sequence[float],
    temperature_by_options: Mapping[str, float],
    *,
    bins: int = 15,
    min_bucket_n: int = 200,
) -> dict[str, Bins]:
    """Find the accuracy in each bin of the top probability.

    Args:
        records: As for `fit_temperatures`.
        temperature, temperature_by_options: The temperatures to apply first.
        bins: The number of bins, which are of equal width.
        min_bucket_n: The fewest records with which an option bucket gets a map.

    Returns:
        For each such option bucket, a dict of `bins` and `values`.

    Raises:
        DataError: If a record is malformed.
    """
    tempered = _calibration(temperature, temperature_by_options)
    return _histograms(_table(records), tempered, require_count("bins", bins), min_bucket_n)


def _histograms(
    table: Logits, tempered: Calibration, bins: int, min_bucket_n: int
) -> dict[str, Bins]:
    groups = table.buckets.groups(require_count("min_bucket_n", min_bucket_n))
    kind, resampling = HISTOGRAM._replace(bins=bins), Resampling.once(len(table))
    return fit_maps(kind, tempered.apply(table).confidence, _correct(table), groups, resampling)[0]


def fit_abstention_thresholds(
    records: LabelledRows,
    temperature: Sequence[float],
    temperature_by_options: Mapping[str, float],
    *,
    binning_map: Mapping[str, Bins] | None = None,
    target_error: float = 0.1,
    min_bucket_n: int = 100,
    conservative: bool = True,
) -> dict[str, float]:
    """Find the lowest confidence at which the error seen meets a target.

    This gives no guarantee on new data, as `calibrate(target_error=...)` does.

    Args:
        records, temperature, temperature_by_options, min_bucket_n: As for `fit_binning_map`.
        binning_map: A map to apply to the confidence.
        target_error: The greatest share of accepted answers that may be wrong.
        conservative: Whether to count one more error than was seen.

    Returns:
        A threshold for each option bucket, as `min_confidence` takes them.

    Raises:
        DataError: If a record is malformed.
        ArgumentError: If the target is not from 0 to 1.
    """
    if not isinstance(target_error, numbers.Real) or not 0 <= target_error <= 1:
        raise ArgumentError(f"target_error must be from 0 to 1, not {brief(target_error)}")
    table, thresholds = _table(records), {}
    calibration = dataclasses.replace(
        _calibration(temperature, temperature_by_options), binning=parse_binning(binning_map)
    )
    confidence, wrong = rounded(calibration.apply(table).confidence), 1 - _correct(table)
    groups = table.buckets.groups(require_count("min_bucket_n", min_bucket_n))
    for bucket, rows in groups.items():
        levels, level, counts = np.unique(
            -confidence[rows], return_inverse=True, return_counts=True
        )
        errors = np.bincount(level, wrong[rows]).cumsum()
        meets = (errors + conservative) / (counts.cumsum() + conservative) <= target_error
        thresholds[bucket] = float(-levels[meets][-1]) if meets.any() else ABSTAIN_ALWAYS
        if not meets.any():
            warn(
                f"no threshold brings {bucket} to an error of {target_error:g}; it abstains on all",
                CalibrationWarning,
            )
    return thresholds


def _table(records: LabelledRows) -> Logits:
    if isinstance(records, str | os.PathLike):
        return labelled_logits(records)
    if isinstance(records, Logits):
        return labelled_logits(records) if len(records) else records
    kinds, logits, targets = [], [], []
    for index, record in enumerate(records):
        try:
            kind, values, target, *count = record
            (count,) = count or [len(values)]
            if not (kind >= 0 and 1 <= count <= len(values) == len(target)):
                raise ValueError
            kinds.append(QUESTION_TYPES[kind])
            logits.append(values[:count])
            targets.append(target[:count])
        except (TypeError, ValueError, IndexError):
            raise DataError(
                f"records[{index}] must be (type id from 0 to 2, logits, a target as long[, option "
                f"count]), not {brief(record)}"
            ) from None
    with naming_rows("the records", "records[{}]".format):
        return Logits.from_logits(logits, targets, types=kinds)


def _calibration(by_type: Sequence[float], by_options: Mapping[str, float]) -> Calibration:
    tables = {"temperature": list(by_type), "temperature_by_options": by_options}
    return Calibration(parse_temperatures(tables, "the temperatures"))


def _correct(table: Logits) -> Floats:
    answers = table.values.argmax(1) if len(table) else np.zeros(0, np.intp)
    return table.credit[np.arange(len(table)), answers].astype(float)


def _ece(table: Logits, confidence: Floats) -> float:
    resampling = Resampling.once(len(table))
    return equal_width(resampling, confidence, _correct(table)).value if len(table) else math.nan
