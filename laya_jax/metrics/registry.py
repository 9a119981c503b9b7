"""The table of metrics. An entry here reaches reports, slices, comparisons and gates.

The simplest entry is `from_function(f)`, for a function of probabilities and labels. Those that are
built in work from sums over rows instead, which is hundreds of times quicker.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from laya_jax.logits.column import Indices
from laya_jax.metrics import calibration_error
from laya_jax.metrics.bootstrap import Estimate, Floats, clipped, estimate, mean, padded
from laya_jax.metrics.outcomes import is_type
from laya_jax.metrics.sample import Sample


class Metric(NamedTuple):
    compute: Callable[[Sample], Estimate | None]  # None where the metric does not apply.
    has_baselines: bool = False  # Whether to give it for random and majority answers too.
    is_bounded: bool = True  # Whether one state can move it by only about one over their number.


def from_function(function: Callable[[Floats, Indices], float], **traits: bool) -> Metric:
    """A metric from `(probabilities, labels) -> float`, which is called once for each resample.

    `probabilities` is [N, K], with zeros beyond a row's options, and `labels` holds N indices.
    It returns NaN where it does not apply. `traits` are the other fields of `Metric`.
    """

    def compute(sample: Sample) -> Estimate | None:
        resampling, everything = sample.resampling, np.arange(len(sample.logits))
        drawn = (everything.repeat(it[resampling.block].astype(int)) for it in resampling.weights)
        probabilities, labels = sample.predictions.probabilities, sample.logits.labels
        draws = np.array([function(probabilities[rows], labels[rows]) for rows in drawn], float)
        return estimate(draws, *resampling.sizes()) if np.isfinite(draws[0]) else None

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
    if not (has_set := np.isfinite(sample.predictions.set_floor)).any():
        return None
    sets = sample.predictions.sets & np.isfinite(sample.logits.values)
    values = sets[np.arange(len(sets)), sample.logits.labels] if is_coverage else sets.sum(1)
    return sample.mean(values, has_set, is_rate=is_coverage)


# In the order that reports give them.
METRICS: dict[str, Metric] = {
    "accuracy": Metric(_accuracy, has_baselines=True),
    "choice_accuracy": Metric(partial(_accuracy, kind="choice"), has_baselines=True),
    "noul_accuracy": Metric(partial(_accuracy, kind="noul"), has_baselines=True),
    "score_accuracy": Metric(partial(_accuracy, kind="score"), has_baselines=True),
    "macro_f1": Metric(_macro_f1, has_baselines=True),
    "nll": Metric(lambda it: it.mean(it.outcomes.nll), has_baselines=True, is_bounded=False),
    "brier_multiclass": Metric(_brier_multiclass, has_baselines=True),
    "score_mae": Metric(lambda it: it.mean(it.score_errors[0]), has_baselines=True),
    "score_rps": Metric(lambda it: it.mean(it.score_errors[1]), has_baselines=True),
    "mean_confidence": Metric(_mean_confidence),
    "ece": Metric(lambda it: calibration_error.equal_width(*it.confidence)),
    "ece_equal_mass": Metric(lambda it: calibration_error.equal_mass(*it.confidence)),
    "ece_smooth": Metric(lambda it: calibration_error.smooth(*it.confidence)),
    "brier": Metric(_brier),
    "aurc": Metric(lambda it: it.ranking.aurc()),
    "selective_accuracy@50": Metric(lambda it: it.ranking.accuracy_at(0.5)),
    "selective_accuracy@80": Metric(lambda it: it.ranking.accuracy_at(0.8)),
    "coverage": Metric(_coverage),
    "selective_risk": Metric(_selective_risk),
    "set_coverage": Metric(partial(_of_sets, is_coverage=True)),
    "set_size": Metric(partial(_of_sets, is_coverage=False)),
    "flip_rate": Metric(lambda it: it.mean(it.logits.flips.astype(float), is_rate=True)),
}


def compute_metrics(sample: Sample, *, baselines_only: bool = False) -> dict[str, Estimate]:
    wanted = {name: it for name, it in METRICS.items() if it.has_baselines or not baselines_only}
    return {name: found for name, it in wanted.items() if (found := it.compute(sample))}
