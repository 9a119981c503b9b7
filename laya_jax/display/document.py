"""What a result is shown as, whatever it is shown on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from laya_jax.metrics.figures import Figure

if TYPE_CHECKING:  # They bring in SciPy, which a process that only answers does without.
    from laya_jax.metrics.classes import Confusion
    from laya_jax.metrics.curves import Curve

NOTABLE = 0.2  # A piece of a passage is marked from this share of the largest score on.


class Strong(str):
    """A cell that is shown in bold."""


class Table(NamedTuple):
    """Its first `labels` columns are names, and the rest numbers."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | Figure]]  # A Figure is a share, drawn with its interval.
    labels: int = 1
    # A terminal shows the main tables, a text file the extra ones too, and a page all.
    tier: Literal["main", "extra", "page"] = "main"
    meanings: Sequence[str] = ()  # One for each row. A paper's formats leave them out.
    caption: Sequence[str] = ()  # Sentences on how to read it.
    is_grouped: bool = False  # Whether its first column names groups, which LaTeX makes headings.


class Notes(NamedTuple):
    lines: Sequence[str]


class Chart(NamedTuple):
    title: str
    x_label: str
    y_label: str
    caption: str
    curves: Mapping[str, "Curve"]
    has_diagonal: bool = False
    histogram: Sequence[int] = ()  # Of x, in equal bins. It goes under a smoothed curve.


class Matrix(NamedTuple):
    title: str
    confusion: "Confusion"


class Passage(NamedTuple):
    """A text whose pieces are shaded by their scores. The remarks say the gist without colour."""

    title: str
    pieces: Sequence[tuple[str, float | None]]
    remarks: Sequence[str]

    def shaded(self) -> Iterator[tuple[str, float | None, float]]:
        """Each piece, with its score's size as a share of the largest."""
        largest = max((abs(score or 0) for _, score in self.pieces), default=0) or 1
        return ((text, score, abs(score or 0) / largest) for text, score in self.pieces)


Block = Table | Notes | Chart | Matrix | Passage


class Document(NamedTuple):
    title: str
    lead: str
    blocks: Sequence[Block]
    findings: Sequence[str] = ()  # Sentences that follow the lead.

    def tables(self, *tiers: str) -> list[Table]:
        return [block for block in self.blocks if isinstance(block, Table) and block.tier in tiers]


def reliability_chart(curves: Mapping[str, "Curve"], histogram: Sequence[int] = ()) -> Chart:
    caption = (
        "How often answers of each confidence are right. A calibrated model follows the dashed "
        "line, and an over-confident one lies under it. The band is a 95% interval at each point."
    )
    return Chart("Reliability", "confidence", "accuracy", caption, curves, True, histogram)


def risk_chart(curves: Mapping[str, "Curve"]) -> Chart:
    caption = (
        "How often accepted answers are wrong, if only the most confident are accepted. The band "
        "is a 95% interval at each point."
    )
    axes = "share of answers accepted", "error among them"
    return Chart("Risk against coverage", *axes, caption, curves)


def methods_table(title: str, methods: Mapping[str, str | None]) -> Table:
    """List the metrics that each statistical method was used for."""
    rows = [
        [method, ", ".join(name for name in methods if methods[name] == method)]
        for method in dict.fromkeys(methods.values())
        if method
    ]
    return Table(title, ["method", "metrics"], rows, labels=2, tier="page")


def p_text(p: float | None) -> str:
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def number(value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{value:{sign}.3f}"


def interval(low: float | None, high: float | None, sign: str = "") -> str:
    return "" if low is None else f"{number(low, sign)} to {number(high, sign)}"
