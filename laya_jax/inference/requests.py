"""Requests as plain dicts, and what it takes to answer them."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from laya_jax.calibration.calibration import (
    Calibration,
    MinConfidence,
    parse_thresholds,
    rule_for,
)
from laya_jax.calibration.origin import QuestionKey, Wording
from laya_jax.datasets.inputs import given_states
from laya_jax.errors import (
    ArgumentError,
    InputTypeError,
    LayaError,
    brief,
    nearest,
    require_type,
    suggestion,
)
from laya_jax.inference.engine import Engine
from laya_jax.inference.results import Result
from laya_jax.prompt.prompts import require_budgets
from laya_jax.prompt.questions import Question, Questions, parse_questions
from laya_jax.prompt.rows import QUESTIONS_AT_ONCE, PreparedQuestions
from laya_jax.prompt.states import CheckedState, is_plain_text, parse_state

Request = Mapping[str, Any]  # `state`, `questions`, and any other argument of `predict`.
Item = TypeVar("Item")
Made = TypeVar("Made")

_SETTINGS = ("lang", "max_len", "head_max_len", "min_confidence", "model", "task", "lang_guess")
_BY_REQUEST = ("max_len", "head_max_len", "min_confidence")
_NEEDED = {"state", "questions"}
_KEYS = {*_NEEDED, *_SETTINGS}
# The short names lie too near ordinary words, such as `mode` and `tasks`.
_LONG_SETTINGS = [name for name in _SETTINGS if "_" in name]
_MAX_KEYS_CHECKED = 32


@runtime_checkable
class Predictor(Protocol):
    """An agent, a router, or anything else that answers as they do."""

    def predict(self, state: Any, questions: Questions) -> Result: ...


@runtime_checkable
class PackingPredictor(Protocol):
    def predict_requests(
        self, requests: Iterable[Request], batch_size: int | None = None
    ) -> list[Result]: ...


def predict_each(
    predictor: Predictor, pairs: Sequence[tuple[Any, Questions]], settings: Mapping[str, Any]
) -> list[Result]:
    """A result for each state with its questions, in one pass if the predictor can do that."""
    require_type("the model", predictor, Predictor, 'laya_jax.load("demo")')
    shared = {key: settings[key] for key in settings.keys() - {"batch_size", "sort_by_length"}}
    # Only `predict` itself can say whether it takes any other argument.
    if len(pairs) == 1 or shared.keys() - _SETTINGS or not isinstance(predictor, PackingPredictor):
        return [predictor.predict(state, questions, **shared) for state, questions in pairs]
    requests = [{"state": state, "questions": questions, **shared} for state, questions in pairs]
    return predictor.predict_requests(requests, settings.get("batch_size"))


class CheckedRequest(NamedTuple):
    place: int  # Among the caller's requests.
    state: CheckedState
    questions: tuple[Question, ...]
    given: Request
    lang: str | None

    def asks_as(self, other: "CheckedRequest") -> bool:
        """Whether it has the very same questions and settings, as neighbours mostly do."""
        is_same = self.questions is other.questions and self.lang == other.lang
        mine, theirs = map(self.given.get, _BY_REQUEST), map(other.given.get, _BY_REQUEST)
        return is_same and all(map(operator.is_, mine, theirs))


def each_request(requests: Iterable[Request], check: Callable[[int, Request], Made]) -> list[Made]:
    """Return `check` of every request and its index. An error names the request."""
    if isinstance(requests, str | bytes | Mapping) or not isinstance(requests, Iterable):
        raise InputTypeError(f"requests must be a list of dicts, not {type(requests).__name__}")
    checked = []
    for index, request in enumerate(requests):
        try:
            if type(request) is not dict or not _NEEDED <= request.keys() <= _KEYS:
                _check_keys(request)
            checked.append(check(index, request))
        except LayaError as error:
            error.location = location_of(index)
            raise
    return checked


def check_requests(requests: Iterable[Request]) -> list[CheckedRequest]:
    """Check all that needs no tokenizer, so that a bad request is refused before any runs."""
    # A generator may hand out one dict again and again, changed in between.
    may_change = not isinstance(requests, list | tuple)
    previous: object = object()
    questions: tuple[Question, ...] = ()

    def check(index: int, request: Request) -> CheckedRequest:
        state = (
            request["state"] if is_plain_text(request["state"]) else parse_state(request["state"])
        )
        nonlocal previous, questions
        if request["questions"] is not previous or may_change:
            previous, questions = request["questions"], parse_questions(request["questions"])
        if "max_len" in request or "head_max_len" in request:
            require_budgets(request.get("max_len"), request.get("head_max_len"))
        if request.get("min_confidence") is not None:
            parse_thresholds(request["min_confidence"])
        given = dict(request) if may_change else request
        return CheckedRequest(index, state, questions, given, request.get("lang"))

    return each_request(requests, check)


def with_rules(
    prepared: PreparedQuestions,
    calibration: Calibration,
    lang: str | None,
    min_confidence: MinConfidence | None,
) -> PreparedQuestions:
    """Return the questions, each with what the calibration does to its logits."""
    thresholds = None if min_confidence is None else parse_thresholds(min_confidence)
    rules = [
        rule_for(calibration, QuestionKey.of(question), lang, Wording.of(question), thresholds)
        for question in prepared.questions
    ]
    return PreparedQuestions(prepared.questions, prepared.prompts, rules)


def answer_requests(
    engine: Engine,
    calibration: Calibration,
    requests: Iterable[CheckedRequest],
    batch_size: int | None,
    widest: int,
) -> Iterator[Result]:
    """Answer requests of up to `widest` questions, which are drawn as the device needs them."""

    def prepared_for(request: CheckedRequest) -> PreparedQuestions:
        setting = request.given.get
        try:
            budgets = setting("max_len"), setting("head_max_len")
            prepared = engine.builder.tokenise(request.questions, *budgets)
            return with_rules(prepared, calibration, request.lang, setting("min_confidence"))
        except LayaError as error:
            error.location = location_of(request.place)
            raise

    def work() -> Iterator[tuple[CheckedState, PreparedQuestions]]:
        waiting, previous, prepared = iter(requests), None, PreparedQuestions((), ())
        while block := list(itertools.islice(waiting, QUESTIONS_AT_ONCE)):
            engine.builder.look_ahead(request.questions for request in block)
            for request in block:
                if not (previous and request.asks_as(previous)):
                    previous, prepared = request, prepared_for(request)
                yield request.state, prepared

    return engine.answer(work(), batch_size, widest)


def until_failure(
    process: Callable[[Iterator[Item]], Iterator[Made]], items: Iterable[Item]
) -> Iterator[Made]:
    """If drawing an item fails, all that `process` makes of the earlier ones still comes first."""
    failures = []

    def good() -> Iterator[Item]:
        try:
            yield from items
        except Exception as error:
            failures.append(error)

    def then_raise(made: Iterator[Made]) -> Iterator[Made]:
        yield from made
        if failures:
            raise failures[0]

    return then_raise(process(good()))


def location_of(index: int) -> str:
    return f"requests[{index}]"


def _check_keys(request: object) -> None:
    if not isinstance(request, Mapping):
        raise InputTypeError(f"expected a dict with 'state' and 'questions', not {brief(request)}")
    for key in ("state", "questions"):
        if key not in request:
            raise ArgumentError(f"it has no {key!r}")
    refuse_misspelt(request)


def refuse_misspelt(request: Request) -> None:
    """Other keys, such as an id, are the caller's own."""
    for key in itertools.islice(request, _MAX_KEYS_CHECKED):
        if key not in _KEYS and (meant := _meant_setting(key)):
            raise ArgumentError(f"there is no setting {brief(key)} (did you mean {meant!r}?)")


@functools.lru_cache(maxsize=256)
def _meant_setting(key: object) -> str | None:
    return nearest(key, _LONG_SETTINGS, 0.85)


def require_settings(settings: Iterable[str]) -> None:
    """Refuse keywords that requests would take for the caller's own keys, and ignore."""
    for name in set(settings) - set(_SETTINGS):
        raise InputTypeError(f"there is no argument {name!r}{suggestion(name, _SETTINGS)}")


def listed_states(states: Iterable[Any], questions: object, settings: dict[str, Any]) -> list[Any]:
    """The states as given, or their column if `settings` has a `text_column`, which it loses."""
    return list(given_states(states, settings.pop("text_column", None), questions))
