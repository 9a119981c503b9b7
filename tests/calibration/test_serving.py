"""What is fitted is what `predict` serves, directly and through the file."""

import copy
import json

import numpy as np
import pytest

import laya_jax
from laya_jax import DataError, LayaWarning, calibrate, evaluate
from laya_jax.calibration.calibration import ABSTAIN_ALWAYS
from tests.support.requests import QUESTIONS, choice
from tests.support.tables import labelled_rows, simulated

ROWS = labelled_rows(220)


@pytest.fixture(scope="module")
def logits(agents):
    return evaluate(agents(), ROWS, draws=0).logits


@pytest.mark.parametrize(
    ("method", "options"),
    [(method, {}) for method in ("type", "language", "question", "vector", "isotonic")]
    + [
        ("mixture", {"score": "aps"}),
        ("one_vs_rest", {"score": "raps", "by": "question"}),
        ("matrix", {"by": "class", "clamp": None}),
    ],
)
def test_predict_agrees_with_the_table(logits, new_agent, tmp_path, method, options):
    fit = calibrate(logits, method, target_error=0.6, coverage=0.7, **options)
    fit.save(tmp_path / "c.json")
    agent = new_agent(calibration=tmp_path / "c.json")
    assert agent.calibration == fit.calibration
    expected = fit.calibration.apply(logits)
    for index, row in enumerate(ROWS[:6]):
        answers = agent.predict(row["state"], QUESTIONS, row["language"])["answers"]
        for at, answer in enumerate(answers.values(), start=3 * index):
            shares = answer.get("probabilities") or {
                "false": 1 - answer["noul"],
                "true": answer["noul"],
            }
            p = expected.probabilities[at, : len(shares)]
            assert list(shares.values()) == pytest.approx(p, abs=1e-4)
            assert answer["answer_confidence"] == pytest.approx(expected.confidence[at], abs=1e-4)
            assert answer["abstention_threshold"] == expected.min_confidence[at]
            in_set = [label for label, kept in zip(shares, expected.sets[at], strict=False) if kept]
            assert answer["prediction_set"] == sorted(in_set, key=shares.get, reverse=True)


def test_a_corrected_prior_and_a_lifted_clamp_are_served_from_their_file(
    logits, new_agent, tmp_path
):
    hot = laya_jax.Calibration(laya_jax.Temperatures((9.0, 0.2, 1.0)))
    shifted = laya_jax.correct_prior(logits, {"part": {"brake": 1, "chain": 1, "tyre": 8}}, hot)
    new_agent(calibration=shifted).save_calibration(tmp_path / "c.json")
    agent = new_agent(calibration=tmp_path / "c.json")
    assert (agent.calibration, shifted.is_portable) == (shifted, False)
    served = agent.predict(ROWS[0]["state"], QUESTIONS)["answers"]["part"]["probabilities"]
    assert list(served.values()) == pytest.approx(shifted.apply(logits).probabilities[0], abs=1e-4)
    assert agent.logits([ROWS[0]["state"]], QUESTIONS).probabilities[0, 2] == pytest.approx(
        served["tyre"], abs=1e-4
    )


def test_promises_are_made_only_where_they_were_fitted(logits, new_agent):
    agent = new_agent(calibration=calibrate(logits, "question", target_error=0.5, coverage=0.9))
    with pytest.warns(LayaWarning, match="'part' was calibrated with other options"):
        answer = agent.predict("a", {"part": choice(7)["q"]})["answers"]["part"]
    assert not {"abstention", "prediction_set"} & answer.keys()
    with pytest.warns(LayaWarning, match="not fitted on 'q'"):
        agent.predict("a", choice(3))
    given = agent.predict("a", QUESTIONS, min_confidence=0.01)["answers"]["part"]
    assert given["abstention_threshold"] == 0.01


def test_an_id_that_is_a_number_keeps_its_calibration_through_json(new_agent):
    question = choice(3)["q"]
    key = laya_jax.QuestionKey(7, "choice", tuple(question["criteria"]))
    agent = new_agent(calibration=laya_jax.Calibration(priors={key: (1.0, 1.0, 1e6)}))
    answers = [agent.predict("a", {name: question})["answers"][name] for name in (7, "7", 8)]
    assert answers[0] == answers[1] != answers[2]


def test_a_file_for_other_weights_warns(logits, small_folder, tmp_path):
    calibrate(logits, "type").save(tmp_path / "c.json")
    with pytest.warns(LayaWarning, match="another checkpoint"):
        laya_jax.load(small_folder, calibration=tmp_path / "c.json")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"temperature": None}, "no 'temperature'"),
        ({"binning_map": {"noul:2": {"bins": 2, "values": [0.5]}}}, "that many 'values'"),
        ({"binning_map": {"noul:2": {"bins": 1, "values": [float("nan")]}}}, "from 0 to 1"),
        ({"laya_jax": {"format": "laya-jax-calibration", "version": 99}}, "upgrade laya-jax"),
        ({"version": 3}, "version 3.*upgrade laya-jax"),
        ({"laya_jax": {"format": "laya-jax-calibration", "version": 1, "questions": [3]}}, "valid"),
    ],
)
def test_a_bad_file_changes_nothing(agent, tmp_path, changes, message):
    before = agent.calibration
    (tmp_path / "c.json").write_text(json.dumps({"temperature": [3, 3, 3]} | changes))
    with pytest.raises(DataError, match=message):
        agent.load_calibration(tmp_path / "c.json")
    assert agent.calibration == before


