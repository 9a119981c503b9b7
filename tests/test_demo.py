"""The bundled model."""

import pytest

import laya_jax
from laya_jax.checkpoints import hub
from recipes.demo_tasks import Corpus
from tests.support.shared import SHARED, needs_shared
from tests.support.standins import ROOT


@pytest.fixture(scope="module")
def demo():
    return laya_jax.load("demo")


def test_it_is_small():
    assert sum(file.stat().st_size for file in hub.DEMO.rglob("*")) < 8_000_000


def test_it_beats_the_majority_on_each_type_in_the_bundled_sample(demo):
    report = laya_jax.evaluate(
        demo, ROOT / "examples/labelled.csv", ROOT / "examples/questions.json"
    )
    figures = report.by("type")
    assert len(figures) == 3
    assert all(figure.value > figure.majority for figure in figures.values())


@needs_shared
@pytest.mark.slow
def test_its_accuracy_on_a_quarter_of_banking77(demo):
    corpus = Corpus(SHARED / "data")
    rows = list(corpus.measuring_rows(corpus.test[:3080:4], [8], seed=2))
    intents = [row for row in rows if "intent" in row["questions"]]
    overall = laya_jax.evaluate(demo, intents, draws=0).overall
    assert overall["n"] == 770
    assert overall["accuracy"] >= 0.93
    assert overall["ece"] <= 0.03
    others = [row for row in rows if {"about", "urgency"} & row["questions"].keys()][::5]
    for figure in laya_jax.evaluate(demo, others).by("question").values():
        assert figure.low > figure.majority + 0.2
