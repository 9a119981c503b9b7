"""What a report and a comparison hold for each metric."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

LEVEL = 0.05  # Of every test, and what each interval leaves out.


class Figure(NamedTuple):
    """A metric's value, with its uncertainty and what two baselines would score.

    It formats as its value does, as in `f"{figure:.1%}"`.

    Attributes:
        value: The metric on the data.
        n: The number of rows behind it.
        low: The lower end of its 95% interval, or None if it has none.
        high: The upper end.
        random: Its value for equal probabilities and random answers, where that applies.
        majority: Its value for the labels' frequencies, likewise.
        method: The name of the method that gave the interval.
        withheld: Why there is no interval, where one was asked for.
    """

    value: float
    n: int
    low: float | None = None
    high: float | None = None
    random: float | None = None
    majority: float | None = None
    method: str | None = None
    withheld: str | None = None

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)


class Difference(NamedTuple):
    """One metric in two runs on the same rows.

    Attributes:
        baseline: The first run's value.
        candidate: The second run's.
        difference: The candidate's value less the baseline's.
        low: The lower end of its 95% interval, or None if it has none.
        high: The upper end.
        p_value: Two-sided, and for this comparison alone.
        method: The name of the paired test.
        withheld: Why there is no interval or test, where they were asked for.
    """

    baseline: float
    candidate: float
    difference: float
    low: float | None = None
    high: float | None = None
    p_value: float | None = None
    method: str | None = None
    withheld: str | None = None

    @property
    def is_clear(self) -> bool:
        """Whether the p-value is under 0.05."""
        return self.p_value is not None and self.p_value < LEVEL


def missing_intervals(figures: Mapping[str, Figure | Difference]) -> Iterator[str]:
    """Say in words which of these have no interval, and why."""
    for reason in dict.fromkeys(figure.withheld for figure in figures.values() if figure.withheld):
        names = [name for name, figure in figures.items() if figure.withheld == reason]
        yield f"no interval is given for {', '.join(names)}: {reason}"
