"""Files that a release wrote open whole in every later one. The fixtures are never rewritten."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import laya_jax
from laya_jax import DataError, Logits, Report
from tests.support.standins import FIXTURES

FORMATS = FIXTURES / "formats"
ROWS = [
    {"text": f"{n} the {'brake' if n % 2 else 'chain'}", "label": "ab"[n % 2]} for n in range(8)
]
SETTINGS = {"tune": "head", "loss": "soft-ce", "epochs": 6, "batch_size": 4, "holdout": 0}


def test_logits_version_1():
    logits = Logits.load(FORMATS / "logits_v1.npz")
    assert (len(logits), logits.question_ids[:3]) == (180, ("part", "wear", "safe"))
    assert (set(logits.languages), logits.sources[0].model) == ({"en", "it"}, "stand-in")
    saved = Report.load(FORMATS / "report_v1.json")
    again = Report.of(logits, draws=0)
    assert again.overall == pytest.approx(saved.overall)
    assert again.slices["tag"]["road"] == pytest.approx(saved.slices["tag"]["road"])


def test_report_version_1():
    path = FORMATS / "report_v1.json"
    assert Report.load(path).to_json() == json.loads(path.read_text())
    assert "flip_rate" in str(Report.load(path))


def test_calibration_version_1():
    calibration = laya_jax.load_calibration(FORMATS / "calibration_v1.json")
    assert all(vars(calibration).values())  # The fixture uses every part of the format.
    report = Report.of(FORMATS / "logits_v1.npz", calibration, draws=0)
    assert report.overall == pytest.approx(json.loads((FORMATS / "calibrated.json").read_text()))


@pytest.fixture
def unfinished(tmp_path):
    (tmp_path / "out.unfinished").mkdir()
    return shutil.copy(
        FORMATS / "training_state_v1.safetensors", tmp_path / "out.unfinished/state.safetensors"
    )


def test_training_state_version_1(small_folder, unfinished, tmp_path):
    resumed = laya_jax.train(small_folder, ROWS, out=tmp_path / "out", device="cpu", **SETTINGS)
    unbroken = json.loads((FORMATS / "train_report_v1.json").read_text())
    assert "resumed after update 6" in resumed.notes
    np.testing.assert_allclose(resumed.losses, unbroken["losses"], atol=1e-4)
    assert resumed.to_json().keys() >= unbroken.keys()


def test_newer_versions_are_refused(small_folder, unfinished, tmp_path):
    (tmp_path / "r.json").write_text('{"format": "laya-jax-report", "version": 2}')
    with pytest.raises(DataError, match=r"version 2.*upgrade"):
        Report.load(tmp_path / "r.json")
    header = json.dumps({"format": "laya-jax-training-state", "version": 2})
    save_file(load_file(unfinished), unfinished, {"laya_jax": header})
    with pytest.raises(DataError, match=r"version 2.*upgrade"):
        laya_jax.train(small_folder, ROWS, out=tmp_path / "out", device="cpu", **SETTINGS)
