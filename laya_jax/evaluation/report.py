"""`Report`: every metric of one run, its findings in words, and what is shown in which order."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from scipy.special import ndtri

from laya_jax._util.column import Indices
from laya_jax._util.files import StrPath, read_json, require_format
from laya_jax.calibration.calibration import MinConfidence, parse_thresholds, threshold_for
from laya_jax.calibration.rules import Predictions
from laya_jax.display.displayable import Displayable, restored
from laya_jax.display.document import (
    Block,
    Document,
    Matrix,
    Notes,
    Table,
    interval,
    methods_table,
    number,
    reliability_chart,
    risk_chart,
)
from laya_jax.display.formats import save_report
from laya_jax.errors import (
    ArgumentError,
    CalibrationWarning,
    DataError,
    brief,
    require_count,
    require_type,
    suggestion,
    warn,
)
from laya_jax.evaluation.measuring import (
    ReportOptions,
    majority_p_value,
    measure_slices,
    notes_on,
    slices_of,
    title_of,
)
from laya_jax.evaluation.provenance import (
    calibration_notes,
    in_sample_notes,
    mismatch_notes,
    predicted,
)
from laya_jax.fitting.fit import CalibrationSource, resolve_calibration
from laya_jax.logits.external import labelled_logits
from laya_jax.logits.table import Logits, data_frame, example_columns
from laya_jax.metrics import curves, summary
from laya_jax.metrics.bootstrap import DRAWS
from laya_jax.metrics.calibration_error import BINS
from laya_jax.metrics.classes import Confusion
from laya_jax.metrics.curves import Curve, SmoothedReliability
from laya_jax.metrics.figures import LEVEL, Figure, missing_intervals
from laya_jax.metrics.registry import (
    METRICS,
    MetricFunction,
)
from laya_jax.metrics.sample import subset
from laya_jax.prompt.questions import QUESTION_TYPES

FORMAT, VERSION = "laya-jax-report", 3
Figures = dict[str, Figure]

WORST_ERRORS = 20
_LEAST_ROWS = 10  # For a slice or a class to be named as the weakest.
_NOTABLE_ECE = 0.02
_MAX_DRAWN_CLASSES, _MAX_CONFUSIONS, _MAX_WORDINGS = 20, 15, 10
_LONGEST_TEXT = 300
_MODEL_KEYS = ("revision", "weights", "dtype")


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
        class_figures: By question and class, its `precision`, `recall` and any `set_coverage`.
        set_sizes: The coverage of prediction sets, by their size.
        smoothed: The reliability curve without bins, and a histogram of confidence.
        worst: The most confident mistakes, in a report that was saved with its texts.
        majority_p_value: That of the accuracy against always giving the commonest label.
    """

    config: dict[str, Any]
    figures: Figures
    slice_figures: dict[str, dict[str, Figures]]
    reliability: Curve
    risk_coverage: Curve
    confusions: dict[str, Confusion]
    notes: tuple[str, ...]
    class_figures: dict[str, dict[str, Figures]] = dataclasses.field(default_factory=dict)
    set_sizes: Figures = dataclasses.field(default_factory=dict)
    smoothed: SmoothedReliability | None = None
    worst: tuple[dict[str, Any], ...] = ()
    majority_p_value: float | None = None
    _metrics: Mapping[str, MetricFunction] = dataclasses.field(default_factory=dict, compare=False)
    _run: tuple[Logits, Predictions] | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(
        cls,
        logits: Logits | StrPath,
        calibration: CalibrationSource | None = None,
        *,
        name: str | None = None,
        min_confidence: MinConfidence | None = None,
        draws: int = DRAWS,
        seed: int = 0,
        config: Mapping[str, Any] | None = None,
        notes: Iterable[str] = (),
        metrics: Mapping[str, MetricFunction] | None = None,
        bins: int = BINS,
    ) -> "Report":
        """Compute a report from labelled logits. No model is needed.

        The baseline `random` is what equal probabilities are expected to score, and `majority` what
        each question's label frequencies do. The largest 100 slices of each kind are measured.

        A metric of your own is called for each draw of each slice, so lower `draws` if it is slow.
        NaN or a `ValueError` means that it does not apply. Overall it pools the questions, so read
        a metric of classes by question. A row that has only a distribution gives it the most
        probable option as the label.

        Args:
            logits: A table, or a file of logits or probabilities.
            calibration: A `Fit`, a `Calibration` or its file, in place of the one that was served.
            name: What reports and tables call the run. By default, the model's own name.
            min_confidence: Adds `coverage` and `selective_risk` at this threshold.
            draws: The number of bootstrap draws, or 0 for no intervals.
            seed: Fixes the draws.
            config: Entries to add to the report's `config`.
            notes: Notes to put before the report's own.
            metrics: Your own by name, each a function from probabilities [N, K] and labels [N] to
                a number. One that has a further parameter `targets` is given the distributions
                [N, K] too. They get intervals, slices and paired tests.
            bins: The number of bins in the binned calibration errors.

        Returns:
            The report.

        Raises:
            DataError: If no row has a label, or a file is bad.

        Example:
            >>> table = Logits.from_probabilities([[0.9, 0.1], [0.3, 0.7]], labels=[0, 0])
            >>> laya_jax.Report.of(table).overall["accuracy"]
            0.5
        """
        options = ReportOptions(min_confidence, draws, seed, metrics, bins)
        named = {} if name is None else {"name": require_type("name", name, str)}
        table = labelled_logits(logits, with_out_of_scope=True)
        given = None if calibration is None else resolve_calibration(calibration)
        predictions, about = predicted(table, given)
        if min_confidence is not None:
            by_bucket = parse_thresholds(min_confidence)
            asked = table.buckets.array(functools.partial(threshold_for, by_bucket), float)
            thresholds = np.where(np.isnan(asked), np.nan_to_num(predictions.min_confidence), asked)
            predictions = predictions._replace(min_confidence=thresholds)
        mismatches = [] if given is None else list(mismatch_notes(given, table, about))
        for mismatch in mismatches:
            warn(mismatch, CalibrationWarning)
        notes = (*notes, *calibration_notes(about), *mismatches, *in_sample_notes(about))
        how = options.measuring(table, predictions)
        figures, sample = how.figures(table, predictions)
        slices = slices_of(table)
        slice_figures = measure_slices(slices, figures, table, predictions, how)
        return cls(
            config={
                **(config or {}),
                **named,
                **about,
                "draws": how.draws,
                "seed": how.seed,
                "bins": how.bins,
            },
            figures=figures,
            slice_figures=slice_figures,
            reliability=curves.reliability(*sample.confidence),
            risk_coverage=curves.risk_coverage(*sample.confidence),
            confusions=sample.classes.confusions(sample.outcomes.predicted),
            notes=(
                *notes,
                *notes_on(table, figures, slices),
                *missing_intervals(_main_figures(figures)),
            ),
            class_figures=summary.class_figures(sample),
            set_sizes=summary.coverage_by_size(sample),
            smoothed=curves.smoothed(*sample.confidence),
            majority_p_value=majority_p_value(sample),
            _metrics=dict(metrics or {}),
            _run=(table, predictions),
        )

    @property
    def name(self) -> str:
        """The name that the run was given, or else that of its model."""
        # One model is listed once for each precision and calibration that it ran with.
        models = dict.fromkeys(model["name"] or "another model" for model in self.config["models"])
        return self.config.get("name") or ", ".join(models)

    @property
    def logits(self) -> Logits:
        """The rows, with any that are out of scope. A report that was read from JSON has none."""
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
        """Like `overall`, by `qid`, `type`, `language`, `tag`, `model` and each kept column."""
        return {
            dimension: {name: _values(figures) for name, figures in groups.items()}
            for dimension, groups in self.slice_figures.items()
        }

    def by(self, dimension: str, metric: str = "accuracy") -> Figures:
        """Take one metric in each slice that has it.

        Args:
            dimension: "question", "type", "language", "tag", "model" or a kept column; "class",
                for "precision", "recall" or "set_coverage"; or "set_size", for "set_coverage".
            metric: The metric's name.

        Returns:
            Each slice's figure, by its name.

        Raises:
            ArgumentError: If the report has no such dimension or metric.
        """
        has_several = len(self.class_figures) > 1
        dimensions = self.slice_figures | {
            "class": {
                f"{question}: {label}" if has_several else label: figures
                for question, classes in self.class_figures.items()
                for label, figures in classes.items()
            },
            "set_size": {size: {"set_coverage": figure} for size, figure in self.set_sizes.items()},
        }
        key = "qid" if dimension == "question" else dimension
        groups = dimensions[_known(key, [name for name in dimensions if dimensions[name]])]
        own = dict.fromkeys(name for figures in groups.values() for name in figures)
        _known(metric, self.figures if key in self.slice_figures else own)
        return {name: figures[metric] for name, figures in groups.items() if metric in figures}

    def to_frame(self) -> Any:
        """List the answers behind the figures. This needs pandas.

        Returns:
            A data frame with a row for each: its text, label, answer, confidence and kept columns.

        Raises:
            DataError: If the report was read from JSON.
        """
        return data_frame(example_columns(*self._require_run()))

    def errors(self, count: int = WORST_ERRORS) -> Any:
        """List the most confident mistakes, which are often wrong labels. This needs pandas.

        Args:
            count: How many, at most.

        Returns:
            Those rows of `to_frame`, the most confident first.

        Raises:
            DataError: If the report was read from JSON.
        """
        rows = _most_confident_errors(*self._require_run(), require_count("count", count, 0))
        frame = data_frame(example_columns(*subset(*self._require_run(), rows)))
        return frame.set_axis(rows)

    def to_json(self) -> dict[str, Any]:
        """Return what `save` writes as JSON: the fields, with `overall` and `slices`."""
        header = {"format": FORMAT, "version": VERSION, "config": self.config}
        return header | {"overall": self.overall, "slices": self.slices} | super().to_json()

    def save(self, path: StrPath, *, texts: bool = False) -> None:
        """Write the report in the format that the name ends in.

        A .tex file is a fragment to input, and a .csv or .tsv file has a row for each metric of
        each slice.

        Args:
            path: A .json, .md, .tex, .csv, .tsv or .txt file. Any other name gets an HTML page.
            texts: Whether to write the most confident mistakes, with their texts.

        Raises:
            ArgumentError: If the name ends in another format, such as .pdf.
            DataError: If texts are asked for, and the logits have none.
        """
        save_report(path, with_texts(self) if texts else dataclasses.replace(self, worst=()))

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
        try:
            report: Report = restored(cls, saved)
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
        return _document_of(self)


