"""A fit's held-out figures, its temperatures' intervals, and the notes on what limits it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from laya_jax.calibration import file
from laya_jax.calibration.fit import Fit, Scores
from laya_jax.calibration.fitter import MIN_ROWS, Fitter, TemperatureGroups
from laya_jax.calibration.methods import METHODS
from laya_jax.calibration.reuse import recording_fit
from laya_jax.calibration.rules import Calibration, FunctionCalibration, dropped_from
from laya_jax.calibration.scaling import FLAT_PRIOR, fit_groups, loss_between, tabulate_slopes
from laya_jax.calibration.selection import MIN_STATES, Candidate, Selection, brier, out_of_fold
from laya_jax.calibration.temperatures import passes_clamp
from laya_jax.errors import (
    argument,
)
from laya_jax.logits.origin import QuestionKey, Source
from laya_jax.metrics import bootstrap, calibration_error, diagrams
from laya_jax.metrics.bootstrap import Resampling
from laya_jax.metrics.outcomes import Outcomes
from laya_jax.metrics.sample import PseudoStates
from laya_jax.metrics.summary import Figure, figure_of

_AMPLE_STATES = 200
_MAX_LISTED = 60
_TEMPERATURE_DRAWS, _TEMPERATURE_BLOCKS = 400, 200


def evidence(selection: Selection, chosen: Candidate, source: Source, seed: int) -> Fit:
    fitter, before, resampling = selection.fitter, selection.tried["none"], selection.bootstrap
    table, served, pseudo = fitter.logits, fitter.served, selection.pseudo
    candidates = {name: _scores(it, pseudo.resampling) for name, it in selection.tried.items()}
    entry = METHODS.get(chosen.name.partition("+")[0])
    fitted = entry.temperatures(fitter) if entry and entry.temperatures else None
    fit = Fit(
        calibration=recording_fit(chosen.calibrations[0], served, table, chosen.name),
        source=source,
        method=chosen.name,
        n=len(table),
        folds=len(chosen.calibrations) - 1,
        before=candidates[before.name],
        after=candidates[chosen.name],
        candidates=candidates,
        temperatures=_temperatures(fitter, fitted, seed) if fitted else {},
        reliability={
            name: diagrams.reliability(resampling, it.held_out.confidence, it.held_out.correct)
            for name, it in (("before", before), ("after", chosen))
        },
        abstention={},
        prediction_sets={},
        notes=(),
        _folds=(
            table,
            functools.partial(out_of_fold, table, selection.folds, chosen.calibrations[1:]),
        ),
    )
    return dataclasses.replace(fit, notes=tuple(_notes(fit, fitter, fitted)))


def _scores(tried: Candidate, resampling: Resampling) -> Scores:
    outcomes = Outcomes._make(map(np.concatenate, zip(tried.held_out, tried.pseudo, strict=True)))
    found: dict[str, Any] = {
        "ece": calibration_error.equal_width(resampling, outcomes.confidence, outcomes.correct),
        "nll": bootstrap.mean(resampling, outcomes.nll),
        "brier": bootstrap.mean(resampling, brier(outcomes)),
        "accuracy": bootstrap.mean(resampling, outcomes.correct, is_rate=True),
    }
    values = {name: estimate.value for name, estimate in found.items()}
    return Scores(**values, intervals={name: estimate.interval for name, estimate in found.items()})


def _temperatures(fitter: Fitter, fitted: TemperatureGroups, seed: int) -> dict[str, Figure]:
    """What is served, with an interval from each group's own rows, neither shrunk nor clamped."""
    table = fitter.logits
    if len(fitted.groups) > _MAX_LISTED:
        return {}
    pseudo = PseudoStates(
        Resampling.bootstrap(table.states, _TEMPERATURE_DRAWS, seed, _TEMPERATURE_BLOCKS), seed
    )
    copies, _ = pseudo.copies(table, Calibration().apply(table))
    groups = {
        name: np.concatenate([rows, len(table) + np.flatnonzero(np.isin(pseudo.rows, rows))])
        for name, rows in fitted.groups.items()
    }
    slopes = np.vstack([fitter.slopes, tabulate_slopes(copies)])
    draws = fit_groups(slopes, groups, pseudo.resampling, dict.fromkeys(groups, 1.0), FLAT_PRIOR)
    figures = {}
    for name, rows in groups.items():
        draws[name][0], sizes = fitted.of(name)[0], pseudo.resampling.take(rows).sizes()
        figures[group_name(name)] = figure_of(bootstrap.estimate(draws[name], *sizes))
    return figures


