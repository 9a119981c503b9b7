"""`compare`: two runs on the same rows, with intervals on their differences."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from laya_jax._util.files import StrPath, as_dicts
from laya_jax._util.progress import tracked
from laya_jax.display.blocks import Document, Notes, Table, interval, number, p_text
from laya_jax.display.displayable import Displayable
from laya_jax.errors import ArgumentError, DataError, brief
from laya_jax.evaluation.provenance import calibration_notes, in_sample_notes, predicted
from laya_jax.evaluation.report import Report
from laya_jax.evaluation.settings import measuring
from laya_jax.logits.column import Indices
from laya_jax.logits.predictions import Predictions
from laya_jax.logits.reading import labelled_logits
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import DRAWS, difference, missing_intervals
from laya_jax.metrics.calibration_error import BINS
from laya_jax.metrics.outcomes import Outcomes, in_scope, subset
from laya_jax.metrics.registry import MetricFunction, described
from laya_jax.metrics.significance import holm, p_value

Run = Report | Logits | StrPath
Candidates = Mapping[str, Run] | list[Run] | tuple[Run, ...]

_LEVEL = 0.05
_HEADER = ("baseline", "candidate", "difference", "95% interval", "p")
_HEADLINES = ("accuracy", "nll", "ece", "oos_auroc")  # Shown for several candidates.


class Difference(NamedTuple):
    baseline: float
    candidate: float
    difference: float  # The candidate's value less the baseline's.
    low: float | None
    high: float | None

    @property
    def is_clear(self) -> bool:
        """Whether the 95% interval leaves out zero."""
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high

    @property
    def p_value(self) -> float | None:
        """Two-sided, and for this comparison alone."""
        return p_value(self.difference, self.low, self.high)


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Displayable):
    """Two runs on the same rows. Print it, or show it in a notebook.

    Attributes:
        n: The number of paired rows.
        fixed: The rows that the baseline gets wrong and the candidate right.
        broken: The rows that the baseline gets right and the candidate wrong.
        differences: For each metric, the `baseline`, the `candidate` and their `difference`, with
            its 95% interval from `low` to `high`. It `is_clear` if that leaves out zero.
        notes: What a reader of the differences should know.
        p_values: For each metric, two-sided. Among several candidates, they are Holm's.
    """

    n: int
    fixed: int
    broken: int
    differences: dict[str, Difference]
    notes: tuple[str, ...]
    p_values: dict[str, float | None] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Convert to plain values.

        Returns:
            A dict that `json.dumps` takes.
        """
        return dataclasses.asdict(self) | {"differences": as_dicts(self.differences)}

    def __repr__(self) -> str:
        return f"Comparison(n={self.n}, accuracy {self.differences['accuracy'].difference:+.3f})"

    def _document(self) -> Document:
        lead = (
            f"{self.n:,} paired answers: the candidate fixes {self.fixed:,} and breaks "
            f"{self.broken:,}. A star marks a p-value under 0.05."
        )
        rows = [self._row(name, name) for name in self.differences]
        return Document(
            "Comparison", lead, [Notes(self.notes), Table("Paired", ["metric", *_HEADER], rows)]
        )

    def _row(self, title: str, metric: str) -> list[str]:
        it, p = self.differences[metric], self.p_values.get(metric)
        return [
            title + " *" * (p is not None and p < _LEVEL),
            *(number(it.baseline), number(it.candidate)),
            *(number(it.difference, "+"), interval(it.low, it.high, "+"), p_text(p)),
        ]


class Comparisons(Displayable, Mapping[str, Comparison]):
    """Each candidate's `Comparison` with one baseline, by name. Print it, or show it in a notebook.

    Args:
        alone: The comparisons. Their `p_values` are corrected here, metric by metric.
    """

    def __init__(self, alone: Mapping[str, Comparison]) -> None:
        self._each = {name: dataclasses.replace(it, p_values={}) for name, it in alone.items()}
        for metric in dict.fromkeys(metric for it in alone.values() for metric in it.differences):
            having = [it for it in self._each.values() if metric in it.differences]
            corrected = holm([it.differences[metric].p_value for it in having])
            for comparison, p in zip(having, corrected, strict=True):
                comparison.p_values[metric] = p

    def __getitem__(self, name: str) -> Comparison:
        return self._each[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._each)

    def __len__(self) -> int:
        return len(self._each)

    def __repr__(self) -> str:
        return f"Comparisons({list(self)})"

    def _document(self) -> Document:
        lead = (
            f"Each p-value is corrected for the {len(self)} candidates by Holm's method, and a "
            "star marks one under 0.05. The intervals are each candidate's own."
        )
        metrics = dict.fromkeys(metric for it in self.values() for metric in it.differences)
        tables = [
            Table(
                metric,
                ["candidate", *_HEADER],
                [it._row(name, metric) for name, it in self.items() if metric in it.differences],
            )
            for metric in metrics
            if metric in _HEADLINES or metric not in described()
        ]
        notes = [f"{name}: {note}" for name, it in self.items() for note in it.notes]
        return Document("Comparisons", lead, [Notes(notes), *tables])


