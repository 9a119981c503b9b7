"""`Report`: every figure of one run."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from laya_jax._util.files import StrPath, as_dicts, read_json, require_format
from laya_jax.calibration.abstention import MinConfidence, parse_thresholds
from laya_jax.calibration.fit import CalibrationSource, resolve_calibration
from laya_jax.display import blocks
from laya_jax.display.blocks import Block, Document, Matrix, Notes, Table, interval, number
from laya_jax.display.displayable import Displayable
from laya_jax.display.writers import save_report
from laya_jax.errors import ArgumentError, DataError, brief, require_count, suggestion, warn
from laya_jax.evaluation.provenance import (
    calibration_notes,
    in_sample_notes,
    mismatch_notes,
    predicted,
)
from laya_jax.evaluation.slices import MAX_SLICES, TITLES, slices_of
from laya_jax.logits.reading import labelled_logits
from laya_jax.logits.table import Logits
from laya_jax.metrics import diagrams
from laya_jax.metrics.bootstrap import DRAWS, Resampling
from laya_jax.metrics.classes import Confusion
from laya_jax.metrics.diagrams import Curve
from laya_jax.metrics.outcomes import Outcomes, Predictions, subset
from laya_jax.metrics.sample import confidence_rows
from laya_jax.metrics.summary import Figure, summarise
from laya_jax.prompt.questions import QUESTION_TYPES

FORMAT, VERSION = "laya-jax-report", 1
Figures = dict[str, Figure]
_MAX_DRAWN_CLASSES, _MAX_CUTS = 20, 5


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Report(Displayable):
    """Every figure of one run. Print it, show it in a notebook, or save it.

    Attributes:
        config: The models, questions, calibration and settings behind the figures.
        figures: Each metric's `Figure`, over all rows.
        slice_figures: The same by dimension and then by slice.
        reliability: Accuracy against confidence.
        risk_coverage: The error among accepted answers against their share.
        confusions: Each question's confusion matrix.
        notes: What a reader of the figures should know.
    """

    config: dict[str, Any]
    figures: Figures
    slice_figures: dict[str, dict[str, Figures]]
    reliability: Curve
    risk_coverage: Curve
    confusions: dict[str, Confusion]
    notes: tuple[str, ...]
    _run: tuple[Logits, Predictions] | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(
        cls,
        logits: Logits | StrPath,
        calibration: CalibrationSource | None = None,
        *,
        min_confidence: MinConfidence | None = None,
        draws: int = DRAWS,
        seed: int = 0,
        config: Mapping[str, Any] | None = None,
        notes: Iterable[str] = (),
    ) -> "Report":
        """Compute a report from labelled logits. No model is needed.

        Args:
            logits: A table, or a file of logits or probabilities.
            calibration: A `Fit`, a `Calibration` or its file, in place of the one that was served.
            min_confidence, draws, seed: As for `evaluate`.
            config: Entries to add to the report's `config`.
            notes: Notes to put before the report's own.

        Returns:
            The report.

        Raises:
            DataError: If no row has a label, or a file is bad.

        Example:
            >>> table = Logits.from_probabilities([[0.9, 0.1], [0.3, 0.7]], labels=[0, 0])
            >>> laya_jax.Report.of(table).overall["accuracy"]
            0.5
        """
        table = labelled_logits(logits)
        draws, seed = require_count("draws", draws, 0), require_count("seed", seed, 0)
        given = None if calibration is None else resolve_calibration(calibration)
        predictions, about = predicted(table, given)
        if min_confidence is not None:
            thresholds = table.buckets.array(parse_thresholds(min_confidence).at)
            predictions = predictions._replace(min_confidence=thresholds)
        mismatches = [] if given is None else list(mismatch_notes(given, table, about))
        for mismatch in mismatches:
            warn(mismatch)
        notes = (*notes, *calibration_notes(about), *mismatches, *in_sample_notes(about))
        figures, caveats, classes = summary = summarise(table, predictions, draws, seed)
        known = {np.arange(len(table)).tobytes(): summary}  # Dimensions often cut alike.

        def figures_of(rows: np.ndarray) -> Figures:
            if (key := rows.tobytes()) not in known:
                known[key] = summarise(*subset(table, predictions, rows), draws, seed)
            return known[key].figures

        slices, outcomes = slices_of(table), Outcomes.of(table, predictions)
        slice_figures = {
            dimension: {
                name: figures_of(rows)
                for name, rows in itertools.islice(groups.items(), MAX_SLICES)
            }
            for dimension, groups in slices.items()
            if groups
        }
        if not caveats and any(it.notes for it in known.values()):
            caveats = ("some slices lack intervals, having too few states in all or for an option",)
        rows = confidence_rows(table)
        resampling = Resampling.bootstrap(table.states[rows], draws, seed)
        judged = resampling, outcomes.confidence[rows], outcomes.correct[rows]
        return cls(
            config={**(config or {}), **about, "draws": draws, "seed": seed},
            figures=figures,
            slice_figures=slice_figures,
            reliability=diagrams.reliability(*judged),
            risk_coverage=diagrams.risk_coverage(*judged),
            confusions=classes.confusions(outcomes.predicted),
            notes=(*notes, *_notes(table, figures, slices), *caveats),
            _run=(table, predictions),
        )

    @property
    def logits(self) -> Logits:
        """The labelled rows. A report that was read from JSON has none, and raises `DataError`."""
        return self._require_run()[0]

    @property
    def predictions(self) -> Predictions:
        """Each row's probabilities and confidence, as `predict` would give them."""
        return self._require_run()[1]

    @property
    def overall(self) -> dict[str, float]:
        """`n` and each metric's value. `figures` adds intervals and baselines."""
        return _values(self.figures)

    @property
    def slices(self) -> dict[str, dict[str, dict[str, float]]]:
        """Like `overall`, by `qid`, `type`, `language`, `tag` and `model`."""
        return _each_slice(self.slice_figures, _values)

    def by(self, dimension: str, metric: str = "accuracy") -> Figures:
        """Take one metric in each slice that has it.

        Args:
            dimension: "question", "type", "language", "tag" or "model".
            metric: The metric's name.

        Returns:
            Each slice's figure, by its name.

        Raises:
            ArgumentError: If the report has no such dimension or metric.
        """
        key = "qid" if dimension == "question" else dimension
        for name, known in ((key, self.slice_figures), (metric, self.figures)):
            if name not in known:
                hint = suggestion(name, known)
                raise ArgumentError(f"this report has {list(known)}, not {brief(name)}{hint}")
        return {name: it[metric] for name, it in self.slice_figures[key].items() if metric in it}

    def to_json(self) -> dict[str, Any]:
        """Convert to plain values.

        Returns:
            A dict that `json.dumps` takes, as `save` writes it.
        """
        return {
            "format": FORMAT,
            "version": VERSION,
            "config": self.config,
            "overall": self.overall,
            "slices": self.slices,
            "figures": as_dicts(self.figures),
            "slice_figures": _each_slice(self.slice_figures, as_dicts),
            "reliability": self.reliability._asdict(),
            "risk_coverage": self.risk_coverage._asdict(),
            "confusions": as_dicts(self.confusions),
            "notes": list(self.notes),
        }

    def save(self, path: StrPath) -> None:
        """Write the report in the format that the name ends in.

        Args:
            path: A .json, .md, .tex, .csv, .tsv or .txt file. Any other name gets an HTML page.

        Raises:
            ArgumentError: If the name ends in another format, such as .pdf.
        """
        save_report(path, self)

    @classmethod
    def load(cls, path: StrPath) -> "Report":
        """Read a report that was saved as JSON.

        Args:
            path: The file.

        Returns:
            The report, which has the figures and not the logits.

        Raises:
            DataError: If the file is damaged, of another kind, or of a newer version.
        """
        saved = read_json(path)
        require_format(saved, FORMAT, VERSION, path)

        def figures(table: Mapping[str, Any]) -> Figures:
            return {name: Figure(**fields) for name, fields in table.items()}

        try:
            report = cls(
                config=saved["config"],
                figures=figures(saved["figures"]),
                slice_figures=_each_slice(saved["slice_figures"], figures),
                reliability=Curve(**saved["reliability"]),
                risk_coverage=Curve(**saved["risk_coverage"]),
                confusions={name: Confusion(**it) for name, it in saved["confusions"].items()},
                notes=tuple(saved["notes"]),
            )
            report._repr_html_()  # Reads every part, so that damage shows now.
        except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
            raise DataError(f"{path} is a damaged report ({brief(error)})") from None
        return report

    def __repr__(self) -> str:
        return f"Report(n={self.overall['n']}, accuracy={self.overall['accuracy']:.3f})"

    def _require_run(self) -> tuple[Logits, Predictions]:
        if self._run is None:
            raise DataError("a report read from JSON has no logits; use Report.of(saved_logits)")
        return self._run

    def _document(self) -> Document:
        models = ", ".join(model["name"] or "another model" for model in self.config["models"])
        data = f" on {self.config['data']}" if "data" in self.config else ""
        lead = (
            f"{models}{data}: {self.overall['n']:,} answers about {self.config['states']:,} states."
        )
        return Document("Evaluation", lead, list(self._blocks()))

    def _blocks(self) -> Iterator[Block]:
        yield Notes(self.notes)
        has_one_type = len(self.slice_figures["type"]) == 1
        repeats = [f"{kind}_accuracy" for kind in QUESTION_TYPES if has_one_type]
        yield Table(
            "Overall",
            ["metric", "value", "95% interval", "n", "random", "majority"],
            [
                [name, number(f.value), interval(f.low, f.high), f"{f.n:,}", *map(number, f[4:])]
                for name, f in self.figures.items()
                if name not in repeats
            ],
        )
        yield blocks.reliability_chart({"": self.reliability})
        yield blocks.risk_chart({"": self.risk_coverage})
        for dimension, groups in self.slice_figures.items():
            if any(each["accuracy"].n < self.overall["n"] for each in groups.values()):
                yield _slice_table(TITLES[dimension], groups)
        mistakes = [
            [question, label, answer, f"{count:,}"]
            for question, matrix in self.confusions.items()
            for label, answer, count in matrix.commonest(max(2, 6 // len(self.confusions)))
        ]
        if mistakes:
            yield Table("Commonest mistakes", ["question", "label", "answer", "n"], mistakes, 3)
        for question, matrix in self.confusions.items():
            if len(matrix.labels) <= _MAX_DRAWN_CLASSES:
                yield Matrix(f"Confusion: {question}", matrix)


def _slice_table(title: str, groups: Mapping[str, Figures]) -> Table:
    rows: list[list[str | Figure]] = []
    for name, figures in groups.items():
        accuracy, values = figures["accuracy"], [figures[key].value for key in ("nll", "ece")]
        rows.append([name, f"{accuracy.n:,}", accuracy, *map(number, [accuracy.majority, *values])])
    return Table(f"By {title}", [title, "n", "accuracy", "majority", "nll", "ece"], rows)


def _notes(
    table: Logits, figures: Figures, slices: Mapping[str, Mapping[str, Any]]
) -> Iterator[str]:
    if cut := int(table.truncated.sum()):
        yield f"the model saw only part of the text in {cut:,} of {len(table):,} rows; see max_len"
    asked = table.questions.zip(table.cuts).values
    cuts = dict.fromkeys(f"question {brief(key.id)}: {'; '.join(it)}" for key, it in asked if it)
    yield from itertools.islice(cuts, _MAX_CUTS)
    if len(cuts) > _MAX_CUTS:
        yield f"the budget cut {len(cuts) - _MAX_CUTS:,} more questions"
    if "coverage" in figures and "selective_risk" not in figures:
        yield "every answer abstains, so there is no selective risk"
    for dimension, groups in slices.items():
        if len(groups) > MAX_SLICES:
            yield f"only the largest {MAX_SLICES} of {len(groups):,} {TITLES[dimension]}s show"


def _values(figures: Figures) -> dict[str, float]:
    return {"n": figures["accuracy"].n} | {name: it.value for name, it in figures.items()}


def _each_slice(
    slices: Mapping[str, Mapping[str, Any]], function: Any
) -> dict[str, dict[str, Any]]:
    return {
        dimension: {name: function(entry) for name, entry in groups.items()}
        for dimension, groups in slices.items()
    }
