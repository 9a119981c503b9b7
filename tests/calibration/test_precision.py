"""A calibration that was fitted in one precision says so when it is applied in another."""

import json

import pytest

import laya_jax
from laya_jax import Calibration, DataError, LayaWarning, Logits, Report, Temperatures, calibrate
from tests.support.standins import edit_json
from tests.support.tables import in_precision, labelled_rows, simulated

pytestmark = pytest.mark.filterwarnings("error:.*(was fitted in|another checkpoint)")
TABLE = simulated(300, temperature=3, question_ids="q", states=range(300))
OTHER_ROWS = simulated(300, seed=1, temperature=3, question_ids="q", states=range(300, 600))


def test_an_agent_warns_once_and_only_of_what_was_fitted(small_folder, tmp_path):
    full, half = (laya_jax.load(small_folder, dtype=it) for it in ("float32", "bfloat16"))
    path = tmp_path / "c.json"
    full.save_calibration(path)  # The checkpoint's own temperatures.
    half.load_calibration(path)
    full.load_calibration(Calibration(Temperatures((2, 2, 2))))
    half.load_calibration(full.calibration)

    fit = calibrate(laya_jax.evaluate(full, labelled_rows(30), draws=0).logits, "type")
    full.load_calibration(fit)
    fit.save(path)
    for given in (fit, fit.calibration, path):
        with pytest.warns(LayaWarning, match="fitted in float32 and is applied in bfloat16") as got:
            half.load_calibration(given)
        assert len(got) == 1
    half.save_calibration(path)  # Serving it elsewhere does not change where it was fitted.
    with pytest.warns(LayaWarning, match="fitted in float32"):
        laya_jax.load(small_folder, dtype="bfloat16", calibration=path)

    own = json.loads(path.read_text())["laya_jax"]
    edit_json(
        path, laya_jax={key: it for key, it in own.items() if key != "dtype"} | {"version": 3}
    )
    half.load_calibration(path)
    edit_json(path, laya_jax=own | {"dtype": 8})
    with pytest.raises(DataError, match="'dtype' must name a precision"):
        half.load_calibration(path)


def test_a_report_warns_and_records_the_precision(tmp_path):
    fit = calibrate(in_precision(TABLE, "float32"), "type")
    in_precision(OTHER_ROWS, "int8").save(tmp_path / "run.npz")
    with pytest.warns(LayaWarning) as caught:
        report = Report.of(tmp_path / "run.npz", fit, draws=0)
    (message,) = (str(it.message) for it in caught)
    assert message == (
        "the 'type' fit was fitted in float32 and is applied in int8, so its probabilities and any "
        "guarantees may be off; fit it again on logits from int8, or run the model in float32"
    )
    assert (message in report.notes, fit.source.dtype) == (True, "float32")
    report.save(tmp_path / "r.json")
    assert Report.load(tmp_path / "r.json").config["models"][0]["dtype"] == "int8"
    assert "dtype int8" in report._repr_html_()
    Report.of(in_precision(OTHER_ROWS, None), fit, draws=0)


def test_what_a_fit_records():
    def recorded(table, *arguments, **settings):
        return calibrate(table, *arguments, **settings).calibration.provenance.dtype

    full, eight = in_precision(TABLE, "float32"), in_precision(OTHER_ROWS, "int8")
    assert (recorded(eight, "type"), recorded(eight, "none")) == ("int8", None)
    assert recorded(eight, "none", coverage=0.9) == "int8"
    assert recorded(eight.with_probabilities(eight.probabilities), "type") == "int8"
    assert recorded(Logits.concatenate([full, eight]), "type") is None
    assert recorded(Logits.concatenate([in_precision(TABLE, None), eight]), "type") == "int8"


@pytest.mark.parametrize("coverage", [None, 0.9])
def test_a_fit_that_is_kept_keeps_its_precision(coverage):
    served = calibrate(in_precision(TABLE, "float32"), "type", coverage=coverage).calibration
    eight = in_precision(OTHER_ROWS, "int8", served)
    assert calibrate(eight, "none").calibration.provenance.dtype == "float32"
    guaranteed = calibrate(eight, "none", coverage=0.9)
    assert guaranteed.calibration.provenance.dtype == "float32"
    assert "fitted in float32; the new guarantees are for int8 alone" in guaranteed.notes[-1]
    assert calibrate(eight, "type", coverage=0.9).calibration.provenance.dtype == "int8"


def test_guarantees_without_a_fit_take_the_precision_of_their_rows():
    served = calibrate(in_precision(TABLE, "float32"), "none", coverage=0.9).calibration
    renewed = calibrate(in_precision(OTHER_ROWS, "int8", served), "none", coverage=0.9)
    assert (served.provenance.dtype, renewed.calibration.provenance.dtype) == ("float32", "int8")


def test_one_model_in_two_precisions_is_still_one_model():
    both = Logits.concatenate([in_precision(TABLE, "float32"), in_precision(OTHER_ROWS, "int8")])
    report = Report.of(both, draws=0)
    assert "\na model: 600 answers" in str(report)
    assert (list(report.slices["model"]), len(both.where(model="a model"))) == (["a model"], 600)
    assert [it["dtype"] for it in report.config["models"]] == ["float32", "int8"]
