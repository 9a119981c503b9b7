"""`calibrate`: from labelled logits to a calibration, with held-out evidence."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from laya_jax._util.files import StrPath
from laya_jax.calibration import file, guarantees
from laya_jax.calibration.fit import Fit, Scores
from laya_jax.calibration.fitter import MIN_ROWS, Fitter, TemperatureGroups
from laya_jax.calibration.methods import METHODS, method_names
from laya_jax.calibration.reuse import baseline_for, recording_fit, with_guarantees
from laya_jax.calibration.rules import Calibration, dropped_from
from laya_jax.calibration.scaling import FLAT_PRIOR, fit_groups, tabulate_slopes
from laya_jax.calibration.selection import MIN_STATES, Candidate, Selection, brier
from laya_jax.calibration.temperatures import CLAMP
from laya_jax.errors import (
    ArgumentError,
    DataError,
    argument,
    require_choice,
    require_count,
    require_share,
)
from laya_jax.logits.origin import QuestionKey, Source, same_weights
from laya_jax.logits.reading import labelled_logits
from laya_jax.logits.table import Logits
from laya_jax.metrics import bootstrap, calibration_error, diagrams
from laya_jax.metrics.bootstrap import Resampling
from laya_jax.metrics.outcomes import Outcomes
from laya_jax.metrics.sample import PseudoStates
from laya_jax.metrics.summary import Figure, figure_of

_AMPLE_STATES = 200
_MAX_FOLDS, _MAX_LISTED = 50, 60
_TEMPERATURE_DRAWS, _TEMPERATURE_BLOCKS = 400, 200


def calibrate(
    logits: Logits | StrPath,
    method: str = "auto",
    *,
    folds: int = 5,
    portable: bool = False,
    target_error: float | None = None,
    certainty: float = 0.95,
    coverage: float | None = None,
    seed: int = 0,
) -> Fit:
    """Fit a calibration to labelled logits. No model is needed.

    Args:
        logits: A table, such as `report.logits`, or a file of logits or probabilities.
        method: A method's name, such as "type", "vector" or "isotonic". "auto" cross-validates
            them and takes the simplest that the data support, and "none" changes nothing.
        folds: The number of folds, which are split by text.
        portable: Whether to keep to the methods that upstream can apply.
        target_error: Also fit abstention thresholds, so that accepted answers are wrong at most
            this often.
        certainty: The probability with which that guarantee holds.
        coverage: Also fit prediction sets that hold the label at least this often.
        seed: Fixes the folds and the resamples.

    Returns:
        The calibration, with its held-out figures.

    Raises:
        DataError: If the rows are too few for the method, come from several checkpoints, or would
            void a guarantee.
        ArgumentError: If there is no such method, or a number is out of range.

    Example:
        >>> fit = laya_jax.calibrate(logits, "type")
        >>> fit.method, sorted(fit.temperatures)
        ('type', ['choice', 'noul', 'score'])
    """
    require_choice("method", method, method_names())
    if portable and method in METHODS and not METHODS[method].is_portable:
        raise ArgumentError(f"upstream cannot apply the method {method!r}, so it is not portable")
    if require_count("folds", folds, 2) > _MAX_FOLDS:
        raise ArgumentError(f"folds must be at most {_MAX_FOLDS}, not {folds}")
    require_count("seed", seed, 0)
    require_share("certainty", certainty)
    for name, share in (("target_error", target_error), ("coverage", coverage)):
        if share is not None:
            require_share(name, share)

    table = reserved = labelled_logits(logits)
    source = _only_source(table)
    gives_guarantees = bool(target_error or coverage)
    baseline = baseline_for(
        table, source, refits=method != "none", gives_guarantees=gives_guarantees
    )
    # A guarantee holds only on rows that the probabilities were not fitted to.
    if target_error or (coverage and method != "none"):
        table, reserved = guarantees.halves(table, seed)
    selection = Selection(table, baseline.calibration, folds, seed)
    fit = _evidence(selection, selection.choose(method, portable), source, seed)
    notes, calibration = [*baseline.notes, *fit.notes], fit.calibration
    if reserved is not table:
        half = f"half of the examples ({len(reserved):,} rows)"
        notes.insert(0, f"{half} are kept back for the guarantees")
    abstention, sets = {}, {}
    if target_error:
        abstention = guarantees.fit_abstention(
            calibration, table, reserved, target_error, certainty, seed
        )
        notes += guarantees.abstention_notes(abstention, target_error, certainty)
    if coverage:
        sets = guarantees.fit_sets(calibration, reserved, coverage, seed)
        notes += guarantees.set_notes(sets, coverage)
    if gives_guarantees:
        thresholds = {bucket: it.threshold for bucket, it in abstention.items()}
        floors = {bucket: it.floor for bucket, it in sets.items()}
        calibration = with_guarantees(calibration, thresholds, floors, reserved)
    return dataclasses.replace(
        fit,
        calibration=calibration,
        abstention=abstention,
        prediction_sets=sets,
        notes=tuple(notes),
    )


def _only_source(table: Logits) -> Source:
    sources = table.sources.values
    first = max(sources, key=lambda source: len(source.weights or ""))
    if not all(
        same_weights(first.weights, source.weights)
        and (first.config, file.served_by(first)) == (source.config, file.served_by(source))
        for source in sources
    ):
        raise DataError(
            f"these logits come from several checkpoints, {[source.name for source in sources]}; "
            "calibrate one at a time, with logits.where(model=...)"
        )
    return first


def _evidence(selection: Selection, chosen: Candidate, source: Source, seed: int) -> Fit:
    fitter, before, resampling = selection.fitter, selection.tried[0], selection.bootstrap
    table, served, pseudo = fitter.logits, fitter.served, selection.pseudo
    candidates = {tried.name: _scores(tried, pseudo.resampling) for tried in selection.tried}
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
    slopes = np.hstack([fitter.slopes, tabulate_slopes(copies)])
    draws = fit_groups(slopes, groups, pseudo.resampling, dict.fromkeys(groups, 1.0), FLAT_PRIOR)
    figures = {}
    for name, rows in groups.items():
        draws[name][0], sizes = fitted.of(name)[0], pseudo.resampling.take(rows).sizes()
        figures[_group_name(name)] = figure_of(bootstrap.estimate(draws[name], *sizes))
    return figures


def _group_name(name: str | tuple[Any, ...]) -> str:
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
    wanted = (fitted or fitter.types).unclamped.items()
    if bound := [
        f"{_group_name(name)} ({t[0]:.2f})" for name, t in wanted if t[0] != t[0].clip(*CLAMP)
    ]:
        yield (
            f"the [{CLAMP[0]:g}, {CLAMP[1]:g}] clamp binds: the best temperature "
            f"lies outside it for {', '.join(bound[:5])}{' and others' * (len(bound) > 5)}"
        )
    if (last := METHODS.get(fit.method.rpartition("+")[2])) and last.fit_map:
        yield (
            "a map's errors cancel when its folds are pooled, which flatters its ECE; it was "
            "judged by brier, which is not affected"
        )
    yield from dropped_from(fit.calibration, file.served_by(fit.source))
    if not fit.calibration.is_portable:
        yield (
            "upstream cannot apply this method, so the PyTorch laya package would use only this "
            f"file's temperatures; {argument('portable', True)} avoids such methods"
        )
    if fit.source.model is None and fit.method != "none":
        yield (
            "the fit applies to the numbers as given: if they came from tempered probabilities, "
            "it goes on top of that temperature"
        )
