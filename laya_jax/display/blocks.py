"""What a report is made of, whatever it is shown on."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from laya_jax.metrics.classes import Confusion
from laya_jax.metrics.diagrams import Curve
from laya_jax.metrics.summary import Figure


class Table(NamedTuple):
    """Its first `labels` columns are names, and the rest numbers."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | Figure]]  # A Figure is a share, drawn with its interval.
    labels: int = 1


class Notes(NamedTuple):
    lines: Sequence[str]


class Chart(NamedTuple):
    title: str
    x_label: str
    y_label: str
    curves: Mapping[str, Curve]
    has_diagonal: bool = False


class Matrix(NamedTuple):
    title: str
    confusion: Confusion


Block = Table | Notes | Chart | Matrix


class Document(NamedTuple):
    title: str
    lead: str
    blocks: Sequence[Block]


def reliability_chart(curves: Mapping[str, Curve]) -> Chart:
    return Chart("Reliability", "confidence", "accuracy", curves, has_diagonal=True)


def risk_chart(curves: Mapping[str, Curve]) -> Chart:
    return Chart("Risk against coverage", "share of answers accepted", "error among them", curves)


def number(value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{value:{sign}.3f}"


def interval(low: float | None, high: float | None, sign: str = "") -> str:
    return "" if low is None else f"{number(low, sign)} to {number(high, sign)}"
