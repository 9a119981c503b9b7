"""An export as an agent."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import laya_jax
from benchmarks.upstream import differences
from laya_jax import ArgumentError, CheckpointError, LayaWarning, UnsupportedError
from laya_jax.runtime import exported
from laya_jax.runtime.exported import onnx_session
from laya_jax.server.app import create_app
from tests.support.oracle import RECORDED_REQUESTS, assert_matches
from tests.support.requests import NOUL, QUESTIONS, choice, text_of
from tests.support.servers import ask, running
from tests.support.standins import FIXTURES, edit_json, read_json_lines


@pytest.fixture(scope="module")
def export(exports):
    return laya_jax.load(exports())


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FIXTURES / "export_v1/onnx", tmp_path / "export")


@pytest.mark.parametrize(
    "variant", ["english-sequential", pytest.param("multilingual-parallel", marks=pytest.mark.slow)]
)
def test_it_gives_upstreams_recorded_answers_and_refusals(exports, variant):
    export, recorded = laya_jax.load(exports(variant)), FIXTURES / f"upstream/{variant}.jsonl"
    for request, expected in zip(RECORDED_REQUESTS, read_json_lines(recorded), strict=True):
        assert_matches(export, request, expected)


def test_batches_and_threads_keep_each_answer_with_its_text(export):
    states = [text_of(count) for count in (200, 3, 40, 4, 5, 41, 1)]
    with ThreadPoolExecutor(3) as pool:
        alone = dict(enumerate(pool.map(lambda it: export.predict(it, QUESTIONS), states)))
    before = export.stats
    assert differences(dict(enumerate(export.predict_batch(states, QUESTIONS))), alone) == []
    assert export.stats.steps - before.steps < export.stats.rows - before.rows == 21
    assert export.predict_batch([], QUESTIONS) == []


def test_it_is_served(export):
    with running(create_app(export)) as port:
        status, reply, _ = ask(port, {"state": "the brake", "questions": QUESTIONS})
    assert status == 200
    assert reply["answers"]["safe"] == export.predict("the brake", QUESTIONS)["answers"]["safe"]


def test_it_explains_as_its_checkpoint_does(export, agent):
    found, expected = (each.explain("the worn brake", NOUL)["q"] for each in (export, agent))
    scores = [[word.score for word in each.words] for each in (found, expected)]
    np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize(
    "use",
    [
        lambda agent, _: agent.model,
        lambda agent, _: agent.embed(["a"]),
        lambda agent, out: agent.save(out),
        lambda agent, out: laya_jax.train(agent, [{"text": "a", "q": True}] * 9, NOUL, out=out),
        lambda agent, out: laya_jax.train(agent.folder, [{"text": "a", "q": True}], NOUL, out=out),
    ],
)
def test_what_needs_the_weights_says_so(export, tmp_path, use):
    with pytest.raises(UnsupportedError, match="checkpoint that it was made from"):
        use(export, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("name", "value"), [("dtype", "float32"), ("kernels", "xla")])
def test_what_the_export_settled_cannot_be_asked_otherwise(copy, name, value):
    with pytest.raises(ArgumentError, match=f"runs in int8 on the CPU; leave out {name}"):
        laya_jax.load(copy, **{name: value})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"version": 2}, "version"),
        ({"graph": "tflite", "dtype": None}, "(?s)'graph' cannot be.*'dtype' cannot be"),
        ({"files": {"../model.onnx": {}}}, "'files' cannot be"),
        ({"graph": "stablehlo"}, "cannot open the graph"),
    ],
)
def test_a_damaged_manifest(copy, changes, words):
    edit_json(copy / "export.json", **changes)
    with pytest.raises(CheckpointError, match=words):
        laya_jax.load(copy)


@pytest.mark.parametrize("name", ["model.onnx", "calibration.json", "tokenizer/tokenizer.json"])
def test_a_cut_or_missing_file_is_named(copy, name):
    file = copy / name
    for damage in (lambda: file.write_bytes(file.read_bytes()[:100]), file.unlink):
        damage()
        with pytest.raises(CheckpointError, match=file.name):
            laya_jax.load(copy)


@pytest.mark.parametrize("name", ["tokenizer", "encoder", "export.json"])
def test_a_part_that_was_not_copied_is_named(copy, name):
    (copy / name).rename(copy.parent / name)
    with pytest.raises(laya_jax.LayaError, match=f"{name}/ is missing|no {name}"):
        laya_jax.load(copy)


def test_a_graph_that_was_changed_on_purpose_loads(copy):
    with (copy / "model.onnx").open("ab") as file:
        file.write(b"\x32\x01a")  # A description, in protobuf's encoding.
    with pytest.raises(CheckpointError, match="set that to null"):
        laya_jax.load(copy)
    edit_json(copy / "export.json", files={"model.onnx": {"checksum": None}})
    with pytest.warns(LayaWarning, match="other weights"):
        assert list(laya_jax.load(copy).predict("a", NOUL)["answers"]) == ["q"]


def test_its_int8_is_not_taken_for_the_checkpoints(copy):
    export, model = laya_jax.load(copy), laya_jax.load(FIXTURES / "flax_v2", dtype="int8")
    runs = (it.logits(["a"], NOUL) for it in (model, export))
    notes = laya_jax.compare(*runs, draws=0).notes
    assert "the baseline ran in int8 and the candidate in ONNX int8" in notes
    assert not [note for note in notes if "calibration.json" in note]


def test_a_warm_stablehlo_export_compiles_no_more():
    export = laya_jax.load(FIXTURES / "export_v1/stablehlo", "cpu")
    export.warmup()
    assert export.stats.compiles == 4  # From 64 to 512 tokens.
    export.predict_batch(["a", "b", text_of(150)], QUESTIONS | choice(40))
    assert export.stats.compiles == 4


def test_warming_up_leaves_out_the_lengths_that_would_be_refused(monkeypatch):
    monkeypatch.setattr(exported, "_ATTENTION_BYTES", 2 * 100**2 * 24)  # Two heads.
    export = laya_jax.load(FIXTURES / "export_v1/stablehlo", "cpu")
    export.warmup()
    assert export.stats.compiles == 1


def test_a_row_whose_scores_would_fill_the_memory_is_refused(copy, monkeypatch):
    monkeypatch.setattr(exported, "_ATTENTION_BYTES", 2 * 100**2 * 16)  # Two heads.
    with pytest.raises(laya_jax.DeviceMemoryError, match="at most 100 tokens"):
        laya_jax.load(copy).predict(text_of(101), NOUL)


def test_a_shortlist_needs_no_embedding(export, agent):
    results = [laya_jax.predict_shortlist(each, "a", choice(9), k=3) for each in (export, agent)]
    assert results[0]["shortlist"]["q"]["labels"] == results[1]["shortlist"]["q"]["labels"]


def test_onnx_runtime_keeps_to_the_cores_that_it_may_use(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    session = onnx_session(FIXTURES / "export_v1/onnx")
    assert session.get_session_options().intra_op_num_threads == 1


def test_onnx_runtime_never_runs_on_a_thread_where_another_library_has(copy, monkeypatch):
    session, threads = onnx_session(copy), []

    def run(*arguments):
        threads.append(threading.current_thread())
        return session.run(*arguments)

    monkeypatch.setattr(exported, "onnx_session", lambda _: SimpleNamespace(run=run))
    export = laya_jax.load(copy)
    assert export.predict("a", NOUL) == export.predict("a", NOUL)
    assert len({threading.current_thread(), *threads}) == 3


def test_onnx_runtime_running_out_of_memory_reaches_the_caller(copy, monkeypatch):
    def run(*_):
        raise RuntimeError("Failed to allocate memory for requested buffer")

    monkeypatch.setattr(exported, "onnx_session", lambda _: SimpleNamespace(run=run))
    with pytest.raises(laya_jax.DeviceMemoryError, match="lower max_len"):
        laya_jax.load(copy).predict("a", NOUL)
