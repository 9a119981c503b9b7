"""`compare`: two runs on the same rows, with intervals on their differences."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from laya_jax._util.files import StrPath, as_dicts
from laya_jax.display.blocks import Document, Notes, Table, interval, number
from laya_jax.display.displayable import Displayable
from laya_jax.errors import DataError, brief, require_count
from laya_jax.evaluation.provenance import calibration_notes, in_sample_notes, predicted
from laya_jax.evaluation.report import Report
from laya_jax.logits.column import Indices
from laya_jax.logits.reading import labelled_logits
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import DRAWS, Resampling, difference, missing_intervals
from laya_jax.metrics.outcomes import Outcomes, Predictions, subset
from laya_jax.metrics.registry import METRICS, compute_metrics
from laya_jax.metrics.sample import PseudoStates, Sample

Run = Report | Logits | StrPath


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
    """

    n: int
    fixed: int
    broken: int
    differences: dict[str, Difference]
    notes: tuple[str, ...]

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
            f"{self.broken:,}. A star marks an interval that leaves out zero."
        )
        rows = [
            [
                name + " *" * it.is_clear,
                *(number(it.baseline), number(it.candidate)),
                *(number(it.difference, "+"), interval(it.low, it.high, "+")),
            ]
            for name, it in self.differences.items()
        ]
        header = ["metric", "baseline", "candidate", "difference", "95% interval"]
        return Document("Comparison", lead, [Notes(self.notes), Table("Paired", header, rows)])


def compare(baseline: Run, candidate: Run, *, draws: int = DRAWS, seed: int = 0) -> Comparison:
    """Pair two runs' rows by text and question id, and resample the same states in both.

    Args:
        baseline: A report, labelled logits, or a file of them.
        candidate: Another such.
        draws: The number of bootstrap draws.
        seed: Fixes the draws.

    Returns:
        The candidate's value less the baseline's, for each metric.

    Raises:
        DataError: If the runs share no row, or label one differently.

    Example:
        >>> laya_jax.compare(logits, logits).differences["accuracy"].is_clear
        False
    """
    runs = _run(baseline), _run(candidate)
    paired = _paired_rows(runs[0][0], runs[1][0])
    old, new = (subset(*run[:2], rows) for run, rows in zip(runs, paired, strict=True))
    _require_same_labels(old[0], new[0])
    resampling = Resampling.bootstrap(
        old[0].states, require_count("draws", draws, 0), require_count("seed", seed, 0)
    )
    pseudo = PseudoStates(resampling, seed)
    before, after = (compute_metrics(Sample.of(*run, pseudo)) for run in (old, new))
    gained = Outcomes.of(*new).correct - Outcomes.of(*old).correct
    changes = {
        name: difference(before[name], after[name], is_bounded=METRICS[name].is_bounded)
        for name in before
        if name in after
    }
    differences = {
        name: Difference(
            before[name].value, after[name].value, it.value, *(it.interval or (None, None))
        )
        for name, it in changes.items()
    }
    notes = []
    for name, (table, _, about) in zip(("baseline", "candidate"), runs, strict=True):
        if len(table) > len(gained):
            notes.append(f"left out {len(table) - len(gained):,} rows that only the {name} has")
        said = (*calibration_notes(about), *in_sample_notes(about))
        notes += (f"in the {name}, {note}" for note in said)
    asked = old[0].questions.zip(old[0].wordings.zip(new[0].wordings)).values
    if reworded := {key.id: None for key, pair in asked if all(pair) and pair[0] != pair[1]}:
        notes.append(f"the two runs word these questions differently: {brief(list(reworded))}")
    counts = int((gained > 0).sum()), int((gained < 0).sum())
    return Comparison(len(gained), *counts, differences, (*notes, *missing_intervals(changes)))


def _run(run: Run) -> tuple[Logits, Predictions, dict[str, Any]]:
    if isinstance(run, Report):
        return run.logits, run.predictions, run.config
    return (table := labelled_logits(run)), *predicted(table, None)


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
        first, second = (table.questions[row].options[table.labels[row]] for table in (old, new))
        if first != second:
            raise DataError(
                f"state {old.state_index[row]}, question {brief(old.questions[row].id)} is "
                f"labelled {brief(first)} in one run and {brief(second)} in the other; compare "
                "runs on the same data"
            )
