"""Prediction sets by split conformal prediction, whose coverage holds for any number of rows."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from laya_jax.calibration.conformity import Group, SetRule, conformity, least_probabilities
from laya_jax.calibration.reserve import independent_rows
from laya_jax.calibration.rules import Calibration
from laya_jax.errors import brief
from laya_jax.logits.column import Indices
from laya_jax.logits.origin import QuestionKey
from laya_jax.logits.predictions import Predictions
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Floats

GROUPINGS = ("bucket", "question", "class")
_PENALTIES = (0.001, 0.01, 0.1, 0.2, 0.5)  # As Angelopoulos and others (2021) try.


class PredictionSets(NamedTuple):
    floor: float  # The least conformity that is in a set; by class, the lowest of those.
    n: int
    mean_size: float


def set_floor(label_conformity: Floats, coverage: float) -> float:
    """Options that conform at least this well hold the label at least `coverage` of the time."""
    count = len(label_conformity)
    missed = count - math.ceil((count + 1) * coverage - 1e-9)
    # The margin keeps a tie in the set however the softmax happens to round.
    return 0.0 if missed < 0 else float(np.sort(label_conformity)[missed]) * (1 - 1e-6)


def fit_sets(
    calibration: Calibration,
    tables: tuple[Logits, Logits],
    coverage: float,
    score: str,
    by: str,
    seed: int,
) -> dict[Group, tuple[SetRule, PredictionSets]]:
    """The first table tunes the penalty of "raps", and the second sets the floors."""
    pilot, reserved = tables
    tuning, groups = ((it.buckets if by == "bucket" else it.questions).groups() for it in tables)
    tried = calibration.apply(pilot).probabilities if score == "raps" else None
    probabilities, found = calibration.apply(reserved).probabilities, {}
    for group, rows in independent_rows(reserved, groups, seed).items():
        rule = SetRule((0.0,), score)
        if tried is not None and group in tuning:
            rule = _tuned(rule, *_part(pilot, tried, tuning[group]), coverage)
        part = _part(reserved, probabilities, rows)
        rule = _with_floors(rule, *part[:2], coverage, by_class=by == "class")
        found[group] = rule, PredictionSets(min(rule.floors), len(rows), _size(rule, *part))
    return found


def set_notes(rules: Mapping[Group, SetRule], coverage: float, by: str) -> Iterator[str]:
    where = "option bucket" if by == "bucket" else by
    yield (
        f"in each {where}, prediction sets hold the label at least {coverage:g} of the time, on "
        "average over data drawn like these; upstream does not give them"
    )
    needs = f"which takes {math.ceil(coverage / (1 - coverage) - 1e-9)} reserved rows"
    if by == "class":
        rare = [
            key.options[index]
            for key, rule in rules.items()
            for index in np.flatnonzero(np.equal(rule.floors, 0))
            if isinstance(key, QuestionKey)
        ]
        if rare:
            yield f"{brief(rare)} label too few rows for that, {needs}, so they are in every set"
    elif full := [getattr(key, "id", key) for key, rule in rules.items() if not rule.floors[0]]:
        yield f"{brief(full)} have too few rows for that, {needs}, so their sets hold every option"


def _part(table: Logits, probabilities: Floats, rows: Indices) -> tuple[Floats, Indices, Indices]:
    """Some rows' probabilities, labels and option counts."""
    counts = np.isfinite(table.values[rows]).sum(1)
    return probabilities[rows, : counts.max()], table.labels[rows], counts


def _with_floors(
    rule: SetRule, p: Floats, labels: Indices, coverage: float, *, by_class: bool = False
) -> SetRule:
    scores = conformity(rule, p)[np.arange(len(p)), labels]
    parts = [scores[labels == option] for option in range(p.shape[1])] if by_class else [scores]
    return rule._replace(floors=tuple(set_floor(part, coverage) for part in parts))


def _tuned(rule: SetRule, p: Floats, labels: Indices, counts: Indices, coverage: float) -> SetRule:
    """The ranks that the labels mostly reach are free, and the penalty gives the smallest sets."""
    ranks = 1 + (p > p[np.arange(len(p)), labels][:, None]).sum(1)
    rule = rule._replace(free_ranks=int(np.quantile(ranks, coverage, method="higher")))
    rules = (_with_floors(rule._replace(penalty=it), p, labels, coverage) for it in _PENALTIES)
    return min(rules, key=lambda it: _size(it, p, labels, counts))


def _size(rule: SetRule, p: Floats, labels: Indices, counts: Indices) -> float:
    sets = Predictions.plain(p)._replace(set_floor=least_probabilities(rule, p)).sets
    return float((sets & (np.arange(p.shape[1]) < counts[:, None])).sum(1).mean())
