"""Requests as plain dicts, and what it takes to answer them."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

from laya_jax.datasets.inputs import given_states
from laya_jax.errors import (
    ArgumentError,
    InputTypeError,
    LayaError,
    brief,
    located,
    nearest,
    require_type,
)
from laya_jax.inference.results import Result
from laya_jax.prompt.questions import Questions

Request = Mapping[str, Any]  # `state`, `questions`, and any other argument of `predict`.
Item = TypeVar("Item")
Made = TypeVar("Made")

_SETTINGS = ("lang", "max_len", "head_max_len", "min_confidence", "model", "task", "lang_guess")
_KEYS = {"state", "questions", *_SETTINGS}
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


def each_request(requests: Iterable[Request], check: Callable[[Request], Made]) -> list[Made]:
    """`check` of every request. An error names the request."""
    if isinstance(requests, str | bytes | Mapping) or not isinstance(requests, Iterable):
        raise InputTypeError(f"requests must be a list of dicts, not {type(requests).__name__}")
    checked = []
    for index, request in enumerate(requests):
        with located(_location(index)):
            _check_keys(request)
            checked.append(check(request))
    return checked


@contextlib.contextmanager
def located_among(indices: Sequence[int]) -> Iterator[None]:
    """The block works on some of the caller's requests, and an error gives the caller's index."""
    try:
        yield
    except LayaError as error:
        original = {_location(own): _location(index) for own, index in enumerate(indices)}
        error.location = original.get(error.location or "", error.location)
        raise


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


def _location(index: int) -> str:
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
        if key not in _KEYS and (meant := nearest(key, _LONG_SETTINGS, 0.85)):
            raise ArgumentError(f"there is no setting {brief(key)} (did you mean {meant!r}?)")


def listed_states(states: Iterable[Any], questions: object, settings: dict[str, Any]) -> list[Any]:
    """The states as given, or their column if `settings` has a `text_column`, which it loses."""
    return list(given_states(states, settings.pop("text_column", None), questions))
