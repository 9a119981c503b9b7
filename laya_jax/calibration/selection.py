"""Cross-validating the methods, and choosing the simplest that the data support."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from laya_jax.calibration.binning import MapKind, fit_maps
from laya_jax.calibration.fitter import MIN_ROWS, Fitter
from laya_jax.calibration.methods import METHODS, Method
from laya_jax.calibration.rules import Calibration, mapped_confidence, without_fits_on
from laya_jax.calibration.temperatures import Clamp
from laya_jax.errors import DataError
from laya_jax.logits.column import Indices
from laya_jax.logits.predictions import DECIMALS, Predictions
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Floats, Resampling
from laya_jax.metrics.outcomes import Outcomes
from laya_jax.metrics.sample import PseudoStates

MIN_STATES = 20  # For the automatic choice to change anything.
_SCREENED_LOGITS = 30_000


class Candidate(NamedTuple):
    name: str
    calibrations: list[Calibration]  # Fitted on all rows, then without each fold.
    held_out: Outcomes
    top_probability: Floats  # Held out too, and before any rounding.
    pseudo: Outcomes  # Of the pseudo-observations, for intervals.


class Selection:
    def __init__(
        self, logits: Logits, served: Calibration, folds: int, seed: int, clamp: Clamp
    ) -> None:
        by_fold = Resampling.folds(logits.states, folds, seed)
        self.fitter = Fitter(logits, served, by_fold, clamp)
        self.bootstrap = Resampling.bootstrap(logits.states, seed=seed)
        self.pseudo, self.tried = PseudoStates(self.bootstrap, seed), dict[str, Candidate]()
        self.folds = list(map(np.flatnonzero, by_fold.block == np.unique(by_fold.block)[:, None]))
        self._tables = [logits.take(rows) for rows in self.folds]
        self._try("none", [served] * len(by_fold.weights))

    def best_of(self, methods: Mapping[str, str | Method], portable: bool) -> Candidate:
        """That with the lowest held-out NLL. Maps leave that alone, so Brier breaks ties."""
        found = [self._run(name, method, portable) for name, method in methods.items()]
        return min(found, key=lambda it: (it.held_out.nll.mean(), brier(it.held_out).mean()))

    def _run(self, name: str, given: str | Method, portable: bool) -> Candidate:
        fitter, served = self.fitter, self.tried["none"]
        if given == "none" or (given == "auto" and fitter.states < MIN_STATES):
            return served
        if given == "auto" and not fitter.types.groups:
            return served
        method = METHODS.get(given) if isinstance(given, str) else given
        if missing := missing_for(method, fitter):
            raise DataError(f"the method {name!r} needs {missing}")
        if method and method.fit:
            return self.tried.get(name) or self._try(name, method.fit(fitter))

        usable = {
            key: it
            for key, it in METHODS.items()
            if (it.is_portable or not portable) and not it.missing(fitter) and it.auto_tries(fitter)
        }
        fits = {key: it for key, it in usable.items() if it.fit}
        best = served
        for key in (key for key, it in fits.items() if it.is_portable):
            if given == "auto" or fits[key].temperatures:
                rival = self._run(key, key, portable)
                best = rival if self._gain(best.held_out.nll, rival.held_out.nll) > 1 else best
        if method and method.fit_map:
            return self._mapped(name, method.fit_map, best)
        if given != "auto":
            return best
        others = self._screened({key: it for key, it in fits.items() if not it.is_portable}, best)
        losses = {key: self._run(key, key, portable).held_out.nll for key in others}
        # A method that upstream cannot apply has more to prove.
        best = base = self.tried[self._simplest_good(losses, best.held_out.nll, 2) or best.name]

        # Neither a language's own temperatures nor a function is followed by a map.
        takes_map = base.name != "language" and type(base.calibrations[0]) is Calibration
        for key, it in usable.items() if takes_map else ():
            if it.fit_map:
                rival = self._mapped(key, it.fit_map, base)
                gain = self._gain(brier(best.held_out), brier(rival.held_out))
                best = rival if gain > 2 else best
        return best

    def _screened(self, methods: Mapping[str, Method], rival: Candidate) -> list[str]:
        """In a large table they first race on one fold, and only the winner runs on them all."""
        if self.fitter.logits.values.size <= _SCREENED_LOGITS:
            return list(methods)
        fitter, rows, table = self.fitter.for_resample(1), self.folds[0], self._tables[0]
        losses = {
            name: Outcomes.of(table, it.fit(fitter)[0].apply(table)).nll
            for name, it in methods.items()
            if it.fit
        }
        winner = self._simplest_good(losses, rival.held_out.nll[rows], 0, rows)
        return [winner] if winner else []

    def _simplest_good(
        self, losses: Mapping[str, Floats], rival: Floats, bar: float, rows: Any = slice(None)
    ) -> str | None:
        """Of those that gain `bar` standard errors, the first that is within one of the best."""
        good = {name: it for name, it in losses.items() if self._gain(rival, it, rows) > bar}
        lowest = min(good.values(), key=np.mean, default=rival)
        return next((name for name, it in good.items() if self._gain(it, lowest, rows) <= 1), None)

    def _try(self, name: str, calibrations: list[Calibration]) -> Candidate:
        logits = self.fitter.logits
        predictions = out_of_fold(logits, self.folds, calibrations[1:], self._tables)
        outcomes, top = Outcomes.of(logits, predictions), predictions.probabilities.max(1)
        pseudo = Outcomes.of(*self.pseudo.copies(logits, predictions))
        self.tried[name] = Candidate(name, calibrations, outcomes, top, pseudo)
        return self.tried[name]

    def _mapped(self, name: str, kind: MapKind, base: Candidate) -> Candidate:
        groups, folds = self.fitter.map_groups, self.fitter.resampling
        maps = fit_maps(kind, base.top_probability, base.held_out.correct, groups, folds)
        calibrations = [
            dataclasses.replace(
                without_fits_on(old, set(groups)), binning={**old.binning, **fitted}
            )
            for old, fitted in zip(base.calibrations, maps, strict=True)
        ]
        confidence = np.empty_like(base.top_probability)
        for rows, table, fitted in zip(self.folds, self._tables, calibrations[1:], strict=True):
            confidence[rows] = mapped_confidence(fitted, table, base.top_probability[rows])
        confidence, name = (
            confidence.round(DECIMALS),
            name if base.name == "none" else f"{base.name}+{name}",
        )
        self.tried[name] = Candidate(
            name,
            calibrations,
            base.held_out._replace(confidence=confidence),
            base.top_probability,
            base.pseudo._replace(confidence=confidence[self.pseudo.rows]),
        )
        return self.tried[name]

    def _gain(self, old: Floats, new: Floats, rows: Any = slice(None)) -> float:
        """How much lower the new losses are, in standard errors over states."""
        states = self.fitter.logits.states[rows]
        gains, sizes = np.bincount(states, old - new), np.bincount(states)
        mean = gains.sum() / sizes.sum()
        return gains.sum() / (np.sqrt(np.square(gains - mean * sizes).sum()) + 1e-4 * sizes.sum())


def missing_for(method: Method | None, fitter: Fitter) -> str | None:
    """What a method, or a search for one, needs and the rows lack."""
    if not fitter.types.groups or fitter.states < 2:
        return f"{MIN_ROWS} rows of one type, about two texts or more"
    return method.missing(fitter) if method else None


def out_of_fold(
    logits: Logits,
    folds: Sequence[Indices],
    calibrations: Sequence[Calibration],
    tables: Sequence[Logits] = (),
) -> Predictions:
    """Each fold's rows under the calibration that was fitted without them. `tables` are those."""
    parts = zip(folds, calibrations, tables or map(logits.take, folds), strict=True)
    applied = [(rows, calibration.apply(table)) for rows, calibration, table in parts]
    return Predictions.assemble(logits.values.shape, applied)


def brier(outcomes: Outcomes) -> Floats:
    """Of the confidence, which is all that a map changes."""
    return np.square(outcomes.confidence - outcomes.correct)