def group_name(name: str | tuple[Any, ...]) -> str:
    if isinstance(name, QuestionKey):
        return name.bucket if name.id is None else f"{name.id} ({len(name.options)} options)"
    return name if isinstance(name, str) else " ".join(name)


def _notes(fit: Fit, fitter: Fitter, fitted: TemperatureGroups | None) -> Iterator[str]:
    states = fitter.states
    if states < MIN_STATES:
        yield f"{states} distinct states are too few to choose or judge a calibration"
        if fit.after.intervals["nll"] is None:
            yield f"most intervals are left out, since they need {bootstrap.MIN_STATES} states"
    elif states < _AMPLE_STATES:
        yield (
            f"{states} distinct states are too few to measure ECE well, since noise alone raises "
            f"it; read the intervals, and label {_AMPLE_STATES} or more"
        )
    kinds = {key.type for key in fitter.logits.questions.values}
    if small := sorted(kinds - fitter.types.groups.keys()):
        yield f"under {MIN_ROWS} rows are too few to fit a temperature for {' or '.join(small)}"
    yield from _clamp_notes(fitter, fitted or fitter.types)
    if (last := METHODS.get(fit.method.rpartition("+")[2])) and last.fit_map:
        yield (
            "a map's errors cancel when its folds are pooled, which flatters its ECE; it was "
            "judged by brier, which is not affected"
        )
    yield from dropped_from(fit.calibration, file.served_by(fit.source))
    if any(key.id is None for key in fit.calibration.questions):
        yield (
            "the rows name no question, so an agent would use only this fit's temperatures; give "
            "the logits question_ids and options for it to apply the rest"
        )
    if isinstance(fit.calibration, FunctionCalibration):
        yield "this method gave a Python function, which can be reported on but not saved or served"
    elif passes_clamp(fit.calibration.temperatures):
        yield "the PyTorch laya package would clamp this file's temperatures; this one serves them"
    elif not fit.calibration.is_portable:
        yield (
            "upstream cannot apply this method, so the PyTorch laya package would use only this "
            f"file's temperatures; {argument('portable', True)} avoids such methods"
        )
    if fit.source.model is None and fit.method != "none":
        yield (
            "the fit applies to the numbers as given: if they came from tempered probabilities, "
            "it goes on top of that temperature"
        )


def _clamp_notes(fitter: Fitter, fitted: TemperatureGroups) -> Iterator[str]:
    best = {name: it[0] for name, it in fitted.unclamped.items()}
    low, high = fitter.clamp
    bound = {name: it for name, it in best.items() if not low <= round(it, 4) <= high}
    if bound:
        gain = sum(
            loss_between(fitter.slopes[fitted.groups[name]], it, np.clip(it, low, high))
            for name, it in bound.items()
        )
        listed = [f"{group_name(name)} ({it:.2f})" for name, it in bound.items()]
        yield (
            f"the [{low:g}, {high:g}] clamp binds: the best temperature lies outside it for "
            f"{', '.join(listed[:5])}{' and others' * (len(listed) > 5)}; lifting it "
            f"(clamp=None, or --no-clamp) would lower the NLL of these rows by about "
            f"{gain / len(fitter.logits):.3f}"
        )
