"""`compare`: runs on the same rows, with what changed and intervals on their differences."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from laya_jax._util.files import StrPath
from laya_jax._util.progress import tracked
from laya_jax.calibration.file import served_by
from laya_jax.calibration.origin import precisions
from laya_jax.display.displayable import ByName, Displayable
from laya_jax.display.document import (
    Document,
    Notes,
    Table,
    interval,
    methods_table,
    number,
    p_text,
)
from laya_jax.errors import ArgumentError, DataError, brief
from laya_jax.evaluation.measuring import ReportOptions
from laya_jax.evaluation.pairing import (
    Changes,
    SharedRows,
    changes_between,
    in_the_same_order,
    paired,
    pairs_by_text,
    require_same_labels,
    shared_by_all,
)
from laya_jax.evaluation.provenance import calibration_notes, in_sample_notes, predicted
from laya_jax.evaluation.report import Report
from laya_jax.logits.external import given_logits
from laya_jax.logits.labels import UNLABELLED
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import DRAWS
from laya_jax.metrics.estimates import ROUNDING
from laya_jax.metrics.figures import LEVEL, Difference, missing_intervals
from laya_jax.metrics.intervals import holm
from laya_jax.metrics.registry import METRICS, MetricFunction
from laya_jax.metrics.sample import BINS
from laya_jax.metrics.seeds import difference_of_means

Run = Report | Logits | StrPath
Seeds = list[Run] | list[Report] | list[Logits] | tuple[Run, ...]  # Runs of one model.

_HEADER = ("baseline", "candidate", "difference", "95% interval", "p")
_HEADLINES = ("accuracy", "nll", "ece", "oos_auroc")  # Shown for several candidates.
_CHANGES_HEADER = ("answers", "changed", "share", "mean change", "largest change")
_CHANGES_TITLE = "Changes in answers and probabilities"


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Displayable):
    """Two runs, or two models' runs, on the same rows. Print it, or show it in a notebook.

    Attributes:
        n: The number of paired rows that have a label in every run; if none has, of all of them.
        fixed: The rows that the baseline gets wrong and the candidate right. None without labels.
            Over seeds, it is the rounded mean over every pair of runs.
        broken: The rows that the baseline gets right and the candidate wrong, likewise.
        differences: For each metric, the `baseline`, the `candidate` and their `difference`, with
            its 95% interval from `low` to `high`. Its `method` names the paired test, and it
            `is_clear` if that gives a `p_value` under 0.05. Without labels there are none.
        notes: What a reader of the figures should know.
        p_values: For each metric, two-sided. Among several candidates, they are Holm's.
        changes: The share of answers that changed, and the mean and largest change in probability,
            over all paired rows. None over seeds, or if no row's options can be matched.
        runs: How many runs the baseline has, and how many the candidate.
    """

    n: int
    fixed: int | None
    broken: int | None
    differences: dict[str, Difference]
    notes: tuple[str, ...]
    p_values: dict[str, float | None] = dataclasses.field(default_factory=dict)
    changes: Changes | None = None
    runs: tuple[int, int] = (1, 1)

    def __repr__(self) -> str:
        if self.changes and not self.differences:
            return f"Comparison(n={self.n}, changed {self.changes.share:.2%})"
        return f"Comparison(n={self.n}, accuracy {self.differences['accuracy'].difference:+.3f})"

    def _document(self) -> Document:
        lead, tables = f"{self.n:,} paired answers.", []
        if self.changes:
            tables.append(Table(_CHANGES_TITLE, _CHANGES_HEADER, [_cells(self.changes)], labels=0))
        if self.differences:
            seeds = ""
            if self.runs != (1, 1):
                seeds = ", as means over {} and {} runs".format(*self.runs)
            lead = (
                f"{self.n:,} paired answers{seeds}: the candidate fixes {self.fixed:,} and breaks "
                f"{self.broken:,}. A star marks a p-value under 0.05."
            )
            rows = [self._row(name, name) for name in self.differences]
            methods = {name: found.method for name, found in self.differences.items()}
            tables.append(Table("Paired", ["metric", *_HEADER], rows))
            tables.append(methods_table("The paired tests", methods))
        return Document("Comparison", lead, [Notes(self.notes), *tables])

    def _row(self, title: str, metric: str) -> list[str]:
        found, p_value = self.differences[metric], self.p_values.get(metric)
        return [
            f"{title} *" if p_value is not None and p_value < LEVEL else title,
            number(found.baseline),
            number(found.candidate),
            number(found.difference, "+"),
            interval(found.low, found.high, "+"),
            p_text(p_value),
        ]


class Comparisons(ByName[Comparison]):
    """Each candidate's `Comparison` with one baseline, by name. Print it, or show it in a notebook.

    Args:
        alone: The comparisons. Their `p_values` are corrected here, metric by metric.
    """

    def __init__(self, alone: Mapping[str, Comparison]) -> None:
        super().__init__({name: dataclasses.replace(alone[name], p_values={}) for name in alone})
        for metric in self._metrics():
            having = self._having(metric).values()
            corrected = holm([comparison.differences[metric].p_value for comparison in having])
            for comparison, p_value in zip(having, corrected, strict=True):
                comparison.p_values[metric] = p_value

    def _metrics(self) -> list[str]:
        return list(dict.fromkeys(metric for each in self.values() for metric in each.differences))

    def _having(self, metric: str) -> dict[str, Comparison]:
        return {name: each for name, each in self.items() if metric in each.differences}

    def _document(self) -> Document:
        lead = "Each candidate is paired with the baseline."
        if self._metrics():
            lead = (
                f"Each p-value is corrected for the {len(self)} candidates by Holm's method, and a "
                "star marks one under 0.05. The intervals are each candidate's own."
            )
        if any(each.runs != (1, 1) for each in self.values()):
            lead += " Values are means over each model's runs."
        tables = []
        if changes := [
            [name, *_cells(each.changes)] for name, each in self.items() if each.changes
        ]:
            tables.append(Table(_CHANGES_TITLE, ["candidate", *_CHANGES_HEADER], changes))
        for metric in self._metrics():
            if metric in _HEADLINES or metric not in METRICS:
                rows = [each._row(name, metric) for name, each in self._having(metric).items()]
                tables.append(Table(metric, ["candidate", *_HEADER], rows))
        notes = [f"{name}: {note}" for name, each in self.items() for note in each.notes]
        return Document("Comparisons", lead, [Notes(notes), *tables])


def _cells(changes: Changes) -> list[str]:
    # Significant digits, since what 16 bits change would round to 0.000.
    sizes = f"{changes.mean:.3g}", f"{changes.largest:.3g}"
    return [f"{changes.n:,}", f"{changes.changed:,}", f"{changes.share:.2%}", *sizes]


class _Side(NamedTuple):
    """A run of the baseline or of the candidate."""

    name: str  # "baseline" or "candidate".
    rows: SharedRows
    config: Mapping[str, Any]  # As a report's.
    report: Report | None = None


@overload
def compare(baseline: Run, candidate: Run, **options: Any) -> Comparison: ...
@overload
def compare(baseline: Seeds, candidate: Run | Seeds, **options: Any) -> Comparison: ...
@overload
def compare(baseline: Run, candidate: Seeds, **options: Any) -> Comparisons: ...
@overload
def compare(
    baseline: Run | Seeds, candidate: Mapping[str, Run | Seeds], **options: Any
) -> Comparisons: ...
def compare(  # type: ignore[misc]
    baseline: Run | Seeds,
    candidate: Run | Seeds | Mapping[str, Run | Seeds],
    *,
    draws: int = DRAWS,
    seed: int = 0,
    metrics: Mapping[str, MetricFunction] | None = None,
    bins: int | None = None,
) -> Comparison | Comparisons:
    """Pair runs' rows by text and question id, and measure what changed from one to the other.

    Options are matched by name; by position if they were only renamed; and with a probability of
    zero if a choice's were only added or removed. Rows whose options differ otherwise are left out
    of the changes, with a note. Labels are never copied from one run to the other.

    Args:
        baseline: A report, logits with or without labels, or a file of them. Or a list of such
            runs, one for each seed, whose mean is then tested over both seeds and texts.
        candidate: Another such; or several candidates, by name. A list is of seeds if the baseline
            is one, and otherwise of several candidates.
        draws: The number of bootstrap draws, which resample the same texts in each run. Many
            candidates get so many draws for each ten of them.
        seed: Fixes the draws.
        metrics, bins: As for `Report.of`. By default, those that the reports were made with.

    Returns:
        The changes in answers and probabilities; and from the rows that both runs label, the
        candidate's value less the baseline's for each metric. For several candidates, that for each
        by name, with p-values that are corrected for their number.

    Raises:
        DataError: If the runs share no row that can be compared, or label one differently.

    Example:
        >>> laya_jax.compare(logits, logits).p_values["accuracy"]
        1.0
        >>> unlabelled = agent.logits(["My card was stolen."], questions)
        >>> laya_jax.compare(unlabelled, unlabelled).changes
        Changes(n=3, changed=0, share=0.0, mean=0.0, largest=0.0)
    """
    options = ReportOptions(None, draws, seed, metrics, BINS if bins is None else bins)
    old = _sides("baseline", baseline)

    def against(runs: Run | Seeds, options: ReportOptions) -> Comparison:
        new = _sides("candidate", runs)
        reports = [side.report for side in (*old, *new) if side.report]
        if metrics is None:  # Of two that share a name, the baseline's is taken.
            own = {name: f for report in reversed(reports) for name, f in report._metrics.items()}
            options = dataclasses.replace(options, metrics=own)
        if bins is None and reports:
            options = dataclasses.replace(options, bins=reports[0].config.get("bins", BINS))
        if len(old) == len(new) == 1:
            return _compare_runs(old[0], new[0], options)
        return _compare_seeds(old, new, options)

    if isinstance(candidate, list | tuple) and not isinstance(baseline, list | tuple):
        candidate = {f"candidate {number}": run for number, run in enumerate(candidate, start=1)}
    if not isinstance(candidate, Mapping):
        return against(candidate, options)
    if not candidate:
        raise ArgumentError("give at least one candidate")
    # A bootstrap's least p-value is about 2 / draws, and must outlast the correction.
    options = dataclasses.replace(options, draws=draws * math.ceil(len(candidate) / 10))
    each = tracked(candidate.items(), "comparing", "candidates")
    return Comparisons({str(name): against(runs, options) for name, runs in each})


def _sides(name: str, given: Run | Seeds) -> list[_Side]:
    sides = []
    for run in given if isinstance(given, list | tuple) else [given]:
        if isinstance(run, Report):
            sides.append(_Side(name, SharedRows(run.logits, run.predictions), run.config, run))
            continue
        table = given_logits(run)
        if not len(table):
            raise DataError(f"the {name} has no rows")
        predictions, config = predicted(table, None)
        sides.append(_Side(name, SharedRows(table, predictions), config))
    if not sides:
        raise ArgumentError(f"the {name} is an empty list; give at least one run")
    return sides


def _compare_runs(baseline: _Side, candidate: _Side, options: ReportOptions) -> Comparison:
    sides = baseline, candidate
    old, new = paired(baseline.rows, candidate.rows)
    count = len(old.logits)
    if not count:
        raise DataError(
            "the two runs share no row with the same text and question; they ask "
            f"{_ids_of(baseline)} and {_ids_of(candidate)}"
        )
    changes, on_options = changes_between(old, new)
    notes = (*_notes_on_runs(sides, old.logits, new.logits), *on_options)

    # Paired anew, so that a labelled row is not spent on an unlabelled repeat of its text.
    labelled = paired(baseline.rows.labelled(), candidate.rows.labelled())
    if all(_has_labels(rows.logits) for rows in labelled):
        measured = _measure(sides, labelled, options)
        if unlabelled := count - len(labelled[0].logits):
            notes += (f"the metrics leave out {unlabelled:,} rows that lack a label in either run",)
        return dataclasses.replace(measured, notes=(*notes, *measured.notes), changes=changes)
    if changes is None:
        raise DataError("the two runs share no labelled row, and their options cannot be matched")
    return Comparison(count, None, None, {}, (*notes, *_notes_on_no_labels(sides)), {}, changes)


def _compare_seeds(
    old: Sequence[_Side], new: Sequence[_Side], options: ReportOptions
) -> Comparison:
    sides = [*old, *new]
    shared = shared_by_all([side.rows.labelled() for side in sides])
    if not all(_has_labels(rows.logits) for rows in shared):
        raise DataError(
            "no labelled row is in every run, with the same text and question; runs of several "
            "seeds must be on the same data"
        )
    notes = []
    for side, rows in zip(sides, shared, strict=True):
        if own := len(side.rows.logits) - len(rows.logits):
            notes.append(f"left out {own:,} rows of a {side.name} run, which not every run labels")
        notes += changes_between(shared[0], rows)[1]
    for runs in (old, new):
        if len(runs) == 1:
            notes.append(f"the {runs[0].name} has one run, so it is taken not to vary with a seed")
    measured = _measure(sides, shared, options)
    return dataclasses.replace(measured, notes=tuple(dict.fromkeys((*notes, *measured.notes))))


def _measure(
    sides: Sequence[_Side], shared: Sequence[SharedRows], options: ReportOptions
) -> Comparison:
    """Do all that needs labels, from each run's paired rows. The baseline's runs come first."""
    first, *others = shared
    for rows in others:
        require_same_labels(first.logits, rows.logits)
    how = options.measuring(*first)
    estimates, correct = [], []
    for rows in (first, *(in_the_same_order(first, rows) for rows in others)):
        found, sample = how.estimates(*rows, first.logits.states)
        estimates.append(found)
        correct.append(sample.outcomes.correct)

    baselines, differences = sum(side.name == "baseline" for side in sides), {}
    for name in estimates[0]:
        if all(name in found for found in estimates):
            each = [found[name] for found in estimates]
            differences[name] = difference_of_means(each[:baselines], each[baselines:])
    pairs = itertools.product(correct[:baselines], correct[baselines:])
    gains = np.array([after - before for before, after in pairs])

    notes = [
        f"in the {side.name}, {note}" for side in sides for note in in_sample_notes(side.config)
    ]
    if any(side.report and side.config.get("bins", BINS) != how.bins for side in sides):
        notes.append(f"all runs are measured in {how.bins} bins here, unlike a report of theirs")
    return Comparison(
        n=gains.shape[1],
        fixed=round((gains > ROUNDING).sum() / len(gains)),
        broken=round((gains < -ROUNDING).sum() / len(gains)),
        differences=differences,
        notes=(*notes, *missing_intervals(differences)),
        p_values={name: found.p_value for name, found in differences.items()},
        runs=(baselines, len(sides) - baselines),
    )


def _ids_of(side: _Side) -> str:
    return brief(sorted({str(key.id) for key in side.rows.logits.questions.values}))


def _has_labels(table: Logits) -> bool:
    return bool((table.labels != UNLABELLED).any())


def _notes_on_runs(sides: tuple[_Side, _Side], old: Logits, new: Logits) -> Iterator[str]:
    for side in sides:
        if own := len(side.rows.logits) - len(old):
            yield f"left out {own:,} rows that only the {side.name} has"
        yield from (f"in the {side.name}, {note}" for note in calibration_notes(side.config))
    before, after = (" and ".join(precisions(run.sources.values)) for run in (old, new))
    if before and after and before != after:
        yield f"the baseline ran in {before} and the candidate in {after}"
        first, second = (served_by(run.sources[0]).apply(old) for run in (old, new))
        fields = zip(first, second, strict=True)
        if not all(np.array_equal(one, other, equal_nan=True) for one, other in fields):
            yield "they had different calibrations too, so not every change is rounding"
    asked = old.questions.zip(old.wordings.zip(new.wordings)).values
    if reworded := {key.id: None for key, pair in asked if all(pair) and pair[0] != pair[1]}:
        yield f"the two runs word these questions differently: {brief(list(reworded))}"


def _notes_on_no_labels(sides: tuple[_Side, _Side]) -> Iterator[str]:
    match [side.name for side in sides if not _has_labels(side.rows.logits)]:
        case []:
            cause = "no row has a label in both runs"
        case [name]:
            cause = f"the {name} has no labels"
        case _:
            cause = "neither run has labels"
    yield f"{cause}, so accuracy and the other metrics are left out"
    # With labels, rows that were paired wrongly would show by disagreeing.
    if not pairs_by_text(*(side.rows.logits for side in sides)):
        yield "a run does not record its texts, so the rows are paired by position"