def with_texts(report: Report) -> Report:
    """The report with its worst errors, for a file that was asked to hold texts."""
    if report.worst:
        return report
    return dataclasses.replace(report, worst=_worst_errors(*report._require_run()))


def _known(name: str, names: Iterable[str]) -> str:
    if name not in (known := list(names)):
        raise ArgumentError(f"this report has {known}, not {brief(name)}{suggestion(name, known)}")
    return name


def _values(figures: Figures) -> dict[str, float]:
    return {"n": figures["accuracy"].n} | {name: figure.value for name, figure in figures.items()}


def _most_confident_errors(logits: Logits, predictions: Predictions, count: int) -> Indices:
    """The rows of at most `count` mistakes, the most confident first."""
    credit = logits.credit[np.arange(len(logits)), predictions.answers(logits.questions)]
    rows = np.flatnonzero(credit < logits.credit.max(1))
    return rows[np.argsort(-predictions.confidence[rows], kind="stable")[:count]]


def _worst_errors(logits: Logits, predictions: Predictions) -> tuple[dict[str, Any], ...]:
    """The most confident mistakes with their texts, as a saved report holds them."""
    if not any(text is not None for text in logits.texts):
        raise DataError("these logits hold no texts; save them with texts=True or --save-texts")
    rows = _most_confident_errors(logits, predictions, WORST_ERRORS)
    columns = example_columns(*subset(logits, predictions, rows))
    names = ("text", "question", "label", "answer", "confidence")
    lists = (np.array(columns[name], object).tolist() for name in names)
    return tuple(dict(zip(names, row, strict=True)) for row in zip(*lists, strict=True))


