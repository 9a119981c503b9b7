import pytest
from sklearn.metrics import accuracy_score

from laya_jax import Report, compare
from laya_jax.evaluation.gate import Gate
from laya_jax.metrics.registry import METRICS, from_function
from tests.support.tables import simulated


def test_a_function_gets_the_resamples_slices_and_gates_of_a_built_in_metric(monkeypatch):
    metric = from_function(lambda p, labels: accuracy_score(labels, p.argmax(1)))
    monkeypatch.setitem(METRICS, "my_accuracy", metric)
    table = simulated(300, languages=["en", "it"] * 150, states=[n // 3 for n in range(300)])
    report = Report.of(table, draws=100)
    mine, ours = report.figures["my_accuracy"], report.figures["accuracy"]
    assert mine[:2] == ours[:2]
    assert (mine.low, mine.high) == pytest.approx((ours.low, ours.high), abs=0.02)
    assert report.by("language", "my_accuracy")["it"].value == report.by("language")["it"].value
    assert "my_accuracy" in str(report)
    assert compare(table, table, draws=20).differences["my_accuracy"].difference == 0
    assert list(Gate({"my_accuracy": 1}).failures(report.overall))