def test_upstreams_methods_keep_what_was_not_refitted(new_agent, tmp_path):
    agent, records = new_agent(), simulated(600, 4, 3.0).records()
    agent.fit_binning(records + simulated(300, 2, types="noul").records())
    with pytest.warns(LayaWarning, match="dropped the confidence maps of .'choice:3-5"):
        result = agent.fit_temperatures(records, compute_ece=True)
    assert agent.temperature == pytest.approx([3.0, 1.25, 2.0], rel=0.1)
    assert agent.temperature_by_options == {"choice:2": 1.9, "choice:11+": 0.5}
    assert list(agent.binning_map) == ["noul:2"]
    served = laya_jax.Calibration(new_agent().calibration.temperatures)
    before = laya_jax.Report.of(simulated(600, 4, 3.0), served, draws=0).overall["ece"]
    assert (
        result["report"]["ece_after"]
        < result["report"]["ece_before"]
        == pytest.approx(before, 0.01)
    )

    agent.save_calibration(tmp_path / "c.json")
    assert new_agent(calibration=tmp_path / "c.json").calibration == agent.calibration


def test_records_are_in_declared_order(agent):
    rows = [{"text": "a", "label": "bin 2"}]
    asked = choice(3, option_order=[2, 0, 1])
    ((_, values, target),) = evaluate(agent, rows, asked).logits.records()
    shares = agent.predict("a", asked)["answers"]["q"]["probabilities"]
    assert np.argsort(values).tolist() == np.argsort(list(shares.values())).tolist()
    assert target.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"choice:3-5": 0.8}, {"two": 0.0, "three": 0.8, "safe": 0.9}),
        ({"noul:2": 0.0}, {"two": 0.0, "three": 0.0, "safe": 0.0}),
        (0.3, {"two": 0.3, "three": 0.3, "safe": 0.3}),
    ],
)
def test_given_thresholds_replace_the_fitted_ones_of_their_own_buckets_alone(
    agents, given, expected
):
    agent = copy.copy(agents())
    agent.load_calibration(laya_jax.Calibration(min_confidence={"noul:2": 0.9}))
    questions = {"two": choice(2)["q"], "three": choice(3)["q"]}
    result = agent.predict("a", questions | {"safe": QUESTIONS["safe"]}, min_confidence=given)
    used = {name: answer["abstention_threshold"] for name, answer in result["answers"].items()}
    assert used == expected


def test_a_bucket_without_a_threshold_passes_everything(agent):
    questions = {count: choice(count)["q"] for count in (2, 3, 5, 6)}
    answers = agent.predict("a", questions, min_confidence={"choice:3-5": 0.8})["answers"]
    assert [answer["abstention_threshold"] for answer in answers.values()] == [0, 0.8, 0.8, 0]


def test_a_report_keeps_the_fitted_thresholds_that_the_given_ones_leave_alone(logits):
    refusing = laya_jax.Calibration(min_confidence={"noul:2": ABSTAIN_ALWAYS})
    report = laya_jax.Report.of(logits, refusing, min_confidence={"choice:2": 0.0}, draws=0)
    others = np.mean([bucket != "noul:2" for bucket in logits.buckets])
    assert 0 < others < 1
    assert report.overall["coverage"] == pytest.approx(others)


def test_upstreams_fits_take_saved_logits_by_their_path(logits, tmp_path):
    logits.save(tmp_path / "run.npz")
    assert laya_jax.fit_temperatures(tmp_path / "run.npz") == laya_jax.fit_temperatures(logits)


def test_a_fit_is_not_the_path_of_a_calibration(logits):
    with pytest.raises(laya_jax.InputTypeError, match=r"path.*not Fit"):
        laya_jax.load_calibration(calibrate(logits, "type"))


def test_upstreams_unattainable_threshold_abstains_on_all(agent):
    records = [(2, [0.0, 30.0], [1.0, 0.0])] * 100
    with pytest.warns(LayaWarning, match="abstains on all"):
        thresholds = laya_jax.fit_abstention_thresholds(records, [1, 1, 1], {})
    assert thresholds == {"noul:2": ABSTAIN_ALWAYS}
    assert agent.predict("a", QUESTIONS, min_confidence=thresholds)["answers"]["safe"][
        "low_confidence"
    ]


@pytest.mark.parametrize("bad", [(3, [1, 2], [1, 0]), (0, [1, 2], [1]), (0, [1, 2], [1, 1]), "ab"])
def test_a_bad_record_is_named(bad):
    with pytest.raises(DataError, match=r"records\[1\]"):
        laya_jax.fit_temperatures([(0, [1, 2], [1, 0]), bad])


def test_the_latest_fit_is_the_one_served(logits, new_agent):
    fit = calibrate(logits, "language")
    given = new_agent(lang_temperatures={"it": {"temperature": [5, 5, 5]}}, calibration=fit)
    assert given.calibration == fit.calibration
    agent = new_agent(calibration=calibrate(logits, "question"))
    with pytest.warns(LayaWarning, match="scalings by question of .'part'"):
        agent.fit_temperatures(simulated(200, 3, 3.0))
