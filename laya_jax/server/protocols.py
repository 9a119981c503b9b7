"""The two dialects: upstream's, and that of TypeSafe's public API."""

from collections.abc import Mapping
from typing import Any

from laya_jax.server.checks import RefusalError, option_counts

# Upstream takes no more, so up to here its budgets, and with them its answers, are kept.
_UPSTREAM_OPTIONS = 100
_UNSAID = {
    "choice": "Which option fits best?",
    "score": "Which level fits best?",
    "noul": "Is it true?",
}


class Laya:
    def read(self, body: dict[str, Any]) -> dict[str, Any]:
        return body

    def widens(self, questions: Mapping[str, Any]) -> bool:
        """Whether to widen the budgets before it is known that the options would not fit at all."""
        return any(count > _UPSTREAM_OPTIONS for _, _, count in option_counts(questions))

    def result(self, result: Any, questions: Mapping[str, Any]) -> dict[str, Any]:
        for answer in result["answers"].values():
            if answer["type"] != "noul":
                answer["x_jev_confidence"] = jev_confidence(answer)
        return result

    def refusal(self, error: RefusalError) -> tuple[int, Any]:
        return error.status, error.detail


class Jev(Laya):
    def read(self, body: dict[str, Any]) -> dict[str, Any]:
        """Here instructions are optional, and at least one question is not."""
        questions = body.get("questions")
        if questions == {}:
            raise RefusalError(422, "ask at least one question", "questions")
        for spec in questions.values() if isinstance(questions, dict) else ():
            if isinstance(spec, dict) and spec.get("instructions") in (None, "", [], {}):
                spec["instructions"] = _UNSAID.get(str(spec.get("type")), "?")
        return body

    def widens(self, questions: Mapping[str, Any]) -> bool:
        return True

    def result(self, result: Any, questions: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "model": result["routing"]["model"],
            "answers": {
                name: _strict(it, questions[name]) for name, it in result["answers"].items()
            },
            "usage": {key: result["usage"][key] for key in ("input_tokens", "output_tokens")},
        }

    def refusal(self, error: RefusalError) -> tuple[int, Any]:
        if error.status not in (400, 422):
            return error.status, error.detail
        return 422, [{"loc": ["body", *error.field], "msg": error.detail, "type": "value_error"}]


PROTOCOLS = {"laya": Laya(), "jev": Jev()}


def jev_confidence(answer: Mapping[str, Any]) -> float:
    """1 for a certain answer and 0 for a uniform one. A score is judged by its spread."""
    rounded = list(answer["probabilities"].values())
    count, total = len(rounded), sum(rounded)
    if count == 1:
        return 1.0
    shares = [share / total for share in rounded]
    if answer["type"] == "choice":
        return round((max(shares) - 1 / count) / (1 - 1 / count), 4)
    mode = shares.index(max(shares))
    spread = sum(share * abs(level - mode) for level, share in enumerate(shares))
    uniform = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return round(max(0.0, 1 - spread / uniform), 4)


def _strict(answer: Mapping[str, Any], spec: Mapping[str, Any]) -> dict[str, Any]:
    kind = answer["type"]
    strict = {"type": kind, kind: answer[kind]}
    if kind != "noul":
        strict |= {"confidence": jev_confidence(answer), "probabilities": answer["probabilities"]}
    if kind == "score":
        strict["legend"] = dict(zip(answer["legend"], spec["criteria"], strict=True))
    return strict
