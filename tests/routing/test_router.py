import gc
import pickle
import weakref

import pytest

from benchmarks.upstream import differences
from laya_jax import (
    ArgumentError,
    Calibration,
    DataError,
    LayaWarning,
    QuestionError,
    Router,
    calibrate,
    evaluate,
)
from tests.support.requests import NOUL, QUESTIONS
from tests.support.standins import LANG_TEMPERATURES

ENGLISH, GERMAN = "The rear brake squeals on hills.", "Die hintere Bremse quietscht am Berg."
WORKFLOW = dict.fromkeys(["action", "category", "churn_risk", "needs_human", "urgency"])


@pytest.fixture
def router(checkpoints):
    models = {"english": checkpoints(), "ml": checkpoints("multilingual-sequential")}
    options = {"dtype": "float32", "lang_temperatures": LANG_TEMPERATURES}
    return Router(models, max_loaded=1, agent_kwargs=options)


@pytest.mark.parametrize(
    ("settings", "arguments", "model"),
    [
        ({}, {"model": " EN ", "task": "typed", "lang": "de"}, "english"),
        ({}, {"task": "typed_decisions", "lang": "de"}, "typed-decisions"),
        ({"auto_task_detection": True}, {"questions": WORKFLOW, "lang": "en"}, "typed-decisions"),
        ({}, {"questions": WORKFLOW, "lang": "en_GB.UTF-8", "lang_guess": "de"}, "english"),
        ({"lang_guess": "de"}, {"lang": "C.UTF-8", "lang_guess": lambda state: "eng"}, "english"),
        ({"lang_guess": "en"}, {"lang": "und", "lang_guess": lambda state: None}, "english"),
        ({"default": "english"}, {}, "multilingual"),
        ({"default": "english"}, {"state": "12345"}, "english"),
    ],
)
def test_the_first_rule_that_applies_wins(settings, arguments, model):
    decision = Router(**settings).route(**{"state": GERMAN} | arguments)
    assert decision.model == model
    assert list(decision) == ["model", "repo", "reason", "detection", "workflow"]


def test_a_batch_loads_each_model_once_and_keeps_its_order(router, agents):
    requests = [
        {"state": GERMAN, "questions": QUESTIONS, "id": 1},
        {"state": ENGLISH, "questions": NOUL, "max_len": 40},
        {"state": ENGLISH, "questions": QUESTIONS, "lang": "fr", "min_confidence": 0.9},
    ]
    results = router.predict_batch(requests)
    assert [it.pop("routing")["model"] for it in results] == [
        "multilingual",
        "english",
        "multilingual",
    ]
    other = agents("multilingual-sequential")
    expected = [
        other.predict(GERMAN, QUESTIONS, "de"),
        agents().predict(ENGLISH, NOUL, max_len=40),
        other.predict(ENGLISH, QUESTIONS, "fr", min_confidence=0.9),
    ]
    assert differences(dict(enumerate(results)), dict(enumerate(expected))) == []
    first = router.load("english")
    router.predict_batch(requests)
    assert (first.stats.rows, router.loaded) == (2, ["multilingual"])


def test_an_evicted_model_is_freed_and_comes_back_without_compiling(router):
    answer = router.predict(ENGLISH, NOUL)
    weight = weakref.ref(router.load("english").model.scorer.hidden.kernel.get_raw_value())
    router.predict(GERMAN, NOUL)
    gc.collect()
    assert (weight(), router.loaded) == (None, ["multilingual"])
    assert router.predict(ENGLISH, NOUL) == answer
    assert router.load("english").stats.compiles == 0


def test_an_attached_agent_is_never_evicted(router, agent):
    router.attach("mine", agent)
    for state in (ENGLISH, GERMAN):
        router.predict(state, NOUL)
    assert router.load("mine") is agent


def test_bad_requests_are_named_before_anything_loads(router):
    good = {"state": ENGLISH, "questions": NOUL}
    for bad, error, message in [
        ({"questions": {"q": {}}}, QuestionError, "question 'q'"),
        ({"model": "englsh"}, ArgumentError, "did you mean 'english'"),
        ({"min_confidense": 0.5}, ArgumentError, "did you mean 'min_confidence'"),
    ]:
        with pytest.raises(error, match=rf"requests\[1\]: .*{message}"):
            router.predict_batch([good, good | bad])
    assert router.loaded == []


def test_it_goes_wherever_an_agent_does(router):
    rows = [{"text": text, "label": "yes"} for text in (ENGLISH, GERMAN, GERMAN + "!")]
    report = evaluate(router, rows, NOUL)
    assert [it["n"] for it in report.slices["model"].values()] == [2, 1]
    with pytest.raises(DataError, match="several checkpoints"):
        calibrate(report.logits)
    schema = {"properties": {"safe": {"type": "boolean"}}}
    details = router.decide_batch([ENGLISH, GERMAN], schema, return_details=True)
    assert [it.routing["model"] for it in details] == ["english", "multilingual"]
    long = router.predict_long(f"{GERMAN} " * 20, NOUL, window=64)
    assert (long["routing"]["model"], long["usage"]["windows"] > 1) == ("multilingual", True)


def test_evaluation_uses_the_detected_language_and_saves_each_chunk(router, tmp_path):
    def stop(done, total):
        if done == 5:
            raise KeyboardInterrupt

    rows = [{"text": GERMAN, "label": "yes"}] * 6
    with pytest.raises(KeyboardInterrupt):
        evaluate(router, rows, NOUL, work_dir=tmp_path, chunk_size=2, progress=stop)
    report = evaluate(router, rows, NOUL, work_dir=tmp_path, chunk_size=2)
    assert "resumed: 4" in report.notes[0]
    served = router.predict(GERMAN, NOUL)["answers"]["q"]["noul"]
    assert report.predictions.probabilities[0, 1] == pytest.approx(served, abs=1e-4)


@pytest.mark.parametrize("argument", ["lang", "lang_guess"])
def test_a_language_that_is_no_code_is_pointed_out(router, argument):
    with pytest.warns(LayaWarning, match="'englsh' is not a language code.*did you mean 'en'"):
        assert "not a language code" in router.route(ENGLISH, **{argument: "englsh"}).reason
    with pytest.warns(LayaWarning, match="no language's own temperatures"):
        router.load("english").predict(GERMAN, NOUL, lang="german")


def test_it_embeds_as_its_default_agent_does(router):
    options = {"layer": [0, 1], "pooling": "cls"}
    own = router.load(router.default).embed([ENGLISH], **options)
    assert router.embed([ENGLISH], **options).tolist() == own.tolist()


def test_a_model_that_was_calibrated_after_loading_is_not_dropped(router):
    router.load("english").load_calibration(Calibration(min_confidence={"noul:2": 1.0001}))
    router.predict(GERMAN, NOUL)
    (answer,) = router.predict(ENGLISH, NOUL)["answers"].values()
    assert answer["abstention"] == "abstained"


def test_a_model_that_was_closed_makes_room_like_any_other(router):
    with router.load("english"):
        pass
    router.predict(GERMAN, NOUL)
    assert router.loaded == ["multilingual"]


def test_pickling_does_not_pass_over_an_edit_that_is_refused(router):
    router.load("english").cfg["max_len"] = -1
    with pytest.raises(ArgumentError, match="max_len"):
        pickle.dumps(router)