def _findings(report: Report) -> Iterator[str]:
    figures = report.figures
    accuracy = figures["accuracy"]
    yield _against_the_baseline(accuracy, report.majority_p_value)
    if gap := figures.get("overconfidence"):
        yield from _on_confidence(gap, figures["ece"], accuracy.n)
    yield from _weakest("slices", _slice_accuracies(report), accuracy.value)
    yield from _weakest("labels in its tables", _labels(report), accuracy.value)
    if detection := figures.get("oos_auroc"):
        yield (
            f"Among the {detection.n:,} answers to questions that have out-of-scope texts, such a "
            f"text gets a lower confidence than another {detection.value:.0%} of the time, where "
            "guessing gives 50%."
        )


def _against_the_baseline(accuracy: Figure, p_value: float | None) -> str:
    said = f"It is right in {accuracy.value:.1%} of its {accuracy.n:,} answers"
    if accuracy.low is not None:
        said += f" ({accuracy.low:.1%} to {accuracy.high:.1%})"
    majority = accuracy.majority or 0
    rival = f"always giving the commonest label ({majority:.1%})"
    if p_value is None:
        return f"{said}, beside {rival}."
    verdict = "not clearly different from"
    if p_value < LEVEL:
        verdict = "clearly better than" if accuracy.value > majority else "clearly worse than"
    return f"{said}, which is {verdict} {rival}."


