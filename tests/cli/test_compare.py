import json

import numpy as np
import pytest

from laya_jax import Logits, calibrate, evaluate, load
from tests.support.requests import QUESTIONS
from tests.support.tables import labelled_rows, simulated

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def predict(run, small_folder, tmp_path):
    (tmp_path / "q.json").write_text(json.dumps(QUESTIONS))
    (tmp_path / "texts.csv").write_text("text,shop\nthe brake,x\na chain slips,y\nthe brake,z\n")
    return lambda *more: run(
        "predict", "-i", "texts.csv", "-q", "q.json", "-m", small_folder, *more
    )


def test_two_precisions_are_compared_without_labels(run, predict, tmp_path):
    for dtype in ("float32", "bfloat16"):
        more = "--dtype", dtype, "--keep", "shop", "--lang", "it"
        assert predict("-o", f"{dtype}.npz", *more)[:2] == (0, "")
    full, half = Logits.load("float32.npz"), Logits.load("bfloat16.npz")
    assert ("".join(full.columns["shop"]), set(full.languages)) == ("xxxyyyzzz", {"it"})
    assert set(full.texts) == {None}

    code, out, _ = run("compare", "float32.npz", "bfloat16.npz", "--json", "--report", "c.md")
    found, gaps = json.loads(out), np.abs(full.probabilities - half.probabilities).max(1)
    changed = int((full.probabilities.argmax(1) != half.probabilities.argmax(1)).sum())
    assert (code, found["differences"], gaps.max() > 0) == (0, {}, True)
    assert list(found["changes"].values()) == [9, changed, changed / 9, gaps.mean(), gaps.max()]
    assert found["notes"][0] == "the baseline ran in float32 and the candidate in bfloat16"
    assert f"| {gaps.mean():.3g} | {gaps.max():.3g} |" in (tmp_path / "c.md").read_text()

    code, out, _ = run("compare", "float32.npz", "bfloat16.npz", "float32.npz")
    assert (code, "float32.npz 9 0 0.00% 0 0" in " ".join(out.split())) == (0, True)


@pytest.mark.filterwarnings("default")
def test_a_calibration_from_another_precision_is_pointed_out_once(predict, small_folder):
    logits = evaluate(load(small_folder, dtype="float32"), labelled_rows(30), draws=0).logits
    calibrate(logits, "type").save("c.json")
    code, _, err = predict("--calibration", "c.json", "--dtype", "bfloat16")
    assert (code, err.count("fitted in float32 and is applied in bfloat16")) == (0, 1)


@pytest.mark.parametrize("more", [("--min-confidence", "0.5"), ("--model", "auto")])
def test_what_saved_logits_cannot_hold_is_refused(predict, more):
    code, _, err = predict("-o", "run.npz", *more)
    assert (code, "one model's logits" in err) == (2, True)


def test_labelled_runs_and_other_models_outputs(run, tmp_path):
    simulated(40).save("old.npz")
    simulated(40, temperature=2).save("new.npz")
    direct = json.loads(run("compare", "old.npz", "new.npz", "--json")[1])
    assert (
        direct
        == json.loads(run("eval", "new.npz", "--baseline", "old.npz", "--json")[1])["comparison"]
    )
    assert (direct["changes"]["n"], direct["changes"]["changed"]) == (40, 0)

    (tmp_path / "a.csv").write_text("p_yes,p_no\n0.75,0.25\n0.25,0.75\n")
    (tmp_path / "b.csv").write_text("p_no,p_yes\n0.25,0.75\n0.25,0.75\n")
    assert "2 1 50.00% 0.25 0.5" in " ".join(run("compare", "a.csv", "b.csv")[1].split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.npz"], "absent.npz: No such file"),
        (["old.npz", "--report", "c.csv"], "cannot write a report as .csv"),
        (["old.npz", "--report", "old.npz"], "would overwrite the input"),
    ],
)
def test_bad_input(run, arguments, message):
    simulated(5).save("old.npz")
    code, _, err = run("compare", "old.npz", *arguments)
    assert (code, message in err) == (2, True)
