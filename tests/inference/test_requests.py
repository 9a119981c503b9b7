import pickle

import pytest

import laya_jax
from laya_jax.prompt import questions as questions_module
from laya_jax.server import checks
from tests.support.requests import NOUL, choice


def test_a_routed_request_is_parsed_once(new_agent, monkeypatch):
    parsed, parse = [], questions_module._parse
    monkeypatch.setattr(questions_module, "_parse", lambda *it: parsed.append(it) or parse(*it))
    router = laya_jax.Router({"english": new_agent()})
    for questions in (checks.questions_in({"questions": choice(2)}), choice(3)):
        router.predict_batch([{"state": "a", "questions": questions, "lang": "en"}] * 5)
    assert len(parsed) == 2


def test_an_error_keeps_its_location_apart_from_its_problem(agent):
    with pytest.raises(laya_jax.StateError) as caught:
        agent.predict_requests([{"state": it, "questions": NOUL} for it in ("a", None)])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.location, error.problem[:17]) == ("requests[1]", "the state is None")
    assert str(error) == f"requests[1]: {error.problem}"
