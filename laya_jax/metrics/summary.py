"""Every metric of a set of predictions, with intervals and baselines."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laya_jax.logits.table import Logits
from laya_jax.metrics import calibration_error
from laya_jax.metrics.bootstrap import (
    DRAWS,
    Array,
    Estimate,
    Resampling,
    clipped,
    mean,
    missing_intervals,
    padded,
)
from laya_jax.metrics.classes import Classes
from laya_jax.metrics.outcomes import Outcomes, Predictions, is_type, score_errors
from laya_jax.metrics.pseudo import PseudoStates, Sample
from laya_jax.metrics.selective import Ranking

METRICS = (
    *("accuracy", "choice_accuracy", "noul_accuracy", "score_accuracy", "macro_f1"),
    *("nll", "brier_multiclass", "score_mae", "score_rps"),
    *("mean_confidence", "ece", "ece_equal_mass", "ece_smooth", "brier"),
    *("aurc", "selective_accuracy@50", "selective_accuracy@80"),
    *("coverage", "selective_risk", "set_coverage", "set_size", "flip_rate"),
)


class Figure(NamedTuple):
    """A metric with its number of rows, its 95% interval, and what two baselines would score."""

    value: float
    n: int
    low: float | None = None
    high: float | None = None
    random: float | None = None
    majority: float | None = None


class Summary(NamedTuple):
    figures: dict[str, Figure]
    notes: tuple[str, ...]  # Why intervals are missing.


def figure_of(estimate: Estimate, *baselines: Estimate | None) -> Figure:
    others = [baseline and baseline.value for baseline in baselines]
    return Figure(estimate.value, estimate.n, *(estimate.interval or (None, None)), *others)


def summarise(
    logits: Logits, predictions: Predictions, draws: int = DRAWS, seed: int = 0
) -> Summary:
    """The metrics that apply to these rows, all of which have labels."""
    classes = Classes(logits)
    resampling = Resampling.bootstrap(logits.states, draws, seed)
    found = estimates(PseudoStates(resampling, seed).added_to(logits, predictions), classes)
    random, majority = _baselines(logits, classes, seed)
    return Summary(
        {name: figure_of(it, random.get(name), majority.get(name)) for name, it in found.items()},
        tuple(missing_intervals(found)),
    )


def estimates(resampled: Sample, classes: Classes) -> dict[str, Estimate]:
    logits, predictions, sample = resampled
    outcomes = Outcomes.of(logits, predictions)
    rows = confidence_rows(logits)
    judged = sample.take(rows), outcomes.confidence[rows], outcomes.correct[rows]
    ranking, confidence = Ranking(*judged), mean(sample, outcomes.confidence)
    found = _quality(logits, predictions.probabilities, outcomes, sample, classes) | {
        "mean_confidence": confidence and clipped(padded(confidence)),
        "ece": calibration_error.equal_width(*judged),
        "ece_equal_mass": calibration_error.equal_mass(*judged),
        "ece_smooth": calibration_error.smooth(*judged),
        "brier": mean(judged[0], np.square(judged[1] - judged[2])),
        "aurc": ranking.aurc(),
        "selective_accuracy@50": ranking.accuracy_at(0.5),
        "selective_accuracy@80": ranking.accuracy_at(0.8),
        "flip_rate": mean(sample, logits.flips.astype(float), is_rate=True),
    }
    if (gated := np.isfinite(predictions.min_confidence)).any():
        accepted = outcomes.confidence >= predictions.min_confidence
        found["coverage"] = _rate(sample, accepted, gated)
        found["selective_risk"] = _rate(sample, 1 - outcomes.correct, accepted)
    if (has_set := np.isfinite(predictions.set_floor)).any():
        sets = predictions.sets & np.isfinite(logits.values)
        found["set_coverage"] = _rate(sample, sets[np.arange(len(sets)), logits.labels], has_set)
        found["set_size"] = mean(sample, np.where(has_set, sets.sum(1), np.nan))
    return {name: estimate for name in METRICS if (estimate := found.get(name))}


def confidence_rows(logits: Logits) -> NDArray[np.bool_]:
    """The rows whose confidence is judged: as upstream, not scores, unless there are no others."""
    scores = is_type(logits, "score")
    return scores if scores.all() else ~scores


def _quality(
    logits: Logits, probabilities: Array, outcomes: Outcomes, sample: Resampling, classes: Classes
) -> dict[str, Estimate | None]:
    """The metrics that a baseline can be held to as well."""
    absolute_error, ranked_score = score_errors(logits, probabilities)
    return {
        "accuracy": mean(sample, outcomes.correct, is_rate=True),
        **{
            f"{kind}_accuracy": _rate(sample, outcomes.correct, is_type(logits, kind))
            for kind in ("choice", "noul", "score")
        },
        "macro_f1": classes.macro_f1(logits, outcomes.predicted, sample),
        "nll": mean(sample, outcomes.nll),
        "brier_multiclass": mean(sample, np.square(probabilities - logits.targets).sum(1)),
        "score_mae": mean(sample, absolute_error),
        "score_rps": mean(sample, ranked_score),
    }


def _baselines(logits: Logits, classes: Classes, seed: int) -> list[dict[str, Estimate | None]]:
    """Equal probabilities with a random answer, and the labels' frequencies with the commonest."""
    once = Resampling.once(len(logits))
    counts = logits.questions.array(lambda key: len(key.options), np.intp)
    uniform, frequencies = np.isfinite(logits.values) / counts[:, None], classes.frequencies()
    guesses = Outcomes.of(logits, Predictions.plain(uniform))._replace(
        predicted=np.random.default_rng(seed).integers(counts), correct=1 / counts
    )
    commonest = Outcomes.of(logits, Predictions.plain(frequencies))
    return [
        _quality(logits, uniform, guesses, once, classes),
        _quality(logits, frequencies, commonest, once, classes),
    ]


def _rate(
    sample: Resampling, values: NDArray[np.generic], rows: NDArray[np.bool_]
) -> Estimate | None:
    return mean(sample, np.where(rows, values, np.nan), is_rate=True)
