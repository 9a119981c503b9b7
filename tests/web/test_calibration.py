"""The module serves each kind of calibration as Python does, or refuses the file."""

import json
import shutil
import warnings

import pytest

import laya_jax
from laya_jax import Calibration, Temperatures
from laya_jax.calibration.file import save_calibration
from laya_jax.calibration.origin import QuestionKey, Source, Wording
from laya_jax.calibration.provenance import Provenance
from laya_jax.calibration.rules import MatrixScaling, OneVsRest, Scaling, SetRule
from tests.support.requests import QUESTIONS, choice
from tests.support.standins import FIXTURES, edit_json
from tests.support.web import JavaScriptError, assert_agree, python_outcomes

# The calibrations are applied beyond what they were fitted for. One test counts those warnings.
pytestmark = [pytest.mark.web, pytest.mark.filterwarnings("ignore::laya_jax.CalibrationWarning")]

PART = QuestionKey("part", "choice", ("brake", "chain", "tyre"))
WEAR = QuestionKey("wear", "score", ("0", "1", "2"))
SAFE = QuestionKey("safe", "noul", ("false", "true"))
BUCKETS = (PART.bucket, WEAR.bucket, SAFE.bucket, "choice:6-10")
BINS = {"bins": 5, "values": [0.1, 0.25, 0.45, 0.65, 0.99]}
WORDING = frozenset([Wording("Which?", PART.options, (0, 1, 2))])
PARTS = {
    "temperatures": Temperatures((0.1, 9.0, 2.0), {"choice:6-10": 0.3}),
    "binning": dict.fromkeys(BUCKETS, BINS),
    "languages": {"de": Temperatures((3.0, 0.6, 0.8), {"noul:2": 4.0})},
    "questions": {
        PART: Scaling((0.5, 1.5, 2.0), (0.3, 0.0, -0.4)),
        WEAR: MatrixScaling(((1, 0.4, 0), (-0.3, 0.8, 0.1), (0, 0.6, 2)), (0.1, -0.2, 0.5)),
        SAFE: OneVsRest((0.7, 1.8), (0.4, -0.1)),
    },
    "min_confidence": {PART.bucket: 0.5, WEAR.bucket: 1.0001, SAFE.bucket: 0.0},
    "mixtures": dict.fromkeys(BUCKETS, 0.3),
    "priors": {PART: (0.2, 1.0, 3.0), SAFE: (2.0, 0.5)},
    "set_rules": {
        **dict.fromkeys(BUCKETS, SetRule((0.2,))),
        PART: SetRule((0.1, 0.5, 0.3), "aps"),
        PART.bucket: SetRule((0.3,), "aps"),
        WEAR: SetRule((0.9, 0.1, 0.3)),
        "choice:6-10": SetRule((0.35,), "raps", 0.1, 2),
    },
}
CALIBRATIONS = {name: Calibration(**{name: part}) for name, part in PARTS.items()} | {
    "everything": Calibration(
        **PARTS,
        promised_for=frozenset(QUESTIONS),
        provenance=Provenance(scaled={PART: WORDING}, guaranteed={"part": WORDING}),
    )
}
VARIED = [
    QUESTIONS,
    {"part": QUESTIONS["part"] | {"option_order": [2, 0, 1]}},
    {"part": QUESTIONS["part"] | {"criteria": ["tyre", "chain", "brake"]}},
    choice(8),
]
REQUESTS = [
    {"state": state, "questions": questions, "kwargs": kwargs}
    for questions in VARIED
    for state, kwargs in [
        ("The brake squeals.", {}),
        ("My tyre is gone, and it is not safe.", {}),
        ("Die Kette ist neu.", {"lang": "DE_at"}),
        ("A used chain.", {"lang": "it", "min_confidence": {"noul:2": 0.9, "default": 0.4}}),
        ("A used chain.", {"min_confidence": {"noul:2": 0.9}}),
    ]
]


def assert_served_alike(driver, folder, host="node"):
    found = driver.ask(host, folder, REQUESTS, backend="wasm").outcomes
    assert_agree(REQUESTS, found, python_outcomes(laya_jax.load(folder), REQUESTS))
    return found


@pytest.fixture(scope="module")
def uncalibrated(exports):
    return python_outcomes(laya_jax.load(exports(), calibration=Calibration()), REQUESTS)


@pytest.mark.parametrize("name", CALIBRATIONS)
def test_each_part(driver, copy_of, uncalibrated, name):
    save_calibration((folder := copy_of()) / "calibration.json", CALIBRATIONS[name], Source())
    found = assert_served_alike(driver, folder)
    with pytest.raises(AssertionError):
        assert_agree(REQUESTS, found, uncalibrated)


