import dataclasses
import re

import numpy as np
import pytest

from laya_jax import Logits, Report, calibrate
from laya_jax.calibration import guarantees, sets
from laya_jax.calibration.abstention import ABSTAIN_ALWAYS
from tests.support.tables import draw, simulated


@pytest.mark.parametrize("slope", [0.0, 0.3, 1.0])
@pytest.mark.slow
def test_abstention_keeps_its_rate_over_500_draws(slope):
    """An answer of confidence c is wrong with probability base + slope * (1 - c)."""
    base = {0.0: 0.101, 0.3: 0.06, 1.0: 0.0}[slope]
    rng, thresholds = np.random.default_rng(0), []
    for _ in range(500):
        confidence = rng.uniform(0.25, 1, (2, 2000)).round(4)
        correct = rng.random((2, 2000)) >= base + slope * (1 - confidence)
        pilot, reserved = zip(confidence, correct, strict=True)
        thresholds.append(guarantees.abstention_threshold(pilot, reserved, 0.1, 0.9))
    accepted_from = np.array([max(0.25, value) for value in thresholds if value <= 1])
    assert (base + slope * (1 - accepted_from) / 2 > 0.1).sum() <= 50
    if slope == 1:  # And it is of use: the best threshold is 0.8.
        assert np.median(thresholds) < 0.88


@pytest.mark.parametrize("rows", [5, 9, 19, 200])
def test_sets_keep_their_rate_over_500_draws(rows):
    rng = np.random.default_rng(rows)
    coverage = [1 - sets.set_floor(rng.random(rows), 0.9) for _ in range(500)]
    margin = 3 * np.std(coverage) / np.sqrt(500)
    assert 0.9 - margin <= np.mean(coverage) <= 0.9 + 1 / (rows + 1) + margin


def test_guarantees_are_fitted_on_reserved_states_and_hold_on_new_ones():
    states = np.arange(8000) // 2
    fit = calibrate(
        simulated(8000, 4, 3.0, spread=3, states=states), target_error=0.1, coverage=0.9
    )
    assert (fit.n, fit.abstention["choice:3-5"].n) == (4000, 2000)
    fresh = Report.of(simulated(50_000, 4, 3.0, seed=1, spread=3), fit, draws=0).overall
    assert 0.04 < fresh["selective_risk"] <= 0.1
    assert fresh["coverage"] > 0.2
    assert fresh["set_coverage"] == pytest.approx(0.9, abs=0.02)


def test_an_unattainable_target_abstains_even_at_full_confidence():
    table = simulated(30, temperature=500)
    fit = calibrate(table, target_error=0.01, coverage=0.99)
    assert fit.min_confidence == {"choice:3-5": ABSTAIN_ALWAYS}
    assert "abstains on all" in " ".join(fit.notes)
    overall = Report.of(table, fit, draws=0).overall
    assert (overall["coverage"], overall["set_size"]) == (0, 4)


@pytest.mark.parametrize("seed", range(3))
def test_a_text_that_recurs_weighs_as_often_as_it_does(seed):
    logits, labels = draw(4000, spread=4, seed=seed)
    logits[:1000], labels[:1000] = [9, 0, 0, 0], 1  # Five texts, always confidently wrong.
    table = Logits.from_logits(logits, labels, states=np.r_[np.arange(1000) % 5, 5:3005])
    traffic = dataclasses.replace(table, state_index=np.arange(4000))
    overall = Report.of(
        traffic, calibrate(traffic, "type", target_error=0.05, coverage=0.9)
    ).overall
    assert overall.get("selective_risk", 0) <= 0.05
    assert overall["set_coverage"] >= 0.88


def test_a_small_sample_whose_errors_are_its_least_confident_gets_a_threshold():
    table = Logits.from_logits(
        np.linspace([0.1, 0], [6, 0], 120), (np.arange(120) < 18) * (np.arange(120) % 2)
    )
    fits = [calibrate(table, "none", target_error=0.1, seed=seed) for seed in range(20)]
    assert sum(fit.min_confidence["choice:2"] <= 1 for fit in fits) >= 18


@pytest.mark.slow
def test_200_texts_often_certify_a_threshold_and_keep_the_rate():
    new, errors = simulated(50_000, seed=10**6, spread=2.5), []
    for seed in range(100):
        fit = calibrate(simulated(200, seed=seed, spread=2.5), "type", target_error=0.15, seed=seed)
        answers = fit.calibration.apply(new)
        if (kept := answers.confidence.round(4) >= answers.min_confidence).any():
            errors.append((new.values.argmax(1) != new.labels)[kept].mean())
    assert len(errors) >= 40
    assert (np.array(errors) > 0.15).sum() <= 9  # The 97th percentile, if the rate is 5%.


@pytest.mark.slow
def test_the_number_of_examples_that_is_advised_is_mostly_enough():
    outcomes = []
    for seed in range(40):
        notes = calibrate(simulated(100, seed=seed), "type", target_error=0.1).notes
        for needed in re.findall(r"about ([\d,]+) examples", " ".join(notes)):
            more = simulated(min(50_000, int(needed.replace(",", ""))), seed=100 + seed)
            outcomes.append(
                calibrate(more, "type", target_error=0.1).min_confidence["choice:3-5"] <= 1
            )
    assert len(outcomes) >= 20
    assert np.mean(outcomes) >= 0.6
