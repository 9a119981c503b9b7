"""Every metric of a set of predictions, with intervals and baselines."""

from typing import NamedTuple

import numpy as np

from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import (
    DRAWS,
    Estimate,
    Resampling,
    missing_intervals,
)
from laya_jax.metrics.classes import Classes
from laya_jax.metrics.outcomes import Outcomes, Predictions
from laya_jax.metrics.registry import compute_metrics
from laya_jax.metrics.sample import PseudoStates, Sample


class Figure(NamedTuple):
    """A metric's value, with its uncertainty and what two baselines would score.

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


class Summary(NamedTuple):
    figures: dict[str, Figure]
    notes: tuple[str, ...]  # Why intervals are missing.
    classes: Classes


def figure_of(estimate: Estimate, *baselines: Estimate | None) -> Figure:
    others = [baseline and baseline.value for baseline in baselines]
    return Figure(estimate.value, estimate.n, *(estimate.interval or (None, None)), *others)


def summarise(
    logits: Logits, predictions: Predictions, draws: int = DRAWS, seed: int = 0
) -> Summary:
    """The metrics that apply to these rows, all of which have labels."""
    pseudo = PseudoStates(Resampling.bootstrap(logits.states, draws, seed), seed)
    sample = Sample.of(logits, predictions, pseudo)
    found, (random, majority) = compute_metrics(sample), _baselines(logits, sample.classes, seed)
    return Summary(
        {name: figure_of(it, random.get(name), majority.get(name)) for name, it in found.items()},
        tuple(missing_intervals(found)),
        sample.classes,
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
    return [
        compute_metrics(Sample(logits, *answers, once, classes), baselines_only=True)
        for answers in ((uniform, guesses), (frequencies, commonest))
    ]
