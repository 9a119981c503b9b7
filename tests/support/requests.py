"""Requests to test with: a fixed list of odd ones, and seeded random ones."""

import random

from tests.support.standins import FIXTURES, read_json_lines

CASES = read_json_lines(FIXTURES / "requests.jsonl")
NOUL = {"q": {"type": "noul", "instructions": "Is it safe?"}}
QUESTIONS = {
    "part": {"type": "choice", "instructions": "Which?", "criteria": ["brake", "chain", "tyre"]},
    "wear": {"type": "score", "instructions": "How worn?", "criteria": ["new", "used", "gone"]},
    "safe": {"type": "noul", "instructions": "Is it safe?"},
}
_TEXT = (
    "the rear brake squeals and chain slips on steep hills water tray dry read degrees took litres "
    "bed 0 7 42 3.5 , . ? \n [MASK] <mask> [SEP] <eos> [PAD] vélo Größe 后轮 🚴 it's"
)
_WORDS = _TEXT.split(" ")


def words(rng, count):
    return " ".join(rng.choice(_WORDS) for _ in range(count))


def text_of(count):
    """About one token a word with the English stand-in's tokenizer."""
    rng = random.Random(count)
    return "the" + "".join(
        rng.choice([" the", " and", " brake", " chain"]) for _ in range(count - 1)
    )


def choice(count, **extra):
    labels = [f"bin {index}" for index in range(count)]
    return {"q": {"type": "choice", "instructions": "Which bin?", "criteria": labels, **extra}}


def random_request(seed):
    rng = random.Random(seed)
    questions = {rng.choice([f"q{i}", i]): _question(rng) for i in range(rng.randint(1, 3))}
    kwargs = {}
    if rng.random() < 0.3:
        kwargs |= {"max_len": rng.randint(24, 500), "head_max_len": rng.randint(8, 250)}
    if rng.random() < 0.3:
        kwargs["min_confidence"] = rng.choice([0, 0.35, 1, {"noul:2": 0.9, "default": 0.2}])
    if rng.random() < 0.4:
        kwargs["lang"] = rng.choice(["de", "DE-at", "fr", "en"])
    return {"id": f"seed-{seed}", "state": _state(rng), "questions": questions, "kwargs": kwargs}


def _state(rng):
    length = rng.choice([0, 3, 20, 60, 150, 500])
    turns = [{"role": "user", "content": words(rng, 10)} for _ in range(length // 15)]
    text = words(rng, length)
    return rng.choice([text, text, turns, tuple(turns), {"note": text, "n": [1.5, None]}, length])


def _question(rng):
    kind = rng.choice(["choice", "score", "noul"])
    count = 2 if kind == "noul" else rng.choice([1, 2, 3, 5, 6, 10, 11, 30])

    def description():
        return rng.choice([words(rng, rng.choice([1, 4, 60])), {"k": words(rng, 2)}, 0, ""])

    question = {"type": kind, "instructions": "Say " + words(rng, rng.choice([2, 10, 200]))}
    if kind == "choice":
        labels = [rng.choice([f"{i} {words(rng, 1)}", i, i + 0.5]) for i in range(count)]
        question["criteria"] = rng.choice([labels, {label: description() for label in labels}])
    elif kind == "score":
        question["criteria"] = [description() for _ in range(count)]
    else:
        question["criteria"] = rng.choice([None, {"True": description()}, {False: description()}])
        question["labels"] = rng.choice([None, {"true": "go ", "false": "stop"}])
    if rng.random() < 0.4:
        question["option_order"] = rng.sample(range(count), count)
    return question
