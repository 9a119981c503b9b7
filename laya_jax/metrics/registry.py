"""The table of metrics. An entry here reaches reports, slices, comparisons and gates.

The simplest entry is `from_function(f)`, for a function of probabilities and labels. Those that are
built in work from sums over rows instead, which is hundreds of times quicker.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from laya_jax.errors import InputTypeError, brief
from laya_jax.logits.column import Indices
from laya_jax.logits.table import Logits
from laya_jax.metrics import calibration_error, detection
from laya_jax.metrics.bootstrap import Estimate, Floats, clipped, estimate, mean, padded
from laya_jax.metrics.outcomes import is_type
from laya_jax.metrics.sample import Sample

MetricFunction = Callable[[Floats, Indices], float]

_MOST_UNDEFINED, _TRIED_PARTS = 0.05, 100


class Metric(NamedTuple):
    compute: Callable[[Sample], Estimate | None]  # None where the metric does not apply.
    has_baselines: bool = False  # Whether to give it for random and majority answers too.
    is_bounded: bool = True  # Whether one state can move it by only about one over their number.
    meaning: str = ""
    best: str | None = None  # "high" or "low", if either is better.


def from_function(function: MetricFunction, **traits: Any) -> Metric:
    """A metric from `(probabilities, labels) -> float`, which is called once for each resample.

    `probabilities` is [N, K], with zeros beyond a row's options, and `labels` holds N indices.
    It returns NaN where it does not apply. `traits` are the other fields of `Metric`.
    """

    def measured(probabilities: Floats, labels: Indices) -> float:
        try:
            return function(probabilities, labels)
        except ValueError:  # As scikit-learn's metrics say that a slice or resample lacks a class.
            return np.nan

    def compute(sample: Sample) -> Estimate | None:
        resampling, everything = sample.resampling, np.arange(len(sample.logits))
        drawn = (everything.repeat(it[resampling.block].astype(int)) for it in resampling.weights)
        probabilities, labels = sample.predictions.probabilities, sample.logits.labels
        draws = np.array([measured(probabilities[rows], labels[rows]) for rows in drawn], float)
        if not np.isfinite(draws[0]):
            return None
        if (~np.isfinite(draws)).mean() > _MOST_UNDEFINED:
            return Estimate(draws, *resampling.sizes(), caveat="it is undefined in many resamples")
        return estimate(draws, *resampling.sizes())

    return Metric(compute, **traits)


def _accuracy(sample: Sample, kind: str | None = None) -> Estimate | None:
    rows, correct = is_type(sample.logits, kind) if kind else True, sample.outcomes.correct
    found = sample.mean(correct, rows, is_rate=True)
    return found and found._replace(hits=correct[sample.resampling.observed & rows])


def _macro_f1(sample: Sample) -> Estimate:
    return sample.classes.macro_f1(sample.logits, sample.outcomes.predicted, sample.resampling)


def _brier_multiclass(sample: Sample) -> Estimate | None:
    return sample.mean(np.square(sample.predictions.probabilities - sample.logits.targets).sum(1))


def _mean_confidence(sample: Sample) -> Estimate | None:
    found = sample.mean(sample.outcomes.confidence)
    return found and clipped(padded(found))


def _brier(sample: Sample) -> Estimate | None:
    resampling, confidence, correct = sample.confidence
    return mean(resampling, np.square(confidence - correct))


def _coverage(sample: Sample) -> Estimate | None:
    threshold = sample.predictions.min_confidence
    return sample.mean(sample.outcomes.confidence >= threshold, threshold >= 0, is_rate=True)


def _selective_risk(sample: Sample) -> Estimate | None:
    accepted = sample.outcomes.confidence >= sample.predictions.min_confidence
    return sample.mean(1 - sample.outcomes.correct, accepted, is_rate=True)


def _of_sets(sample: Sample, *, is_coverage: bool) -> Estimate | None:
    if not (has_set := sample.predictions.has_set).any():
        return None
    return sample.mean(sample.set_outcomes[not is_coverage], has_set, is_rate=is_coverage)


def _overconfidence(sample: Sample) -> Estimate | None:
    resampling, confidence, correct = sample.confidence
    found = mean(resampling, confidence - correct)
    return found and padded(found)


def _ece_classwise(sample: Sample) -> Estimate | None:
    logits, probabilities = sample.logits, sample.predictions.probabilities
    classes = sample.classes.of_each_option(logits)
    return calibration_error.classwise(
        sample.resampling, probabilities, logits.targets, classes, sample.bins
    )


def _high(compute: Callable[[Sample], Estimate | None], meaning: str, **traits: bool) -> Metric:
    return Metric(compute, meaning=meaning, best="high", **traits)


def _low(compute: Callable[[Sample], Estimate | None], meaning: str, **traits: bool) -> Metric:
    return Metric(compute, meaning=meaning, best="low", **traits)


# In the order that reports give them.
METRICS: dict[str, Metric] = {
    "accuracy": _high(_accuracy, "The share of answers that are right.", has_baselines=True),
    **{
        f"{kind}_accuracy": _high(
            partial(_accuracy, kind=kind), f"The same for {kind} questions.", has_baselines=True
        )
        for kind in ("choice", "noul", "score")
    },
    "macro_f1": _high(_macro_f1, "F1, with each option weighing the same.", has_baselines=True),
    "nll": _low(
        lambda it: it.mean(it.outcomes.nll),
        "Minus the log of the label's probability.",
        has_baselines=True,
        is_bounded=False,
    ),
    "brier_multiclass": _low(
        _brier_multiclass, "The squared error of all the probabilities.", has_baselines=True
    ),
    "score_mae": _low(
        lambda it: it.mean(it.score_errors[0]),
        "How many levels a score is off by.",
        has_baselines=True,
    ),
    "score_rps": _low(
        lambda it: it.mean(it.score_errors[1]),
        "The squared error of a score's cumulative probabilities.",
        has_baselines=True,
    ),
    "mean_confidence": Metric(_mean_confidence, meaning="The mean confidence of the answers."),
    "overconfidence": Metric(_overconfidence, meaning="Confidence less accuracy. Nought is best."),
    "ece": _low(
        lambda it: calibration_error.equal_width(*it.confidence, it.bins),
        "How far confidence strays from accuracy, in bins of equal width.",
    ),
    "ece_equal_mass": _low(
        lambda it: calibration_error.equal_mass(*it.confidence, it.bins),
        "The same in bins that hold equally many answers.",
    ),
    "ece_smooth": _low(
        lambda it: calibration_error.smooth(*it.confidence), "The same with smoothing for bins."
    ),
    "ece_classwise": _low(_ece_classwise, "The same for each option's own probability, averaged."),
    "brier": _low(_brier, "The squared error of the confidence."),
    "auroc": _high(
        lambda it: it.ranking.auroc(),
        "The chance that a right answer is more confident than a wrong one.",
    ),
    "aurc": _low(lambda it: it.ranking.aurc(), "The area under risk against coverage."),
    "selective_accuracy@50": _high(
        lambda it: it.ranking.accuracy_at(0.5), "The accuracy of the more confident half."
    ),
    "selective_accuracy@80": _high(
        lambda it: it.ranking.accuracy_at(0.8), "That of the most confident 80%."
    ),
    "coverage": _high(_coverage, "The share of answers that do not abstain."),
    "selective_risk": _low(_selective_risk, "The share of those that are wrong."),
    "set_coverage": Metric(
        partial(_of_sets, is_coverage=True), meaning="How often the set holds the label."
    ),
    "set_size": _low(partial(_of_sets, is_coverage=False), "The mean number of options in a set."),
    "flip_rate": _low(
        lambda it: it.mean(it.logits.flips.astype(float), is_rate=True),
        "How often another order of the options changes the answer.",
    ),
}


def described() -> dict[str, tuple[str, str | None]]:
    """Each built-in metric's meaning, and which end of it is better."""
    return {name: (it.meaning, it.best) for name, it in METRICS.items()} | detection.METRICS


def with_own(
    functions: Mapping[str, MetricFunction] | None, probabilities: Floats, logits: Logits
) -> dict[str, Metric]:
    """The table with a user's metrics. One that applies to no question raises its error."""
    for name, function in (functions or {}).items():
        parts = [np.arange(len(logits)), *logits.questions.groups().values()][:_TRIED_PARTS]
        for number, rows in enumerate(parts, start=1):
            width = np.isfinite(logits.values[rows]).sum(1).max()
            try:
                value = function(probabilities[rows, :width], logits.labels[rows])
                break
            except ValueError as error:
                if number == len(parts):
                    error.add_note(f"This came from the metric {name!r}.")
                    raise
        if value is None or isinstance(value, str) or np.ndim(value):
            raise InputTypeError(f"the metric {name!r} must return a number, not {brief(value)}")
    return METRICS | {name: from_function(it) for name, it in (functions or {}).items()}


def compute_metrics(sample: Sample, metrics: Mapping[str, Metric] = METRICS) -> dict[str, Estimate]:
    return {name: found for name, it in metrics.items() if (found := it.compute(sample))}
