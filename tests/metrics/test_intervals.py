"""The hard cases of `python -m benchmarks.intervals`, which runs the whole grid."""

import pytest

from benchmarks.simulation import ECES, Model, Task, tally_comparisons, tally_fits, tally_reports
from laya_jax import Report, compare

DRAWS, RESAMPLES = 300, 200


def over(counts, share, draws=DRAWS):
    return {name: count for name, count in counts.items() if count > share * draws}


@pytest.mark.parametrize(
    ("task", "model", "rows"),
    [
        (Task(2), Model(0.97, 4), 100),
        (Task(2, rows_per_state=5), Model(0.97, 4), 100),
        (Task(2, label_noise=0.04), Model(0.97), 100),
        (Task(30), Model(0.8), 330),
    ],
)
@pytest.mark.slow
def test_intervals_hold_the_truth(task, model, rows):
    tally = tally_reports(task, model, rows, DRAWS, RESAMPLES)
    assert over(tally.missed, 0.1) == {}
    # These two say that they have no interval where mistakes, or rows to a class, are few.
    usual = [count for name, count in tally.given.items() if name not in ("auroc", "ece_classwise")]
    assert min(usual) > 0.9 * DRAWS


def test_macro_f1_allows_for_a_small_class_that_was_never_answered_rightly():
    tally = tally_reports(Task(2, skew=4), Model(0.8), 100, 100, RESAMPLES)
    assert tally.missed["macro_f1"] <= 0.1 * tally.given["macro_f1"] > 5


@pytest.mark.parametrize(("rows", "rows_per_state"), [(150, 1), (300, 1), (1000, 5)])
def test_macro_f1_over_rare_classes_has_no_interval_and_says_why(rows, rows_per_state):
    table = Task(77, rows_per_state).logits(Model(0.8), rows, 0)
    report, comparison = Report.of(table), compare(table, table)
    assert (report.figures["macro_f1"].low, comparison.differences["macro_f1"].low) == (None, None)
    assert report.figures["nll"].low is not None
    for notes in (report.notes, comparison.notes):
        assert any("no interval is given for macro_f1: some options" in note for note in notes)


def test_a_few_states_leave_only_the_shares_intervals():
    report = Report.of(Task(2, rows_per_state=50).logits(Model(0.8), 400, 0))
    assert report.figures["nll"].low is None
    assert report.figures["accuracy"].high - report.figures["accuracy"].low > 0.3
    assert "under 10 distinct states" in " ".join(report.notes)


@pytest.mark.slow
def test_calibrated_models_of_unequal_accuracy_do_not_differ_in_ece():
    pair = Model(0.77), Model(0.93, evidence=1)
    tally = tally_comparisons(Task(2), *pair, 300, DRAWS, RESAMPLES)
    assert over({name: tally.starred[name] for name in ECES}, 0.08) == {}
    assert over(tally.missed, 0.1) == {}


@pytest.mark.slow
def test_a_wrong_temperature_is_still_found():
    tally = tally_comparisons(Task(2), Model(0.77), Model(0.77, 2.5), 1000, 100, RESAMPLES)
    assert over(tally.starred, 0.9, 100).keys() >= {*ECES, "nll"}


@pytest.mark.slow
def test_a_fits_intervals_hold_when_mistakes_are_rare():
    tally = tally_fits(Task(2), Model(0.97, 4), 100, 60)
    assert over(tally.missed, 0.1, 60) == {}
    assert tally.given["temperature"] == 60
