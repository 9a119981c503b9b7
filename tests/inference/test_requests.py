import pickle

import pytest

import laya_jax
from laya_jax._util.lru import LRU
from laya_jax.prompt import questions as questions_module
from laya_jax.server import checks
from tests.support.requests import NOUL, choice


def test_a_routed_request_is_parsed_once(new_agent, monkeypatch):
    parsed, parse = [], questions_module._parse
    monkeypatch.setattr(questions_module, "_parse", lambda *it: parsed.append(it) or parse(*it))
    monkeypatch.setattr(questions_module, "_PARSED", LRU(4))
    router = laya_jax.Router({"english": new_agent()})
    for questions in (checks.questions_in({"questions": choice(2)}), choice(3)):
        router.predict_batch([{"state": "a", "questions": questions, "lang": "en"}] * 5)
    assert len(parsed) == 2


def test_a_router_hands_an_agent_the_callers_own_values(checkpoints):
    class Rewriting(laya_jax.Agent):
        def predict(self, state, questions, *args, **kwargs):
            return super().predict(state.lower(), questions, *args, **kwargs)

        def predict_requests(self, requests, batch_size=None):
            for request in requests:
                request["state"] = request["state"].lower()
                request["questions"]["added"] = {"type": "noul", "instructions": "Is it?"}
            return super().predict_requests(requests, batch_size)

    router = laya_jax.Router({"english": Rewriting(checkpoints(), dtype="float32")})
    assert list(router.predict("A", choice(2), lang="en")["answers"]) == ["q"]
    (result,) = router.predict_batch([{"state": "A", "questions": choice(2), "lang": "en"}])
    assert list(result["answers"]) == ["q", "added"]


def test_a_routed_error_counts_among_all_the_requests(agent):
    router = laya_jax.Router({"english": agent, "multilingual": agent})
    requests = [{"state": "a", "questions": NOUL, "lang": lang} for lang in ("en", "en", "de")]
    requests[2]["max_len"] = -1
    with pytest.raises(laya_jax.ArgumentError, match=r"^requests\[2\]: max_len"):
        router.predict_batch(requests)


def test_an_error_keeps_its_location_apart_from_its_problem(agent):
    with pytest.raises(laya_jax.StateError) as caught:
        agent.predict_requests([{"state": it, "questions": NOUL} for it in ("a", None)])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.location, error.problem[:17]) == ("requests[1]", "the state is None")
    assert str(error) == f"requests[1]: {error.problem}"
