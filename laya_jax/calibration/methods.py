"""The table of calibration methods. An entry here reaches `calibrate` and its command.

The simplest entry is `from_function(fit)`, for a function of the training rows. The built-in
ones fit all folds at once, through `Fitter`.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from laya_jax.calibration import binning, vector
from laya_jax.calibration.fitter import (
    MIN_MAP_ROWS,
    MIN_ROWS,
    MIN_VECTOR_ROWS,
    Fitter,
    TemperatureGroups,
)
from laya_jax.calibration.rules import Calibration, FunctionCalibration
from laya_jax.calibration.temperatures import Clamp, Temperatures, parse_temperatures
from laya_jax.errors import ArgumentError, InputTypeError, brief, require_choice
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Floats
from laya_jax.prompt.questions import MAX_OPTIONS

Apply = Callable[[Logits], Floats]  # To probabilities [N, K], with zeros beyond a row's options.
FitFunction = Callable[[Logits], Apply | Calibration]
Methods = str | FitFunction | Sequence[str | FitFunction] | Mapping[str, str | FitFunction]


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


def from_function(fit: FitFunction, *, auto: bool = False, is_portable: bool = False) -> Method:
    """A method from `fit(train)`, which is called for all the rows and then without each fold.

    It may return a function from `Logits` to probabilities, which can be cross-validated, reported
    and given guarantees. To be saved or served by an agent, it must return a `Calibration`.
    Either takes the place of all that was served. `auto` says whether the method "auto" tries it
    too, and `is_portable` whether upstream can apply what it returns.
    """

    def fit_each_fold(fitter: Fitter) -> list[Calibration]:
        folds = fitter.resampling
        fitted = (fit(fitter.logits.take(weights[folds.block] > 0)) for weights in folds.weights)
        return [_as_calibration(it, fitter.clamp) for it in fitted]

    return Method(fit_each_fold, is_portable=is_portable, auto_tries=lambda _: auto)


def _as_calibration(fitted: Apply | Calibration, limits: Clamp) -> Calibration:
    if not isinstance(fitted, Calibration):
        if not callable(fitted):
            raise InputTypeError(
                "a calibration method must return a function from Logits to probabilities, or a "
                f"Calibration, not {type(fitted).__name__}"
            )
        return FunctionCalibration(function=fitted)

    def clamp(temperatures: Temperatures) -> Temperatures:
        return parse_temperatures(temperatures.to_tables(), "the method's fit", clamp=limits)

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


def _by_option(fit: vector.OptionFit, most_options: int = MAX_OPTIONS) -> Method:
    return Method(
        partial(Fitter.by_option, fit=fit),
        missing=partial(_missing_questions, rows=MIN_VECTOR_ROWS),
        auto_tries=lambda it: all(len(key.options) <= most_options for key in it.vector_groups),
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
    "mixture": Method(
        Fitter.with_uniform,
        missing=lambda it: (
            None if it.mixture_groups else f"{MIN_VECTOR_ROWS} rows in one option bucket"
        ),
    ),
    "bias": _by_option(vector.fit_bias),
    "vector": _by_option(vector.fit_vector),
    "one_vs_rest": _by_option(vector.fit_one_vs_rest),
    # With more options, its many weights take long to fit and are nearly all prior.
    "matrix": _by_option(vector.fit_matrix, most_options=20),
    "isotonic": Method(fit_map=binning.ISOTONIC, is_portable=True, missing=_missing_option_buckets),
    "histogram": Method(
        fit_map=binning.HISTOGRAM, is_portable=True, missing=_missing_option_buckets
    ),
}


def method_names() -> list[str]:
    """With the searches: "auto" tries every method, and "temperature" the portable temperatures."""
    return ["auto", "none", "temperature", *METHODS]


def parse_methods(given: Methods) -> dict[str, str | Method]:
    """Each by the name that results give it. A string stands for a built-in method or search."""
    listed: Any = given if isinstance(given, Mapping | list | tuple) else [given]
    pairs = listed.items() if isinstance(listed, Mapping) else ((_name(it), it) for it in listed)
    methods: dict[str, str | Method] = {}
    for name, method in pairs:
        is_taken = name in methods or (name in method_names() and name != method)
        unique = f"{name}_{len(methods) + 1}" if is_taken else str(name)
        is_own = callable(method)
        methods[unique] = (
            from_function(method) if is_own else require_choice("method", method, method_names())
        )
    if not methods:
        raise ArgumentError(f"give at least one method, not {brief(given)}")
    return methods


def _name(method: Any) -> str:
    named = getattr(method, "func", method)
    own = getattr(named, "__name__", type(named).__name__)
    return method if isinstance(method, str) else own.strip("<>")