def _on_confidence(gap: Figure, ece: Figure, answers: int) -> Iterator[str]:
    def rows(figure: Figure) -> str:
        if figure.n == answers:
            return f"all {answers:,} answers"
        return f"the {figure.n:,} answers that are not scores"

    if gap.low is None or gap.high is None:
        return
    if gap.low > 0 or gap.high < 0:
        kind, way = ("over", "above") if gap.value > 0 else ("under", "below")
        yield (
            f"Over {rows(gap)} it is {kind}-confident: its confidence lies "
            f"{100 * abs(gap.value):.1f} points {way} its accuracy."
        )
        return
    yield (
        f"Over {rows(gap)} it is not clearly over- or under-confident on average: confidence less "
        f"accuracy is between {100 * gap.low:+.1f} and {100 * gap.high:+.1f} points."
    )
    if ece.low is not None and ece.low > _NOTABLE_ECE:
        yield f"Yet its confidence strays from its accuracy: over {rows(ece)}, ECE is {ece:.3f}."


def _slice_accuracies(report: Report) -> dict[str, Figure]:
    return {
        f"the {title_of(dimension)} {brief(_slice_name(dimension, name))}": figures["accuracy"]
        for dimension, groups in report.slice_figures.items()
        for name, figures in groups.items()
        if figures["accuracy"].n < report.figures["accuracy"].n
    }


def _labels(report: Report) -> dict[str, Figure]:
    found = {}
    for question, classes in report.class_figures.items():
        whose = f" of {brief(question)}" if len(report.class_figures) > 1 else ""
        for label, figures in classes.items():
            if "recall" in figures:
                found[f"the label {brief(label)}{whose}"] = figures["recall"]
    return found