@overload
def compare(baseline: Run, candidate: Run, **options: Any) -> Comparison: ...
@overload
def compare(baseline: Run, candidate: Candidates, **options: Any) -> Comparisons: ...
def compare(  # type: ignore[misc]
    baseline: Run,
    candidate: Run | Candidates,
    *,
    draws: int = DRAWS,
    seed: int = 0,
    metrics: Mapping[str, MetricFunction] | None = None,
    bins: int | None = None,
) -> Comparison | Comparisons:
    """Pair runs' rows by text and question id, and resample the same states in each.

    Args:
        baseline: A report, labelled logits, or a file of them.
        candidate: Another such; or several, in a list or by name.
        draws: The number of bootstrap draws.
        seed: Fixes the draws.
        metrics, bins: As for `Report.of`. By default, those that the reports were made with.

    Returns:
        The candidate's value less the baseline's, for each metric. For several candidates, that
        for each by name, with p-values that are corrected for their number.

    Raises:
        DataError: If the runs share no row, or label one differently.

    Example:
        >>> laya_jax.compare(logits, logits).p_values["accuracy"]
        1.0
    """
    options = draws, seed, metrics, bins
    if isinstance(candidate, list | tuple):
        candidate = {f"candidate {number}": run for number, run in enumerate(candidate, start=1)}
    if not isinstance(candidate, Mapping):
        return _compare(baseline, candidate, *options)
    if not candidate:
        raise ArgumentError("give at least one candidate")
    each = tracked(candidate.items(), "comparing", "candidates")
    return Comparisons({str(name): _compare(baseline, run, *options) for name, run in each})


def _compare(
    baseline: Run,
    candidate: Run,
    draws: int,
    seed: int,
    metrics: Mapping[str, MetricFunction] | None,
    bins: int | None,
) -> Comparison:
    runs = _run(baseline), _run(candidate)
    paired = _paired_rows(runs[0][0], runs[1][0])
    old, new = (subset(*run[:2], rows) for run, rows in zip(runs, paired, strict=True))
    _require_same_labels(old[0], new[0])
    reports = [run for run in (candidate, baseline) if isinstance(run, Report)]
    if metrics is None:
        metrics = {name: it for report in reports for name, it in report._metrics.items()}
    if bins is None:
        bins = reports[-1].config.get("bins", BINS) if reports else BINS
    rebinned = [f"both runs are measured in {bins} bins here, unlike a report of theirs"] * any(
        report.config.get("bins", BINS) != bins for report in reports
    )
    how = measuring(draws, seed, bins, metrics, *in_scope(*old))
    before, after = (how.estimates(*run, old[0].states)[0] for run in (old, new))
    gained = Outcomes.of(*in_scope(*new)).correct - Outcomes.of(*in_scope(*old)).correct
    unbounded = [name for name, it in how.metrics.items() if not it.is_bounded]
    changes = {
        name: difference(before[name], after[name], is_bounded=name not in unbounded)
        for name in before
        if name in after
    }
    differences = {
        name: Difference(
            before[name].value, after[name].value, it.value, *(it.interval or (None, None))
        )
        for name, it in changes.items()
    }
    return Comparison(
        len(gained),
        int((gained > 0).sum()),
        int((gained < 0).sum()),
        differences,
        (*_notes(runs, old[0], new[0]), *rebinned, *missing_intervals(changes)),
        {name: it.p_value for name, it in differences.items()},
    )


def _notes(runs: Sequence[Any], old: Logits, new: Logits) -> Iterator[str]:
    for name, (table, _, about) in zip(("baseline", "candidate"), runs, strict=True):
        if len(table) > len(old):
            yield f"left out {len(table) - len(old):,} rows that only the {name} has"
        said = (*calibration_notes(about), *in_sample_notes(about))
        yield from (f"in the {name}, {note}" for note in said)
    asked = old.questions.zip(old.wordings.zip(new.wordings)).values
    if reworded := {key.id: None for key, pair in asked if all(pair) and pair[0] != pair[1]}:
        yield f"the two runs word these questions differently: {brief(list(reworded))}"


def _run(run: Run) -> tuple[Logits, Predictions, dict[str, Any]]:
    if isinstance(run, Report):
        return run.logits, run.predictions, run.config
    return (table := labelled_logits(run, with_out_of_scope=True)), *predicted(table, None)


def _paired_rows(old: Logits, new: Logits) -> tuple[Indices, Indices]:
    """By text where both know it, and otherwise by position. Repeats pair up in order."""
    by_text = old.state_digest.all() and new.state_digest.all()
    by_id = None not in old.question_ids and None not in new.question_ids

    def keyed(table: Logits) -> dict[tuple[Any, ...], int]:
        states = (table.state_digest if by_text else table.state_index).tolist()
        rows: dict[tuple[Any, ...], int] = {}
        repeats: dict[tuple[Any, ...], int] = {}
        for row, (state, name) in enumerate(zip(states, table.question_ids, strict=True)):
            key = state, by_id and name
            repeats[key] = repeats.get(key, 0) + 1
            rows[(*key, repeats[key])] = row
        return rows

    theirs = keyed(new)
    pairs = [(row, theirs[key]) for key, row in keyed(old).items() if key in theirs]
    if not pairs:
        ids = " and ".join(brief(sorted(set(map(str, t.question_ids)))) for t in (old, new))
        raise DataError(
            f"the two runs share no row with the same text and question; they ask {ids}"
        )
    first, second = np.array(pairs).T
    return first, second


def _require_same_labels(old: Logits, new: Logits) -> None:
    """Options may be reordered or renamed between runs, but not both."""
    for row in np.flatnonzero(old.labels != new.labels).tolist():
        first, second = (
            "out of scope" if it.out_of_scope[row] else it.questions[row].options[it.labels[row]]
            for it in (old, new)
        )
        if first != second:
            raise DataError(
                f"state {old.state_index[row]}, question {brief(old.questions[row].id)} is "
                f"labelled {brief(first)} in one run and {brief(second)} in the other; compare "
                "runs on the same data"
            )
