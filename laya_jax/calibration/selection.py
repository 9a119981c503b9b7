"""Cross-validating the methods, and choosing the simplest that the data support."""

import dataclasses
from typing import NamedTuple

import numpy as np

from laya_jax.calibration.binning import MapKind, fit_maps
from laya_jax.calibration.fitter import MIN_ROWS, Fitter
from laya_jax.calibration.methods import METHODS
from laya_jax.calibration.rules import Calibration, without_fits_on
from laya_jax.errors import DataError
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Floats, Resampling
from laya_jax.metrics.outcomes import Outcomes, Predictions
from laya_jax.metrics.sample import PseudoStates

MIN_STATES = 20  # For the automatic choice to change anything.


class Candidate(NamedTuple):
    name: str
    calibrations: list[Calibration]  # Fitted on all rows, then without each fold.
    held_out: Outcomes
    top_probability: Floats  # Held out too, and before any rounding.
    pseudo: Outcomes  # Of the pseudo-observations, for intervals.


class Selection:
    def __init__(self, logits: Logits, served: Calibration, folds: int, seed: int) -> None:
        self.fitter = fitter = Fitter(logits, served, Resampling.folds(logits.states, folds, seed))
        self.bootstrap = Resampling.bootstrap(logits.states, seed=seed)
        self.pseudo, self.tried = PseudoStates(self.bootstrap, seed), list[Candidate]()
        blocks = fitter.resampling.block
        self._folds = [np.flatnonzero(blocks == fold) for fold in range(blocks.max() + 1)]
        self._tables = [fitter.logits.take(rows) for rows in self._folds]

    def choose(self, name: str, portable: bool) -> Candidate:
        fitter, method = self.fitter, METHODS.get(name)
        best = self._try("none", [fitter.served] * len(fitter.resampling.weights))
        if name == "none" or (name == "auto" and fitter.states < MIN_STATES):
            return best
        if not fitter.types.groups or fitter.states < 2:
            if name == "auto":
                return best
            raise DataError(
                f"the method {name!r} needs {MIN_ROWS} rows of one type, about two texts or more"
            )
        if method and (missing := method.missing(fitter)):
            raise DataError(f"the method {name!r} needs {missing}")
        if method and method.fit:
            return self._try(name, method.fit(fitter))

        usable = {key: it for key, it in METHODS.items() if it.is_portable or not portable}
        for key, it in usable.items():
            is_wanted = name == "auto" or (it.is_portable and it.temperatures)
            if it.fit and is_wanted and not it.missing(fitter) and it.auto_tries(fitter):
                rival = self._try(key, it.fit(fitter))
                # A method that upstream cannot apply has more to prove.
                gain = self._gain(best.held_out.nll, rival.held_out.nll)
                best = rival if gain > (1 if it.is_portable else 2) else best
        if method and method.fit_map:
            return self._mapped(name, method.fit_map, best)

        # Neither a language's own temperatures nor a function is followed by a map.
        base = best
        takes_map = base.name != "language" and type(base.calibrations[0]) is Calibration
        for key, it in usable.items() if name == "auto" and takes_map else ():
            if it.fit_map and not it.missing(fitter) and it.auto_tries(fitter):
                rival = self._mapped(key, it.fit_map, base)
                gain = self._gain(brier(best.held_out), brier(rival.held_out))
                best = rival if gain > 2 else best
        return best

    def _try(self, name: str, calibrations: list[Calibration]) -> Candidate:
        logits, folds = self.fitter.logits, zip(self._folds, self._tables, strict=True)
        parts = [
            (rows, calibration.apply(table))
            for (rows, table), calibration in zip(folds, calibrations[1:], strict=True)
        ]
        predictions = Predictions.assemble(logits.values.shape, parts)
        outcomes, top = Outcomes.of(logits, predictions), predictions.probabilities.max(1)
        pseudo = Outcomes.of(*self.pseudo.copies(logits, predictions))
        self.tried.append(Candidate(name, calibrations, outcomes, top, pseudo))
        return self.tried[-1]

    def _mapped(self, name: str, kind: MapKind, base: Candidate) -> Candidate:
        groups, folds = self.fitter.map_groups, self.fitter.resampling
        maps = fit_maps(kind, base.top_probability, base.held_out.correct, groups, folds)
        calibrations = [
            dataclasses.replace(
                without_fits_on(old, set(groups)), binning={**old.binning, **fitted}
            )
            for old, fitted in zip(base.calibrations, maps, strict=True)
        ]
        return self._try(name if base.name == "none" else f"{base.name}+{name}", calibrations)

    def _gain(self, old: Floats, new: Floats) -> float:
        """How much lower the new losses are, in standard errors over states."""
        states = self.fitter.logits.states
        gains, sizes = np.bincount(states, old - new), np.bincount(states)
        mean = gains.sum() / sizes.sum()
        return gains.sum() / (np.sqrt(np.square(gains - mean * sizes).sum()) + 1e-4 * sizes.sum())


def brier(outcomes: Outcomes) -> Floats:
    """Of the confidence, which is all that a map changes."""
    return np.square(outcomes.confidence - outcomes.correct)
