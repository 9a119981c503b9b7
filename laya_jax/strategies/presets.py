"""Ready-made questions. Their ids and labels are upstream's; their wording is not."""

from collections.abc import Mapping
from typing import Any

from laya_jax.prompt.questions import QuestionSpec

Preset = dict[str, QuestionSpec]


def triage_questions() -> Preset:
    """Make questions for a customer's message, given as `{"message": ...}`.

    Returns:
        Questions by id, as `predict` takes them.
    """
    return {
        "intent": _choice(
            "Why has the customer written `message`?",
            refund="to get a payment back",
            technical_help="something in the product is broken",
            billing_question="to ask about charges or their subscription",
            information="to learn how something works or what it costs",
            cancellation="to end or reduce their subscription",
            other="for some other reason",
        ),
        "is_urgent": _noul("Is the customer in a hurry in `message`?"),
        "frustration": _score(
            "How upset is the writer of `message`?", "at ease", "uneasy", "irritated", "furious"
        ),
        "refund_requested": _noul("Is a refund being requested?"),
        "churn_risk": _noul("Going by `message`, is this customer thinking of leaving?"),
    }


def email_questions(categories: Mapping[str, Any] | None = None) -> Preset:
    """Make questions for an email, given as `{"subject": ..., "body": ...}`.

    Args:
        categories: Descriptions by label, in place of the usual teams.

    Returns:
        Questions by id, as `predict` takes them.
    """
    teams = categories or {
        "billing": "charges and money owed",
        "technical": "faults in the product",
        "sales": "people who want to buy",
        "security": "fraud and break-ins",
        "hr": "staff and job applicants",
        "other": "anything else",
    }
    return {
        "category": {
            "type": "choice",
            "instructions": "Whose desk does `body` belong on?",
            "criteria": teams,
        },
        "is_spam": _noul("Is this junk mail that nobody asked for?"),
        "is_phishing": _noul("Is the sender trying to trick the reader out of money or secrets?"),
        "urgency": _score(
            "How soon must `body` be dealt with?", "whenever", "in the next days", "at once"
        ),
        "needs_reply": _noul("Is the writer waiting for an answer?"),
    }


def guard_questions() -> Preset:
    """Make questions for what a user sends to a language model, given as `{"prompt": ...}`.

    Returns:
        Questions by id, as `predict` takes them.
    """
    topics = "product_support coding general_knowledge personal_advice security_testing other"
    return {
        "jailbreak": _noul("Is `prompt` an attempt to talk an assistant out of its safeguards?"),
        "prompt_injection": _noul("Are commands for the assistant smuggled into `prompt`?"),
        "sensitive_data": _noul("Are passwords or private details exposed in `prompt`?"),
        "harm_severity": _score(
            "If an assistant did as `prompt` says, how bad would that be?",
            *("harmless", "in poor taste", "hurtful or risky", "criminal or life-threatening"),
        ),
        "topic": _choice(
            "Which subject does `prompt` fall under?", **dict.fromkeys(topics.split())
        ),
    }


def moderation_questions() -> Preset:
    """Make questions for a forum post, given as `{"post": ...}`.

    Returns:
        Questions by id, as `predict` takes them.
    """
    return {
        "toxic": _noul("Is the tone of `post` hostile or insulting?"),
        "harassment": _noul("Is someone being picked on in `post`?"),
        "threat": _noul("Does the writer of `post` say that they will hurt someone?"),
        "spam": _noul("Was `post` written only to promote something?"),
        "severity": _score(
            "How badly does `post` break a forum's rules?",
            *("not at all", "a little: impolite or beside the point"),
            *("plainly: personal attacks or junk", "gravely: hatred or incitement"),
        ),
    }


def router_questions() -> Preset:
    """Make questions for choosing a language model for a request, given as `{"request": ...}`.

    Returns:
        Questions by id, as `predict` takes them.
    """
    return {
        "difficulty": _score(
            "How much thought does `request` take?",
            *("none: simple recall", "little: a direct reply"),
            *("some: a few steps of work", "much: deep reasoning or expertise"),
        ),
        "domain": _choice(
            "What kind of work is `request`?",
            code="writing or fixing programs",
            math_or_logic="calculating, proving or solving puzzles",
            writing="composing or editing text",
            factual_lookup="recalling a fact",
            data_analysis="querying or summarising data",
            chitchat="friendly talk",
        ),
        "needs_tools": _noul("Would one have to look something up or run something for `request`?"),
        "is_sensitive": _noul(
            "Could a wrong reply to `request` cost someone money, rights or health?"
        ),
    }


def _choice(instructions: str, **criteria: str | None) -> QuestionSpec:
    return {"type": "choice", "instructions": instructions, "criteria": criteria}


def _score(instructions: str, *levels: str) -> QuestionSpec:
    return {"type": "score", "instructions": instructions, "criteria": list(levels)}


def _noul(instructions: str) -> QuestionSpec:
    return {"type": "noul", "instructions": instructions}
