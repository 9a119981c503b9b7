"""What a reader wants to know of a report, in a few sentences."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from laya_jax.errors import brief
from laya_jax.evaluation.slices import title_of
from laya_jax.metrics.summary import Figure

if TYPE_CHECKING:
    from laya_jax.evaluation.report import Report

_LEAST_ROWS = 10  # For a slice or a class to be named as the weakest.
_NOTABLE_ECE = 0.02


def findings(report: "Report") -> Iterator[str]:
    figures = report.figures
    yield _against_the_baseline(figures["accuracy"])
    if (gap := figures.get("overconfidence")) and gap.low is not None and gap.high is not None:
        yield _on_confidence(gap.value, gap.low, gap.high, figures["ece"])
    if weakest := list(_weakest(report)):
        yield f"It is weakest on {', and on '.join(weakest)}. The lowest of many is partly luck."
    if detection := figures.get("oos_auroc"):
        yield (
            f"An out-of-scope text gets a lower confidence than another {detection.value:.0%} of "
            "the time, where guessing gives 50%."
        )


def _against_the_baseline(accuracy: Figure) -> str:
    said = f"It is right in {accuracy.value:.1%} of its answers"
    rival = f"always giving the commonest label ({accuracy.majority or 0:.1%})"
    if accuracy.low is None or accuracy.high is None or accuracy.majority is None:
        return f"{said}, beside {rival}."
    verdict = "not clearly different from"
    if not accuracy.low <= accuracy.majority <= accuracy.high:
        verdict = f"clearly {'better' if accuracy.low > accuracy.majority else 'worse'} than"
    return f"{said} ({accuracy.low:.1%} to {accuracy.high:.1%}), which is {verdict} {rival}."


def _on_confidence(gap: float, low: float, high: float, ece: Figure) -> str:
    if low > 0 or high < 0:
        kind, way = ("over", "above") if gap > 0 else ("under", "below")
        return (
            f"It is {kind}-confident: its confidence lies {100 * abs(gap):.1f} points {way} its "
            "accuracy."
        )
    if ece.low is not None and ece.low > _NOTABLE_ECE:
        return (
            "Its confidence is about right on average, but too high for some answers and too low "
            f"for others (ECE {ece.value:.3f})."
        )
    return (
        "It is not clearly over- or under-confident: confidence less accuracy is between "
        f"{100 * low:+.1f} and {100 * high:+.1f} points."
    )


def _weakest(report: "Report") -> Iterator[str]:
    """The slice and the class whose intervals end lowest, if that is under the overall accuracy."""
    overall = report.figures["accuracy"]
    slices = {
        f"the {title_of(dimension)} {brief(name)}": figures["accuracy"]
        for dimension, groups in reversed(report.slice_figures.items())
        for name, figures in groups.items()
        if dimension != "type"
    }
    named = len(report.class_figures) > 1
    classes = {
        f"the label {brief(label)}{f' of {brief(question)}' * named}": figures["recall"]
        for question, groups in report.class_figures.items()
        for label, figures in groups.items()
        if "recall" in figures
    }
    for figures in (slices, classes):
        yield from _lowest(figures, overall.value)


def _lowest(figures: Mapping[str, Figure], overall: float) -> Iterator[str]:
    weak = [it for it in figures.items() if it[1].n >= _LEAST_ROWS and (it[1].high or 1) < overall]
    for name, figure in sorted(weak, key=lambda item: item[1].high or 1)[:1]:
        yield f"{name} ({figure.value:.0%} right of {figure.n:,})"