def test_chromium_serves_everything_and_warns_where_python_does(driver, copy_of):
    folder = copy_of()
    save_calibration(folder / "calibration.json", CALIBRATIONS["everything"], Source())
    found = assert_served_alike(driver, folder, "chromium")
    counts = []
    for request in REQUESTS[::2]:
        agent = laya_jax.load(folder)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            agent.predict(request["state"], request["questions"], **request["kwargs"])
        counts.append(len(caught))
    assert [len(it["warnings"]) for it in found[::2]] == counts
    assert set(counts) == {0, 1, 2}


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_each_version_of_the_file(driver, copy_of, version):
    file = FIXTURES / f"formats/calibration_v{version}.json"
    shutil.copyfile(file, (folder := copy_of()) / "calibration.json")
    assert_served_alike(driver, folder)
    # The last was fitted for the demo model itself.
    warning = "fitted in bfloat16" if version == 4 else "fitted for other weights"
    assert warning in driver.ask("node", folder, []).warnings[0]


def test_a_changed_graph_outdates_the_calibration_until_it_is_saved_again(driver, copy_of):
    folder = copy_of()
    files = json.loads((folder / "export.json").read_text())["files"]
    files["model.onnx"]["checksum"] = None
    edit_json(folder / "export.json", files=files)
    assert "fitted for other weights" in driver.ask("node", folder, []).warnings[0]
    save_calibration(folder / "calibration.json", Calibration(), laya_jax.load(folder).source)
    assert driver.ask("node", folder, []).warnings == []


def test_a_languages_name_is_not_passed_over_in_silence(driver, copy_of):
    folder = copy_of()
    save_calibration(folder / "calibration.json", CALIBRATIONS["languages"], Source())
    requests = [
        {"state": "a", "questions": choice(2), "kwargs": {"lang": lang}}
        for lang in ("German", "de", "it", "C.UTF-8")
    ]
    outcomes = driver.ask("node", folder, requests).outcomes
    assert [len(outcome["warnings"]) for outcome in outcomes] == [1, 0, 0, 0]


def test_upstreams_file_is_clamped(driver, copy_of):
    file = {"temperature": [0.1, 9, 2], "binning_map": {"noul:2": BINS}}
    ((folder := copy_of()) / "calibration.json").write_text(json.dumps(file))
    assert_served_alike(driver, folder)
    assert "choice, 0.1, is applied as 0.5" in driver.ask("node", folder, []).warnings[0]


def test_ties_are_rounded_to_even_and_go_to_the_first(driver, copy_of):
    calibration = Calibration(
        mixtures={"choice:11+": 1.0}, set_rules={"choice:11+": SetRule((0.5,))}
    )
    save_calibration((folder := copy_of()) / "calibration.json", calibration, Source())
    (outcome,) = driver.ask("node", folder, [{"state": "", "questions": choice(32)}]).outcomes
    answer = outcome["result"]["answers"]["q"]
    assert (answer["choice"], answer["answer_confidence"]) == ("bin 0", round(1 / 32, 4))
    assert answer["prediction_set"] == choice(32)["q"]["criteria"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 6}, "format version 6"),
        ({"questions": [SAFE._asdict() | {"spline": [1, 2], "bias": [0, 0]}]}, '"questions".*safe'),
        ({"questions": [SAFE._asdict() | {"matrix": [[1, 2]], "bias": [0, 0]}]}, "safe"),
        ({"priors": [SAFE._asdict() | {"weights": [0, 1]}]}, '"priors".*safe'),
        ({"set_rules": [{"bucket": "noul:2"} | SetRule((0.1,), "new")._asdict()]}, "set_rules"),
        ({"mixtures": {"noul": 0.1}}, '"mixtures" is keyed by'),
        ({"min_confidence": {"noul:2": 85}}, '"min_confidence" must be from 0 to 1'),
        ({"lang_temperatures": {"de": {"temperature": [1]}}}, "three numbers"),
    ],
)
def test_a_file_that_cannot_be_served_whole_is_refused(driver, copy_of, changes, message):
    file = (folder := copy_of()) / "calibration.json"
    edit_json(file, laya_jax=json.loads(file.read_text())["laya_jax"] | changes)
    with pytest.raises(JavaScriptError, match=rf"LayaError: calibration\.json: .*{message}"):
        driver.ask("node", folder, [])
    with pytest.raises(laya_jax.DataError):
        laya_jax.load_calibration(file)
