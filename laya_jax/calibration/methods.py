"""The table of calibration methods. An entry here reaches `calibrate` and its command.

The simplest entry is `from_function(fit)`, for a function of the training rows. The built-in
ones fit all folds at once, through `Fitter`.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from laya_jax.calibration import binning
from laya_jax.calibration.fitter import (
    MIN_MAP_ROWS,
    MIN_ROWS,
    MIN_VECTOR_ROWS,
    Fitter,
    TemperatureGroups,
)
from laya_jax.calibration.rules import Calibration, FunctionCalibration
from laya_jax.calibration.temperatures import Temperatures, parse_temperatures
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Floats

Apply = Callable[[Logits], Floats]  # To probabilities [N, K], with zeros beyond a row's options.


class Method(NamedTuple):
    """One of `fit` and `fit_map` is given."""

    # The calibration for all the rows, and then one without each fold.
    fit: Callable[[Fitter], list[Calibration]] | None = None
    # For a map of the top probability, on top of the best other method: its values for each bin.
    fit_map: binning.MapKind | None = None
    is_portable: bool = False  # Whether upstream can apply it.
    missing: Callable[[Fitter], str | None] = lambda _: None  # What it needs and the rows lack.
    auto_tries: Callable[[Fitter], bool] = lambda _: True  # Whether it is worth "auto"'s trying.
    temperatures: Callable[[Fitter], TemperatureGroups] | None = None  # For the fit's table.


def from_function(
    fit: Callable[[Logits], Apply | Calibration], *, auto: bool = False, is_portable: bool = False
) -> Method:
    """A method from `fit(train)`, which is called for all the rows and then without each fold.

    It may return a function from `Logits` to probabilities, which can be cross-validated, reported
    and given guarantees. To be saved or served by an agent, it must return a `Calibration`.
    Either takes the place of all that was served. `auto` says whether the method "auto" tries it
    too, and `is_portable` whether upstream can apply what it returns.
    """

    def fit_each_fold(fitter: Fitter) -> list[Calibration]:
        folds = fitter.resampling
        fitted = (fit(fitter.logits.take(weights[folds.block] > 0)) for weights in folds.weights)
        return [
            _clamped(it) if isinstance(it, Calibration) else FunctionCalibration(function=it)
            for it in fitted
        ]

    return Method(fit_each_fold, is_portable=is_portable, auto_tries=lambda _: auto)


def _clamped(fitted: Calibration) -> Calibration:
    """As its file would be served, so that its held-out figures are true of that."""

    def clamp(temperatures: Temperatures) -> Temperatures:
        return parse_temperatures(temperatures.to_tables(), "the method's fit")

    languages = {code: clamp(it) for code, it in fitted.languages.items()}
    return dataclasses.replace(fitted, temperatures=clamp(fitted.temperatures), languages=languages)


def _missing_languages(fitter: Fitter) -> str | None:
    wanted = f"{MIN_ROWS} rows of one language, named in a 'language' column"
    return None if fitter.languages.groups else wanted


def _missing_questions(fitter: Fitter, rows: int = MIN_ROWS) -> str | None:
    groups = fitter.vector_groups if rows == MIN_VECTOR_ROWS else fitter.questions.groups
    return None if groups else f"{rows} rows of one question with the same options"


def _missing_option_buckets(fitter: Fitter) -> str | None:
    return None if fitter.map_groups else f"{MIN_MAP_ROWS} rows in one option bucket"


def _names_questions(fitter: Fitter) -> bool:
    return all(key.id is not None for key in fitter.logits.questions.values)


def _by_option(*, scales_each_option: bool) -> Method:
    return Method(
        partial(Fitter.by_option, scales_each_option=scales_each_option),
        missing=partial(_missing_questions, rows=MIN_VECTOR_ROWS),
        auto_tries=_names_questions,
    )


# Simplest first: "auto" walks down the table, and takes a method only if it is clearly better.
METHODS: dict[str, Method] = {
    "type": Method(Fitter.by_type, is_portable=True, temperatures=lambda it: it.types),
    "bucket": Method(
        Fitter.by_option_bucket,
        is_portable=True,
        auto_tries=lambda it: len(it.option_buckets.groups) > len(it.types.groups),
        temperatures=lambda it: it.option_buckets,
    ),
    "language": Method(
        Fitter.by_language,
        missing=_missing_languages,
        auto_tries=lambda it: len(it.language_column.values) > 1,
        temperatures=lambda it: it.languages,
    ),
    "question": Method(
        Fitter.by_question,
        missing=_missing_questions,
        auto_tries=lambda it: (
            _names_questions(it) and len(it.logits.questions.values) > len(it.logits.buckets.values)
        ),
        temperatures=lambda it: it.questions,
    ),
    "bias": _by_option(scales_each_option=False),
    "vector": _by_option(scales_each_option=True),
    "isotonic": Method(fit_map=binning.ISOTONIC, is_portable=True, missing=_missing_option_buckets),
    "histogram": Method(
        fit_map=binning.HISTOGRAM, is_portable=True, missing=_missing_option_buckets
    ),
}


def method_names() -> list[str]:
    """With the searches: "auto" tries every method, and "temperature" the portable temperatures."""
    return ["auto", "none", "temperature", *METHODS]
