"""Every metric of a set of predictions, with intervals and baselines."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from laya_jax.logits.column import Indices
from laya_jax.logits.predictions import Predictions
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import (
    DRAWS,
    Estimate,
    Resampling,
    missing_intervals,
)
from laya_jax.metrics.calibration_error import BINS
from laya_jax.metrics.classes import Classes
from laya_jax.metrics.detection import detection_metrics
from laya_jax.metrics.outcomes import Outcomes, in_scope
from laya_jax.metrics.registry import METRICS, Metric, compute_metrics
from laya_jax.metrics.sample import PseudoStates, Sample


class Figure(NamedTuple):
    """A metric's value, with its uncertainty and what two baselines would score.

    It formats as its value does, as in `f"{figure:.1%}"`.

    Attributes:
        value: The metric on the data.
        n: The number of rows behind it.
        low: The lower end of its 95% interval, or None if a note says why there is none.
        high: The upper end.
        random: Its value for equal probabilities and random answers, where that applies.
        majority: Its value for the labels' frequencies, likewise.
    """

    value: float
    n: int
    low: float | None = None
    high: float | None = None
    random: float | None = None
    majority: float | None = None

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)


@dataclasses.dataclass(frozen=True)
class Measuring:
    """What to measure, and how to resample."""

    draws: int = DRAWS
    seed: int = 0
    bins: int = BINS
    metrics: Mapping[str, Metric] = dataclasses.field(default_factory=lambda: METRICS)

    def estimates(
        self, logits: Logits, predictions: Predictions, states: Indices | None = None
    ) -> tuple[dict[str, Estimate], Sample]:
        """With the sample of the rows in scope. Runs with equal `states` get equal resamples."""
        states, detection = logits.states if states is None else states, {}
        if logits.out_of_scope.any():
            resampling = Resampling.bootstrap(states, self.draws, self.seed)
            detection = detection_metrics(logits, predictions, resampling)
            states = np.unique(states[~logits.out_of_scope], return_inverse=True)[1]
            logits, predictions = in_scope(logits, predictions)
        pseudo = PseudoStates(Resampling.bootstrap(states, self.draws, self.seed), self.seed)
        sample = Sample.of(logits, predictions, pseudo, self.bins)
        return compute_metrics(sample, self.metrics) | detection, sample


class Summary(NamedTuple):
    figures: dict[str, Figure]
    notes: tuple[str, ...]  # Why intervals are missing.
    sample: Sample


def figure_of(estimate: Estimate, *baselines: Estimate | None) -> Figure:
    others = [baseline and baseline.value for baseline in baselines]
    return Figure(estimate.value, estimate.n, *(estimate.interval or (None, None)), *others)


def summarise(logits: Logits, predictions: Predictions, how: Measuring) -> Summary:
    """The metrics that apply to these rows, each of which has a label or is out of scope."""
    found, sample = how.estimates(logits, predictions)
    random, majority = _baselines(in_scope(logits, predictions)[0], sample.classes, how.seed)
    return Summary(
        {name: figure_of(it, random.get(name), majority.get(name)) for name, it in found.items()},
        tuple(missing_intervals(found)),
        sample,
    )


def _baselines(logits: Logits, classes: Classes, seed: int) -> list[dict[str, Estimate]]:
    """Equal probabilities with a random answer, and the labels' frequencies with the commonest."""
    counts = logits.questions.array(lambda key: len(key.options), np.intp)
    equal = np.isfinite(logits.values) / counts[:, None]
    guessed = np.random.default_rng(seed).integers(counts)
    equal[np.arange(len(equal)), guessed] = np.nextafter(1 / counts, 1)  # So argmax guesses too.
    uniform, frequencies = Predictions.plain(equal), Predictions.plain(classes.frequencies())
    guesses = Outcomes.of(logits, uniform)._replace(predicted=guessed, correct=1 / counts)
    once, commonest = Resampling.once(len(logits)), Outcomes.of(logits, frequencies)
    metrics = {name: it for name, it in METRICS.items() if it.has_baselines}
    return [
        compute_metrics(Sample(logits, *answers, once, classes), metrics)
        for answers in ((uniform, guesses), (frequencies, commonest))
    ]