def _weakest(kind: str, figures: Mapping[str, Figure], overall: float) -> Iterator[str]:
    """Name the lowest, if it is under the overall accuracy after Bonferroni's correction."""
    sizable = {name: figure for name, figure in figures.items() if figure.n >= _LEAST_ROWS}
    if not sizable:
        return
    name, lowest = min(sizable.items(), key=lambda item: item[1].value)
    widening = ndtri(LEVEL / 2 / len(sizable)) / ndtri(LEVEL / 2)
    if lowest.high is not None and lowest.value + widening * (lowest.high - lowest.value) < overall:
        yield (
            f"Of the {kind} with {_LEAST_ROWS} answers or more, it is weakest on {name} "
            f"({lowest.value:.0%} right of {lowest.n:,})."
        )


def _slice_name(dimension: str, name: str) -> str:
    return "yes or no" if (dimension, name) == ("type", "noul") else name


def _main_figures(figures: Figures) -> dict[str, Figure]:
    """Return those that a report leads with. A user's own metrics are among them."""
    return {name: figures[name] for name in figures if name not in METRICS or METRICS[name].is_main}


def _document_of(report: Report) -> Document:
    config = report.config
    data = f" on {config['data']}" if "data" in config else ""
    lead = f"{report.name}{data}: {report.overall['n']:,} answers about {config['states']:,} texts."
    if outside := config.get("out_of_scope"):
        lead += (
            f" Another {outside:,} are about texts that are out of scope, and count only toward "
            "the metrics of finding those and of abstaining."
        )
    return Document("Evaluation", lead, list(_blocks(report)), list(_findings(report)))


def _blocks(report: Report) -> Iterator[Block]:
    yield Notes(report.notes)
    yield from _overall(report)
    curve, histogram = report.smoothed or (report.reliability, ())
    yield reliability_chart({"": curve}, histogram)
    yield risk_chart({"": report.risk_coverage})
    for dimension, groups in report.slice_figures.items():
        if any(each["accuracy"].n < report.overall["n"] for each in groups.values()):
            yield _slices(dimension, groups)
    if report.set_sizes:
        sizes: list[list[str | Figure]] = [
            [size, f"{figure.n:,}", figure] for size, figure in report.set_sizes.items()
        ]
        yield Table("By set size", ["options", "n", "set_coverage"], sizes)
    if mistakes := _commonest_mistakes(report):
        yield Table("Commonest mistakes", ["question", "label", "answer", "n"], mistakes, 3)
    if report.worst:
        yield _worst(report.worst)
    for question, matrix in report.confusions.items():
        if classes := report.class_figures.get(question):
            yield _classes(question, classes)
        if len(matrix.labels) <= _MAX_DRAWN_CLASSES:
            yield Matrix(f"Confusion: {question}", matrix)
    methods = {name: figure.method for name, figure in report.figures.items()}
    if any(methods.values()):
        yield methods_table("The intervals", methods)
    yield Table("To repeat this run", ["what", "value"], list(_record(report.config)), 2, "page")


def _overall(report: Report) -> Iterator[Table]:
    has_one_type = len(report.slice_figures["type"]) == 1
    repeats = [f"{kind}_accuracy" for kind in QUESTION_TYPES if has_one_type]
    if report.figures["ece"].n == report.figures["accuracy"].n:
        repeats.append("ece_all")
    main = _main_figures(report.figures)
    rest = {name: each for name, each in report.figures.items() if name not in [*main, *repeats]}
    baselines = (
        "Random is the value for guessing, and majority for going by the labels' frequencies."
    )
    yield _metrics("Overall", main)._replace(caption=[baselines])
    withheld = [f"{note[0].upper()}{note[1:]}." for note in missing_intervals(rest)]
    yield _metrics("More metrics", rest)._replace(tier="extra", caption=withheld)


