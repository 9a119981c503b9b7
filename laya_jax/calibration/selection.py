"""Cross-validating the methods, and choosing the simplest that the data support."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from laya_jax.calibration.binning import MapKind, fit_maps
from laya_jax.calibration.methods import MIN_ROWS, MIN_VECTOR_ROWS, Fitter
from laya_jax.calibration.rules import Calibration
from laya_jax.calibration.stale import without_fits_on
from laya_jax.errors import DataError
from laya_jax.metrics.bootstrap import Array
from laya_jax.metrics.outcomes import Outcomes, Predictions
from laya_jax.metrics.pseudo import PseudoStates

Method = Literal[
    "auto", "none", "temperature", "type", "bucket", "language", "question", "bias", "vector",
    "histogram", "isotonic",
]  # fmt: skip

MIN_STATES = 20  # For the automatic choice to change anything.
_MIN_MAP_ROWS = 100
_TEMPERATURES = ("none", "type", "bucket")
_MAPS: tuple[MapKind, ...] = ("isotonic", "histogram")
_SCALERS: dict[str, Callable[[Fitter], list[Calibration]]] = {
    "none": Fitter.unchanged,
    "type": Fitter.by_type,
    "bucket": Fitter.by_bucket,
    "language": Fitter.by_language,
    "question": Fitter.by_question,
    "bias": functools.partial(Fitter.by_option, scales_each_option=False),
    "vector": functools.partial(Fitter.by_option, scales_each_option=True),
}


class Candidate(NamedTuple):
    name: str
    calibrations: list[Calibration]  # Fitted on all rows, then without each fold.
    held_out: Outcomes
    top_probability: Array  # Held out too, and before any rounding.
    pseudo: Outcomes  # Of the pseudo-observations, for intervals.


class Selection:
    """`fitter` must weight the rows by folds."""

    def __init__(self, fitter: Fitter, pseudo: PseudoStates) -> None:
        self.fitter, self._pseudo, self.tried = fitter, pseudo, list[Candidate]()
        blocks = fitter.sample.block
        self._folds = [np.flatnonzero(blocks == fold) for fold in range(blocks.max() + 1)]
        self._tables = [fitter.logits.take(rows) for rows in self._folds]

    def choose(self, method: Method, portable: bool) -> Candidate:
        best = self._try("none", self.fitter.unchanged())
        if method == "none" or (method == "auto" and self._state_count() < MIN_STATES):
            return best
        if obstacle := self._obstacle(method):
            if method == "auto":
                return best
            raise DataError(f"the method {method!r} needs {obstacle}")
        if method in _SCALERS:
            return self._try(method, _SCALERS[method](self.fitter))

        names = _TEMPERATURES if portable or method != "auto" else _SCALERS
        for name in filter(self._is_worth_trying, names):
            rival = self._try(name, _SCALERS[name](self.fitter))
            # A method that upstream cannot apply has more to prove.
            margin = 1 if name in _TEMPERATURES else 2
            best = rival if self._gain(best.held_out.nll, rival.held_out.nll) > margin else best

        scaled = best
        for kind in _MAPS:
            if method == kind:
                return self._mapped(kind, scaled)
            if method == "auto" and not (self._obstacle(kind) or scaled.name == "language"):
                rival = self._mapped(kind, scaled)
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
        pseudo = Outcomes.of(*self._pseudo.copies(logits, predictions))
        self.tried.append(Candidate(name, calibrations, outcomes, top, pseudo))
        return self.tried[-1]

    def _mapped(self, kind: MapKind, base: Candidate) -> Candidate:
        groups = self._map_groups()
        maps = fit_maps(
            kind, base.top_probability, base.held_out.correct, groups, self.fitter.sample
        )
        calibrations = [
            dataclasses.replace(
                without_fits_on(old, set(groups)), binning={**old.binning, **fitted}
            )
            for old, fitted in zip(base.calibrations, maps, strict=True)
        ]
        return self._try(kind if base.name == "none" else f"{base.name}+{kind}", calibrations)

    def _map_groups(self) -> dict[str, np.ndarray]:
        return self.fitter.logits.buckets.groups(_MIN_MAP_ROWS)

    def _state_count(self) -> int:
        return int(self.fitter.logits.states.max()) + 1

    def _gain(self, old: Array, new: Array) -> float:
        """How much lower the new losses are, in standard errors over states."""
        states = self.fitter.logits.states
        gains, sizes = np.bincount(states, old - new), np.bincount(states)
        mean = gains.sum() / sizes.sum()
        return gains.sum() / (np.sqrt(np.square(gains - mean * sizes).sum()) + 1e-4 * sizes.sum())

    def _obstacle(self, method: str) -> str | None:
        fitter = self.fitter
        if not fitter.types.groups or self._state_count() < 2:
            return f"{MIN_ROWS} rows of one type, about two texts or more"
        if method == "language" and not fitter.languages.groups:
            return f"{MIN_ROWS} rows of one language, named in a 'language' column"
        if method == "question" and not fitter.questions.groups:
            return f"{MIN_ROWS} rows of one question with the same options"
        if method in ("bias", "vector") and not fitter.vector_groups:
            return f"{MIN_VECTOR_ROWS} rows of one question with the same options"
        if method in _MAPS and not self._map_groups():
            return f"{_MIN_MAP_ROWS} rows in one option bucket"
        return None

    def _is_worth_trying(self, name: str) -> bool:
        """Whether a method can be fitted and applied, and differs from its parent."""
        fitter, keys = self.fitter, self.fitter.logits.questions.values
        if name == "none" or self._obstacle(name):
            return False
        if name == "bucket":
            return len(fitter.buckets.groups) > len(fitter.types.groups)
        if name == "language":
            return len(fitter.language_column.values) > 1
        is_named = all(key.id is not None for key in keys)
        if name == "question":
            return is_named and len(keys) > len(fitter.logits.buckets.values)
        return is_named or name == "type"


def brier(outcomes: Outcomes) -> Array:
    """Of the confidence, which is all that a map changes."""
    return np.square(outcomes.confidence - outcomes.correct)
