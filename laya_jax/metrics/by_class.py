"""Figures for each class, and for each size of prediction set."""

from collections.abc import Iterator

import numpy as np

from laya_jax.logits.column import Column, Indices
from laya_jax.metrics.bootstrap import Estimate, Floats, Resampling, rate_estimate, ratio
from laya_jax.metrics.sample import Sample

_SIZES = {"1": 1, "2": 2, "3": 3, "4-5": 5, "6-10": 10, "11+": np.inf}  # With the largest of each.


def class_estimates(sample: Sample) -> dict[str, dict[str, dict[str, Estimate]]]:
    """By question and class: its precision and recall, and how often a set holds it."""
    classes, outcomes, logits = sample.classes, sample.outcomes, sample.logits
    observed = sample.resampling.observed
    true, given = (classes.of(logits, it) for it in (logits.labels, outcomes.predicted))
    hits = (true == given).astype(float)
    rates = {"precision": (hits, given, observed), "recall": (hits, true, observed)}
    if (has_set := sample.predictions.has_set).any():
        rates["set_coverage"] = sample.set_outcomes[0], true, observed & has_set
    listed = classes.listed()
    wanted = np.array([number for members in listed.values() for number in members.values()], int)
    found = {
        name: dict(_rates(sample.resampling, values, groups, rows & np.isin(groups, wanted)))
        for name, (values, groups, rows) in rates.items()
    }
    return {
        question: {
            label: {name: each[number] for name, each in found.items() if number in each}
            for label, number in members.items()
        }
        for question, members in listed.items()
    }


def coverage_by_size(sample: Sample) -> dict[str, Estimate]:
    if not (rows := sample.predictions.has_set & sample.resampling.observed).any():
        return {}
    covered, sizes = sample.set_outcomes
    groups = np.searchsorted(list(_SIZES.values()), sizes)
    found = dict(_rates(sample.resampling, covered, groups, rows))
    return {name: found[index] for index, name in enumerate(_SIZES) if index in found}


def _rates(
    resampling: Resampling, values: Floats, groups: Indices, rows: np.ndarray
) -> Iterator[tuple[int, Estimate]]:
    part, column = resampling.take(rows), Column.of(groups[rows].tolist())
    if size := len(column.values):
        draws = ratio(*(part.sums(it, column.codes, size) for it in (values[rows], 1)))
        for index, (group, own) in enumerate(column.groups().items()):
            yield group, rate_estimate(draws[:, index], len(own), len(np.unique(part.state[own])))
