import pytest

from laya_jax import ArgumentError, LayaWarning
from laya_jax.calibration.calibration import parse_thresholds
from laya_jax.calibration.temperatures import Temperatures, parse_languages, parse_temperatures


@pytest.mark.parametrize(
    ("raw", "served"),
    [
        (0.1006, 0.5),
        (9, 5),
        (-1, 0.5),
        (True, 1),
        ("warm", 1),
        (None, 1),
        (float("nan"), 1),
        (float("inf"), 1),
    ],
)
def test_a_value_that_cannot_be_served_is_replaced_with_a_warning(raw, served):
    with pytest.warns(LayaWarning, match=f"choice:11\\+ = .* is served as {served}"):
        temperatures = parse_temperatures({"temperature_by_options": {"choice:11+": raw}}, "here")
    assert (temperatures.at("choice:11+"), temperatures.at("choice:6-10")) == (served, 1)


def test_a_language_inherits_types_but_not_buckets():
    languages = parse_languages({"de_AT": None}, Temperatures((2.0, 3.0, 4.0), {"noul:2": 0.7}))
    assert languages["de"].at("noul:2") == 4.0


@pytest.mark.parametrize(
    "overrides",
    [
        ["de"],
        {1: {}},
        {"de": 2.0},
        {"de": {"temperature": 2.0}},
        {"de": {"temperature_by_options": [1]}},
    ],
)
def test_bad_language_tables(overrides):
    with pytest.raises(ArgumentError, match="lang"):
        parse_languages(overrides, Temperatures())


@pytest.mark.parametrize(
    ("tables", "hint"),
    [
        ({"temperatures": [1, 1, 1]}, "temperature"),
        ({"temperature_by_options": {"choice:3-4": 2}}, "choice:3-5"),
    ],
)
def test_misspelt_keys_are_reported(tables, hint):
    with pytest.warns(LayaWarning, match=f"did you mean '{hint}'"):
        parse_languages({"de": tables}, Temperatures())


@pytest.mark.parametrize(
    "value",
    [85, -0.1, True, "0.5", float("nan"), {}, {"choice": 0.5}, {"default": 2}, [0.5]],
    ids=str,
)
def test_bad_thresholds(value):
    with pytest.raises(ArgumentError, match="min_confidence"):
        parse_thresholds(value)
