"""Simulated classifiers whose true metrics are known, for checking intervals and paired tests."""

import collections
import dataclasses
import functools

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import ndtr

from laya_jax import Calibration, Logits, Report, calibrate, compare
from laya_jax.evaluation.provenance import predicted
from laya_jax.metrics.bootstrap import Estimate, Resampling
from laya_jax.metrics.registry import compute_metrics
from laya_jax.metrics.sample import PseudoStates, Sample

ECES = ("ece", "ece_equal_mass", "ece_smooth", "ece_classwise")
_POPULATION_ROWS, _POPULATION_SEED = 200_000, 10**9
_FRESH_ROWS = 30_000


@dataclasses.dataclass(frozen=True)
class Model:
    """Exactly calibrated at a temperature of 1, and over-confident above it."""

    accuracy: float  # With classes of equal size and no label noise.
    temperature: float = 1.0
    evidence: int = 0  # Models with the same number see the same evidence about each row.


@dataclasses.dataclass(frozen=True)
class Task:
    classes: int
    rows_per_state: int = 1  # A state's rows have one label, and share most of their evidence.
    label_noise: float = 0.0  # The share of labels that are drawn anew at random.
    skew: float = 0.0  # The class of rank r has a prior of r ** -skew.
    kind: str = "choice"

    def logits(self, model: Model, rows: int, seed: int) -> Logits:
        """Every model gets the same labels from the same seed."""
        rng, states = np.random.default_rng(seed), np.arange(rows) // self.rows_per_state
        count = states[-1] + 1
        prior = np.arange(1.0, self.classes + 1) ** -self.skew
        true = rng.choice(self.classes, count, p=prior / prior.sum())
        is_noisy = rng.random(count) < self.label_noise
        labels = np.where(is_noisy, rng.integers(self.classes, size=count), true)

        rng = np.random.default_rng([seed, 1 + model.evidence])
        shared, own = (rng.standard_normal((n, self.classes), np.float32) for n in (count, rows))
        evidence = 0.9 * shared[states] + np.sqrt(1 - 0.9**2) * own
        signal = _signal(self.classes, model.accuracy)
        evidence[np.arange(rows), true[states]] += signal
        values = model.temperature * (signal * evidence + np.log(prior))
        return Logits.from_logits(values, labels[states], states=states, types=self.kind)


@dataclasses.dataclass
class Tally:
    """By metric, the number of draws in which each thing happened."""

    given: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    missed: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    starred: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add(self, name: str, low: float | None, high: float | None, truth: float) -> None:
        if low is not None and high is not None:
            self.given[name] += 1
            self.missed[name] += not low - 1e-9 <= truth <= high + 1e-9
            self.starred[name] += not low <= 0 <= high


@functools.cache
def truth(task: Task, model: Model) -> dict[str, float]:
    """Each metric over a large population."""
    overall = _values(_population(task, model))
    is_calibrated = model.temperature == 1 and not task.label_noise
    return overall | dict.fromkeys(ECES if is_calibrated else (), 0.0)


def tally_reports(task: Task, model: Model, rows: int, draws: int, resamples: int = 1000) -> Tally:
    tally = Tally()
    for seed in range(draws):
        for name, found in _estimates(task.logits(model, rows, seed), resamples, seed).items():
            low, high = found.interval or (None, None)
            tally.add(name, low, high, truth(task, model)[name])
    return tally


def tally_comparisons(
    task: Task, old: Model, new: Model, rows: int, draws: int, resamples: int = 1000
) -> Tally:
    tally = Tally()
    for seed in range(draws):
        runs = (task.logits(model, rows, seed) for model in (old, new))
        for name, it in compare(*runs, draws=resamples, seed=seed).differences.items():
            tally.add(name, it.low, it.high, truth(task, new)[name] - truth(task, old)[name])
    return tally


def tally_fits(task: Task, model: Model, rows: int, draws: int, method: str = "type") -> Tally:
    """A fit's held-out figures are held to what that same fit scores on the population."""
    tally, population = Tally(), _population(task, model)[:_FRESH_ROWS]
    for seed in range(draws):
        fit = calibrate(task.logits(model, rows, seed), method, seed=seed)
        fresh = _values(population, fit.calibration)
        for name, interval in fit.after.intervals.items():
            low, high = interval or (None, None)
            tally.add(name, low, high, fresh[name])
        for figure in () if task.label_noise else fit.temperatures.values():
            tally.add("temperature", figure.low, figure.high, model.temperature)
    return tally


def tally_curves(task: Task, model: Model, rows: int, draws: int) -> Tally:
    """The band at one point of each curve, taken in turn. The model must be calibrated."""
    tally, whole = Tally(), Report.of(_population(task, model), draws=0).risk_coverage
    for seed in range(draws):
        report = Report.of(task.logits(model, rows, seed), seed=seed)
        for name in ("reliability", "risk_coverage"):
            curve = getattr(report, name)
            x, _, low, high, _ = (field[seed % len(curve.x)] for field in curve)
            tally.add(
                name, low, high, x if name == "reliability" else np.interp(x, whole.x, whole.y)
            )
    return tally


def _estimates(
    logits: Logits, resamples: int, seed: int, calibration: Calibration | None = None
) -> dict[str, Estimate]:
    """A report's figures, without the diagrams and baselines that are half of its work."""
    pseudo = PseudoStates(Resampling.bootstrap(logits.states, resamples, seed), seed)
    return compute_metrics(Sample.of(logits, predicted(logits, calibration)[0], pseudo))


def _values(logits: Logits, calibration: Calibration | None = None) -> dict[str, float]:
    return {name: it.value for name, it in _estimates(logits, 0, 0, calibration).items()}


@functools.lru_cache(maxsize=2)
def _population(task: Task, model: Model) -> Logits:
    alone = dataclasses.replace(task, rows_per_state=1)
    return alone.logits(dataclasses.replace(model, evidence=0), _POPULATION_ROWS, _POPULATION_SEED)


@functools.cache
def _signal(classes: int, accuracy: float) -> float:
    """How far the true class's evidence must lead for it to be the largest that often."""
    z: NDArray[np.float64] = np.linspace(-8, 8, 1601)
    density = np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum()
    return brentq(lambda lead: density @ ndtr(z + lead) ** (classes - 1) - accuracy, 0, 12)
