"""Checking how a run is to be measured: the draws, the seed, the bins and users' own metrics."""

from collections.abc import Mapping

from laya_jax.errors import ArgumentError, InputTypeError, brief, require_count, require_type
from laya_jax.logits.predictions import Predictions
from laya_jax.logits.table import Logits
from laya_jax.metrics.registry import MetricFunction, described, with_own
from laya_jax.metrics.summary import Measuring

_MAX_BINS = 1000


def require_settings(bins: int, metrics: Mapping[str, MetricFunction] | None) -> None:
    """What can be checked before a model has run."""
    if require_count("bins", bins) > _MAX_BINS:
        raise ArgumentError(f"bins must be at most {_MAX_BINS:,}, not {bins:,}")
    for name, function in require_type("metrics", metrics or {}, Mapping, '{"name": f}').items():
        if not isinstance(name, str) or name in {"n", *described()}:
            raise ArgumentError(f"{brief(name)} cannot name a metric; it is taken, or no string")
        if not callable(function):
            raise InputTypeError(f"the metric {name!r} must be a function, not {brief(function)}")


def measuring(
    draws: int,
    seed: int,
    bins: int,
    metrics: Mapping[str, MetricFunction] | None,
    labelled: Logits,
    predictions: Predictions,
) -> Measuring:
    """The settings, checked."""
    require_settings(bins, metrics)
    table = with_own(metrics, predictions.probabilities, labelled)
    return Measuring(
        require_count("draws", draws, 0), require_count("seed", seed, 0), int(bins), table
    )