def _metrics(title: str, figures: Figures) -> Table:
    return Table(
        title,
        ["metric", "value", "95% interval", "n", "random", "majority"],
        [[name, *_cells(figure)] for name, figure in figures.items()],
        meanings=[METRICS[name].meaning if name in METRICS else "" for name in figures],
    )


def _cells(figure: Figure) -> list[str]:
    baselines = number(figure.random), number(figure.majority)
    return [number(figure.value), interval(figure.low, figure.high), f"{figure.n:,}", *baselines]


def _slices(dimension: str, groups: Mapping[str, Figures]) -> Table:
    rows: list[list[str | Figure]] = []
    for name, figures in groups.items():
        accuracy = figures["accuracy"]
        others = map(number, [accuracy.majority, figures["nll"].value, figures["ece"].value])
        rows.append([_slice_name(dimension, name), f"{accuracy.n:,}", accuracy, *others])
    reasons = dict.fromkeys(figures["accuracy"].withheld for figures in groups.values())
    caption = [f"Some have no interval: {reason}." for reason in reasons if reason]
    title = title_of(dimension)
    header = [title, "n", "accuracy", "majority", "nll", "ece"]
    return Table(f"By {title}", header, rows, caption=caption)


def _commonest_mistakes(report: Report) -> list[list[str]]:
    """Over all the questions. More are listed in place of a matrix that is too large to draw."""
    has_many = any(len(each.labels) > _MAX_DRAWN_CLASSES for each in report.confusions.values())
    most = _MAX_CONFUSIONS if has_many else 6
    mistakes = [
        (count, [question, label, answer, f"{count:,}"])
        for question, matrix in report.confusions.items()
        for label, answer, count in matrix.commonest(most)
    ]
    mistakes.sort(key=lambda mistake: -mistake[0])
    return [cells for _, cells in mistakes[:most]]


def _classes(question: str, classes: Mapping[str, Figures]) -> Table:
    """Many classes are listed from the lowest recall up."""
    metrics = ["precision", "recall"]
    if any("set_coverage" in figures for figures in classes.values()):
        metrics.append("set_coverage")
    never_labelled = Figure(math.inf, 0)
    recalls = {label: figures.get("recall", never_labelled) for label, figures in classes.items()}
    labels = list(classes)
    if len(labels) > _MAX_DRAWN_CLASSES:
        labels.sort(key=lambda label: recalls[label].value)
    rows: list[list[str | Figure]] = [
        [label, f"{recalls[label].n:,}", *(classes[label].get(name, "") for name in metrics)]
        for label in labels
    ]
    caption = [
        "Precision is how often this answer is right when it is given.",
        "Recall is how often a text with this label gets this answer.",
        "Each is followed by its 95% interval.",
    ]
    header = ["label", "n", *metrics]
    return Table(f"By class: {question}", header, rows, tier="page", caption=caption)


def _worst(errors: tuple[dict[str, Any], ...]) -> Table:
    def cut(text: str) -> str:
        return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."

    names = ["text", "question", "label", "answer"]
    rows = []
    for error in errors:
        rows.append([*(cut(str(error[name])) for name in names), number(error["confidence"])])
    return Table("Most confident mistakes", [*names, "confidence"], rows, len(names))


def _record(config: Mapping[str, Any]) -> Iterator[list[str]]:
    for model in config["models"]:
        known = [f"{key} {model[key]}" for key in _MODEL_KEYS if model.get(key)]
        yield ["model", ", ".join([model["name"] or "another model", *known])]
    for calibration in config.get("calibrations", ()):
        yield ["calibration", calibration["name"]]
    for question in config.get("questions", ())[:_MAX_WORDINGS]:
        options = "; ".join(question["options"][index] for index in question["order"])
        yield [f"question {question['id']}", f"{question['instructions']} Options: {options}"]
    listed = ("models", "calibrations", "questions", "states", "truncated", "out_of_scope")
    yield from ([str(key), str(value)] for key, value in config.items() if key not in listed)
