"""The rules that pick a checkpoint, and their result."""

from collections.abc import Callable, Iterable
from typing import Any

from laya_jax._util.languages import language_code_problem, primary_language
from laya_jax.errors import warn
from laya_jax.routing.language import Detection
from laya_jax.routing.model_cache import ENGLISH, MULTILINGUAL

LanguageHint = str | Callable[[Any], str | None] | None

# The sets of question ids that the typed-decisions checkpoint was trained on.
_WORKFLOWS = {
    frozenset([*ids.split(), "urgency"]): name
    for name, ids in {
        "agent_trace_observability": "action needs_review outcome risk",
        "customer_service": "action category churn_risk needs_human",
        "invoice_processing": "discrepancy_severity disposition duplicate matches_order",
        "security_incidents": "credential_compromise disposition severity true_positive",
    }.items()
}
_ENGLISH_CODES, _EMPTY_CODES = ("en", "eng", "english"), ("", "c", "posix", "und", "zxx", "mul")


class RouteDecision(dict[str, Any]):
    """A router's choice: a dict of `model`, `repo`, `reason`, `detection` and `workflow`."""

    @property
    def model(self) -> str:
        """The chosen model's name."""
        return self["model"]

    @property
    def reason(self) -> str:
        """Why it was chosen, in words."""
        return self["reason"]

    @property
    def language(self) -> str | None:
        """The language that was detected, if any."""
        return (self["detection"] or {}).get("language")


def workflow_of(question_ids: Iterable[Any]) -> str | None:
    return _WORKFLOWS.get(frozenset(question_ids))


def model_for_hint(argument: str, hint: LanguageHint, state: object) -> tuple[str, str] | None:
    """The model, and why. None if the hint names no language, as the locale `C.UTF-8` does not."""
    code = hint(state) if callable(hint) else hint
    language = "" if code is None else primary_language(code).partition(".")[0]
    if code is None or language in _EMPTY_CODES:
        return None
    if language in _ENGLISH_CODES:
        return ENGLISH, f"{argument} names the language"
    if problem := language_code_problem(code):
        warn(reason := f"{argument}: {problem}, and is taken for a language other than English")
        return MULTILINGUAL, reason
    return MULTILINGUAL, f"{argument} names the language"


def model_for_detection(found: Detection, default: str) -> tuple[str, str]:
    """The model, and why."""
    if found["script"] == "unknown":
        return default, "the state has no letters, so the default answers"
    if found["script"] != "latin":
        return MULTILINGUAL, f"the text is in the {found['script']} script"
    if found["language_undecided"]:
        return default, "the language is in doubt, so the default answers"
    if found["is_english"]:
        return ENGLISH, "the text is English"
    part = "part of " * bool(found["mixed_segment"])
    return MULTILINGUAL, f"{part}the text looks like {found['language']!r}"
