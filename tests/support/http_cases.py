"""Bodies with the status that upstream's server gives each."""

from tests.support.requests import NOUL, QUESTIONS, choice

GOOD = {"state": "The rear brake squeals on hills.", "questions": QUESTIONS}
LEVELS = {"type": "score", "instructions": "How much?"}
CASES = {
    "plain": (GOOD, 200),
    "controls": (GOOD | {"model": "jev-latest", "max_len": 40, "min_confidence": 0.5}, 200),
    "nested state": (
        GOOD | {"state": [{"role": "user", "content": "the chain"}], "lang": "en"},
        200,
    ),
    "no questions": (GOOD | {"questions": {}}, 200),
    "100 options": (GOOD | {"questions": choice(100)}, 200),
    "longest state": (GOOD | {"state": "the brake " * 5000, "model": "english"}, 200),
    "batch": ({"states": ["the brake", {"a": 1}], "questions": NOUL, "model": "en"}, 200),
    "not JSON": (b"{", 400),
    "too deep": (b"[" * 100_000, 400),
    "a list": ([GOOD], 400),
    "no state": ({"questions": NOUL}, 400),
    "questions missing": ({"state": "a"}, 400),
    "surrogate": (GOOD | {"state": "\ud83d"}, 400),
    "empty batch": ({"states": [], "questions": NOUL}, 400),
    "null in batch": ({"states": ["a", None], "questions": NOUL}, 400),
    "long state": (GOOD | {"state": "a" * 50_001}, 413),
    "65 questions": (GOOD | {"questions": {str(n): NOUL["q"] for n in range(65)}}, 413),
    "65 states": ({"states": ["a"] * 65, "questions": NOUL}, 413),
    "256 options": (GOOD | {"questions": choice(256)}, 413),
    "33 levels": (GOOD | {"questions": {"q": LEVELS | {"criteria": ["a"] * 33}}}, 413),
    "600 options": (GOOD | {"questions": dict.fromkeys("abcdef", choice(100)["q"])}, 413),
    "bad type": (GOOD | {"questions": {"q": {"type": "box", "instructions": "a"}}}, 422),
    "no instructions": (GOOD | {"questions": {"q": {"type": "noul"}}}, 422),
    "options do not fit": (GOOD | {"questions": choice(50), "max_len": 20}, 422),
    "large budget": (GOOD | {"max_len": 8193}, 422),
    "bool budget": (GOOD | {"head_max_len": True}, 422),
    "bad threshold": (GOOD | {"min_confidence": 2}, 422),
    "bad language": (GOOD | {"lang": 5}, 422),
    "bad task": (GOOD | {"task": "cooking"}, 422),
    "path": (GOOD | {"model": "./other-model"}, 422),
    "hub id": (GOOD | {"model": "someone/model"}, 422),
    "hooks": (GOOD | {"hooks": []}, 422),
    "bad batch size": ({"states": ["a"], "questions": NOUL, "batch_size": 0}, 422),
}


def path_for(body):
    return "/v1/systemone" + "/batch" * (isinstance(body, dict) and "states" in body)
