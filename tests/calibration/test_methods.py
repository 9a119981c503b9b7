import pytest
from scipy.special import softmax

from laya_jax import (
    ArgumentError,
    Calibration,
    DataError,
    LayaWarning,
    Report,
    Temperatures,
    calibrate,
    load_calibration,
)
from laya_jax.calibration.methods import METHODS, from_function
from tests.support.tables import simulated

TABLE = simulated(600, temperature=3.0)


def test_a_function_is_cross_validated_and_given_guarantees(monkeypatch, tmp_path):
    sizes = []

    def thirds(train):
        sizes.append(len(train))
        return lambda logits: softmax(logits.values / 3, axis=1)

    monkeypatch.setitem(METHODS, "thirds", from_function(thirds))
    fit = calibrate(TABLE, "thirds")
    assert sizes == [600, *[480] * 5]
    assert fit.after.nll == pytest.approx(Report.of(simulated(600), draws=0).overall["nll"])
    assert "thirds" not in calibrate(TABLE).candidates
    sets = calibrate(TABLE, "thirds", coverage=0.9)
    fresh = Report.of(simulated(5000, temperature=3.0, seed=1), sets, draws=0)
    assert fresh.overall["set_coverage"] == pytest.approx(0.9, abs=0.04)
    with pytest.raises(ArgumentError, match="cannot be saved or served"):
        fit.save(tmp_path / "c.json")


def test_one_that_returns_a_calibration_can_be_chosen_and_saved(monkeypatch, tmp_path):
    thirds = Calibration(Temperatures((3.0, 1.0, 1.0)))
    monkeypatch.delitem(METHODS, "type")
    monkeypatch.setitem(METHODS, "thirds", from_function(lambda _: thirds, auto=True))
    calibrate(TABLE).save(tmp_path / "c.json")
    assert load_calibration(tmp_path / "c.json") == thirds


def test_a_temperature_is_judged_as_it_would_be_served(monkeypatch, tmp_path):
    hot = from_function(lambda _: Calibration(Temperatures((8.0, 1.0, 1.0))), is_portable=True)
    monkeypatch.setitem(METHODS, "hot", hot)
    with pytest.warns(LayaWarning, match="choice = 8.0 is served as 5"):
        fit = calibrate(TABLE, "hot", portable=True)
    fit.save(tmp_path / "c.json")
    served = Report.of(TABLE, tmp_path / "c.json", draws=0)
    assert fit.after.nll == pytest.approx(served.overall["nll"])


def test_what_is_no_probability_is_refused(monkeypatch):
    monkeypatch.setitem(METHODS, "raw", from_function(lambda _: lambda logits: logits.values))
    with pytest.raises(DataError, match="sum to 1"):
        calibrate(TABLE, "raw")
