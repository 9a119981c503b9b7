import json

from benchmarks import host, report


def test_the_host_section_repeats_its_texts_and_makes_a_table(agent, monkeypatch):
    monkeypatch.setattr(host, "MIN_ROWS", 5)
    monkeypatch.setattr("laya_jax.load", lambda _: agent)
    monkeypatch.setattr(type(agent), "warmup", lambda _: 0.0)
    found = json.loads(json.dumps(host.measure(["a", "b"])))
    assert (found["rows"], len(found["calls"]["logits"]["seconds"])) == (6, 5)
    assert "`predict_batch`" in report.Report({"environment": {"device": ""}}).host(found)
