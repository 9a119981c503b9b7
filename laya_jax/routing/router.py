"""`Router`: an agent's methods over several checkpoints."""

import collections
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from laya_jax._util.compat import absent_attribute, explains_absent
from laya_jax._util.languages import language_code_problem, primary_language
from laya_jax._util.progress import tracked
from laya_jax.agent import Agent
from laya_jax.calibration.calibration import MinConfidence
from laya_jax.datasets.columns import TextColumns
from laya_jax.datasets.inputs import frame_states, given_states
from laya_jax.errors import ArgumentError, DataWarning, LayaError, require_count, warn
from laya_jax.inference.requests import (
    CheckedRequest,
    Item,
    Made,
    Request,
    answer_requests,
    check_requests,
    each_request,
    location_of,
    require_settings,
    until_failure,
)
from laya_jax.inference.results import Result
from laya_jax.inference.wide_table import answers_frame, blocks_of
from laya_jax.inspection.embed import Layers, Pooling
from laya_jax.inspection.explanation import Explanation
from laya_jax.prompt.prompts import HeadMaxLen
from laya_jax.prompt.questions import Questions, parse_questions
from laya_jax.prompt.states import check_states, parse_state, parse_states
from laya_jax.routing.language import Detection, detect_language, detect_languages
from laya_jax.routing.model_cache import (
    DEFAULT_MODELS,
    ENGLISH,
    MULTILINGUAL,
    STANDALONE_MODELS,
    TYPED,
    ModelCache,
    ModelSource,
)
from laya_jax.runtime.devices import Device
from laya_jax.strategies import schemas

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
        reason = f"{argument}: {problem}, and is taken for a language other than English"
        warn(reason, DataWarning)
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
    part = "part of " if found["mixed_segment"] else ""
    return MULTILINGUAL, f"{part}the text looks like {found['language']!r}"


_STREAMED_AT_ONCE, _ROUTED_AT_ONCE = 2048, 256
_ROUTE_KEYS = ("state", "questions", "model", "task", "lang", "lang_guess")


class Router:
    """Sends each request to the checkpoint that suits it, which is loaded when first needed.

    It can be copied and pickled, as an agent can.

    Detection reads a state's first 2,000 values, and skips keys, code and links. When it is
    pickled, the agents that were given or changed travel with it, and the other models by name. A
    hub model is then the same everywhere only if its revision is pinned.

    Args:
        models: Sources by name. They replace or add to english, multilingual and typed-decisions.
        device, token, revision: As for `load`, for all models.
        revisions, sha256_digests: `load`'s `revision` and `expected_sha256`, by model.
        max_loaded: Beyond this many, the least recently used is dropped. One that was attached,
            edited or given a calibration after loading is kept, and does not count.
        default: The model that answers when the language cannot be told.
        auto_task_detection: Send the four sets of question ids that it knows to typed-decisions.
        standalone_repos: Fetch the published models from their own repositories.
        preload: Load all the models now.
        lang_guess: A code, or a function from a state to one, that goes before detection.
        agent_kwargs: Other arguments of `load`, for all models.

    Raises:
        ArgumentError: If a source is of the wrong kind, or a name is no model's.

    Example:
        >>> router = laya_jax.Router({"english": agent, "multilingual": agent})
        >>> router.route("Meine Karte wurde gestern gestohlen.").model
        'multilingual'
    """

    @explains_absent
    def __init__(
        self,
        models: Mapping[str, ModelSource | Agent] | None = None,
        device: Device | str | None = None,
        token: str | bool | None = None,
        revision: str | None = None,
        revisions: Mapping[str, str | None] | None = None,
        max_loaded: int = 2,
        default: str = MULTILINGUAL,
        auto_task_detection: bool = False,
        standalone_repos: bool = False,
        preload: bool = False,
        lang_guess: LanguageHint = None,
        *,
        agent_kwargs: Mapping[str, Any] | None = None,
        sha256_digests: Mapping[str, Mapping[str, str] | None] | None = None,
    ) -> None:
        options = dict(agent_kwargs or {})
        for name, given in (("device", device), ("token", token), ("revision", revision)):
            if given is not None and options.setdefault(name, given) != given:
                raise ArgumentError(f"{name}= and agent_kwargs[{name!r}] differ; give only one")
        self._cache = ModelCache(require_count("max_loaded", max_loaded), options)
        published = STANDALONE_MODELS if standalone_repos else DEFAULT_MODELS
        for name, source in {**published, **(models or {})}.items():
            self.register(name, source)
        for argument, table in (("revision", revisions), ("expected_sha256", sha256_digests)):
            for name, value in (table or {}).items():
                self._cache.own_options.setdefault(self.resolve(name), {})[argument] = value
        self.default, self.auto_task_detection = self.resolve(default), auto_task_detection
        self.lang_guess = lang_guess
        if preload:
            self.preload()

    @explains_absent
    def route(
        self,
        state: object,
        questions: Questions | None = None,
        model: str | None = None,
        task: str | None = None,
        lang: str | None = None,
        lang_guess: LanguageHint = None,
    ) -> RouteDecision:
        """Find which checkpoint would answer, and why. Nothing is loaded.

        Args:
            state: The state, whose language is detected if nothing else decides.
            questions: The questions, whose ids may name a known task.
            model: A model's name, which decides.
            task: The same, if `model` is not given.
            lang: The state's language.
            lang_guess: A code, or a function from the state to one, if `lang` is not given.

        Returns:
            The decision.

        Raises:
            ArgumentError: If there is no such model.
        """
        given = state, questions, model, task, lang, lang_guess
        return self._route_by_hints(*given) or self._route_by(detect_language(state), questions)

    @explains_absent
    def route_batch(self, requests: Iterable[Request]) -> list[RouteDecision]:
        """Route several requests. Nothing is loaded.

        Args:
            requests: Dicts of `route`'s arguments, each with `state` and `questions`.

        Returns:
            A decision for each, in order.

        Raises:
            LayaError: As `route` does, with the request as its `location`.
        """
        return list(self._route_each(each_request(requests, lambda _, request: request)))

    @explains_absent
    def predict(
        self,
        state: object,
        questions: Questions,
        model: str | None = None,
        task: str | None = None,
        lang: str | None = None,
        lang_guess: LanguageHint = None,
        *,
        max_len: int | None = None,
        head_max_len: HeadMaxLen = None,
        min_confidence: MinConfidence | None = None,
    ) -> Result:
        """Answer with the model that `route` chooses. `system_one` is another name for this.

        Args:
            state, questions, model, task, lang, lang_guess: As for `route`.
            max_len, head_max_len, min_confidence: As for `Agent.predict`.

        Returns:
            That agent's `Result`, with the decision under `routing`.

        Raises:
            LayaError: As `route`, `load` and `Agent.predict` do.
        """
        parse_state(state, warns=False)  # Before a model is loaded for it.
        chosen = self.route(state, questions, model, task, lang, lang_guess)
        result = self.load(chosen.model).predict(
            state,
            questions,
            lang or chosen.language,
            max_len=max_len,
            head_max_len=head_max_len,
            min_confidence=min_confidence,
        )
        return _routed(result, chosen)

    system_one = predict

    @explains_absent
    def predict_batch(
        self,
        requests: Iterable[Request],
        batch_size: int | None = None,
        *,
        min_confidence: MinConfidence | None = None,
        sort_by_length: bool = False,
    ) -> list[Result]:
        """Answer many requests, in one packed pass for each checkpoint.

        `predict_requests` and `predict_many` are other names for this.

        Args:
            requests: Dicts of `predict`'s arguments, by name.
            batch_size, sort_by_length: As for `Agent.predict_batch`.
            min_confidence: For the requests that give none.

        Returns:
            A `Result` for each request, in order.

        Raises:
            LayaError: As `predict` does, with the request as its `location`.
        """
        checked = check_requests(requests)
        widest = max((len(request.questions) for request in checked), default=1)
        results: list[Any] = [None] * len(checked)
        decisions = self._route_each([request.given for request in checked])
        first = list(itertools.islice(decisions, _ROUTED_AT_ONCE))
        # The model that most of the first requests need runs while the rest are being routed.
        counts = collections.Counter(decision.model for decision in first)
        lead = next((name for name, _ in counts.most_common() if name in self.loaded), None)
        waiting: dict[str, list[CheckedRequest]] = {name: [] for name in self.loaded}

        def for_the_lead() -> Iterator[CheckedRequest]:
            """Yield its requests, and set the others aside."""
            for request, chosen in zip(checked, itertools.chain(first, decisions), strict=True):
                place, state, questions, given, lang = request
                if min_confidence is not None:
                    given = {"min_confidence": min_confidence, **given}
                routed = CheckedRequest(place, state, questions, given, lang or chosen.language)
                results[place] = chosen  # Until its result is there.
                if chosen.model == lead:
                    yield routed
                else:
                    waiting.setdefault(chosen.model, []).append(routed)

        def answer(name: str, own: Iterable[CheckedRequest]) -> None:
            drawn, again = itertools.tee(own)
            agent = self.load(name)
            answered = answer_requests(agent.engine, agent.calibration, drawn, batch_size, widest)
            for result, request in zip(answered, again, strict=True):
                results[request.place] = _routed(result, results[request.place])

        if lead:
            answer(lead, for_the_lead())
        else:
            list(for_the_lead())
        for name, own in waiting.items():  # Those that are loaded go first, and are not dropped.
            if own:
                answer(name, own)
        return results

    predict_requests = predict_many = predict_batch

    @explains_absent
    def predict_stream(
        self, states: Iterable[object], questions: Questions, **settings: Any
    ) -> Iterator[Result]:
        """Ask the same questions about each state, in bounded memory.

        Args:
            states: An iterable of states.
            questions, settings: As for `predict`, with `text_column` as for `Agent.predict_batch`.

        Returns:
            An iterator of results, in order.

        Raises:
            LayaError: As `predict` does. A bad state raises after the results before it.
        """
        states = given_states(states, settings.pop("text_column", None), questions)
        batch_size = settings.pop("batch_size", None)
        require_settings(settings)
        given, checked = itertools.tee(states)

        def requests() -> Iterator[Request]:
            for state, _ in zip(given, parse_states(checked), strict=True):
                yield {"state": state, "questions": questions, **settings}

        def answered(good: Iterator[Request]) -> Iterator[Result]:
            for portion in blocks_of(good, _STREAMED_AT_ONCE):
                yield from self.predict_batch(portion, batch_size)

        return until_failure(answered, requests())

    def predict_frame(
        self,
        texts: object,
        questions: Questions,
        *,
        text_column: TextColumns = None,
        probabilities: bool = False,
        **settings: Any,
    ) -> Any:
        """Answer the same questions about each text, each with its own model, as one table.

        Args:
            texts, questions, text_column, probabilities: As for `Agent.predict_frame`.
            settings: As for `predict`.

        Returns:
            What `Agent.predict_frame` returns.

        Raises:
            LayaError: As `Agent.predict_frame` and `predict` do.
        """
        require_settings(settings)
        states = list(frame_states(texts, text_column, questions))
        count = sum(1 for _ in check_states(states))  # A bad one is refused before any runs.
        # With no texts, a blank one shows which columns there are.
        requests = (
            {"state": state, "questions": questions, **settings} for state in states or [""]
        )
        batches = map(self.predict_batch, blocks_of(requests, _STREAMED_AT_ONCE))
        results = tracked(itertools.chain.from_iterable(batches), "answering", "texts", count)
        return answers_frame(
            results, texts, count, probabilities, self._cache.may_give_guarantees()
        )

    @explains_absent
    def predict_long(
        self,
        state: object,
        questions: Questions,
        model: str | None = None,
        task: str | None = None,
        lang: str | None = None,
        lang_guess: LanguageHint = None,
        **scan: Any,
    ) -> Result:
        """Read a state of any length with the model that `route` chooses.

        Args:
            state, questions, model, task, lang, lang_guess: As for `route`.
            scan: The other arguments of `Agent.predict_long`.

        Returns:
            That agent's `Result`, with the decision under `routing`.

        Raises:
            LayaError: As `route` and `Agent.predict_long` do.
        """
        chosen = self.route(state, questions, model, task, lang, lang_guess)
        agent = self.load(chosen.model)
        return _routed(
            agent.predict_long(state, questions, lang=lang or chosen.language, **scan), chosen
        )

    def explain(
        self,
        state: object,
        questions: Questions,
        model: str | None = None,
        task: str | None = None,
        lang: str | None = None,
        lang_guess: LanguageHint = None,
        **settings: Any,
    ) -> Explanation:
        """Explain the answers of the model that `route` chooses for the whole state.

        Args:
            state, questions, model, task, lang, lang_guess: As for `route`.
            settings: The other arguments of `Agent.explain`.

        Returns:
            That agent's `Explanation`, whose `result` has the decision under `routing`.

        Raises:
            LayaError: As `route` and `Agent.explain` do.
        """
        chosen = self.route(state, questions, model, task, lang, lang_guess)
        agent = self.load(chosen.model)
        explanation = agent.explain(state, questions, lang or chosen.language, **settings)
        _routed(explanation.result, chosen)
        return explanation

    def decide(
        self,
        state: object,
        schema: object = None,
        *,
        questions: Questions | None = None,
        return_details: bool = False,
        **settings: Any,
    ) -> Any:
        """Fill in a flat schema from a state.

        Args:
            state, schema, questions, return_details, settings: As for `laya_jax.decide`.

        Returns:
            A dict of each field's value, or a `DecisionResult`.
        """
        return schemas.decide(
            self, state, schema, questions=questions, return_details=return_details, **settings
        )

    def decide_batch(
        self,
        states: Iterable[object],
        schema: object = None,
        *,
        questions: Questions | None = None,
        return_details: bool = False,
        **settings: Any,
    ) -> list[Any]:
        """Fill in a flat schema from each state, in one pass.

        Args:
            states, schema, questions, return_details, settings: As for `laya_jax.decide_batch`.
        """
        return schemas.decide_batch(
            self, states, schema, questions=questions, return_details=return_details, **settings
        )

    def embed(
        self,
        texts: Sequence[str],
        max_length: int = 512,
        *,
        layer: Layers = None,
        pooling: Pooling = "mean",
    ) -> NDArray[np.float32]:
        """Embed texts with the default checkpoint, so that all vectors are comparable.

        Args:
            texts, max_length, layer, pooling: As for `Agent.embed`.

        Returns:
            A float32 array [texts, width], or for several layers [texts, layers, width].
        """
        return self.load(self.default).embed(texts, max_length, layer=layer, pooling=pooling)

    def resolve(self, name: object) -> str:
        """Find a model's own name.

        Args:
            name: Its name or any alias, in any case.

        Returns:
            The name under which it is registered.

        Raises:
            ArgumentError: If there is no such model.
        """
        return self._cache.resolve(name)

    def register(self, name: str, source: ModelSource | Agent) -> str:
        """Add a model, or replace the one of that name.

        Args:
            name: Its name.
            source: A folder, a hub id, (hub id, subfolder), or an agent.

        Returns:
            The name under which it is registered.

        Raises:
            ArgumentError: If the source is none of those.
        """
        return self._cache.register(name, source)

    def attach(self, name: str, agent: Agent) -> Agent:
        """Use an agent that is already loaded. It does not count toward `max_loaded`.

        Args:
            name: The name to give it.
            agent: The agent.

        Returns:
            The same agent.
        """
        self.register(name, agent)
        return agent

    def load(self, name: str) -> Agent:
        """Get a model's agent, loading it if need be.

        Args:
            name: The model's name.

        Returns:
            The agent.

        Raises:
            LayaError: If there is no such model, or as `laya_jax.load` does.
        """
        return self._cache.load(self.resolve(name))

    def preload(self, names: Iterable[str] | None = None) -> Self:
        """Load models now, raising `max_loaded` to hold them.

        Args:
            names: The models. By default, all.

        Returns:
            This router.

        Raises:
            LayaError: As `load` does.
        """
        keys = dict.fromkeys(map(self.resolve, self.models if names is None else names))
        self._cache.capacity = max(self.max_loaded, len({*keys, *self.loaded}))
        for key in keys:
            self.load(key)
        return self

    def unload(self, name: str | None = None) -> None:
        """Free a model's weights. It is loaded again when it is next needed.

        Args:
            name: The model. By default, all.

        Raises:
            ArgumentError: If there is no such model.
        """
        self._cache.unload(name and self.resolve(name))

    @property
    def models(self) -> dict[str, ModelSource]:
        """Each model's source, by its name."""
        return dict(self._cache.sources)

    @property
    def max_loaded(self) -> int:
        """How many models are kept loaded, at most."""
        return self._cache.capacity

    @property
    def loaded(self) -> list[str]:
        """The names of the models that are loaded, least recently used first."""
        return list(self._cache.loaded())

    @property
    def loaded_revisions(self) -> dict[str, str | None]:
        """Each loaded model's hub commit, or None for a folder."""
        return {name: agent.revision for name, agent in self._cache.loaded().items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.unload()

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _cache=copy.copy(self._cache))
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __repr__(self) -> str:
        return f"Router(loaded={self.loaded}, max_loaded={self.max_loaded})"

    if not TYPE_CHECKING:
        __getattr__ = absent_attribute

    def _route_by_hints(
        self,
        state: object,
        questions: Questions | None,
        model: str | None,
        task: str | None,
        lang: str | None,
        lang_guess: LanguageHint,
    ) -> RouteDecision | None:
        """Return the decision, unless it is left to the language that is detected."""
        if not (type(questions) is dict or isinstance(questions, Mapping | None)):
            parse_questions(questions)
        if task is not None:  # A model overrules it, but a misspelt one is still an error.
            self.resolve(task)
        for argument, name in (("model", model), ("task", task)):
            if name is not None:
                return self._decision(self.resolve(name), f"explicit {argument}={name!r}")
        workflow = workflow_of(questions or ())
        if workflow and self.auto_task_detection:
            return self._decision(TYPED, f"the question ids are those of {workflow}", workflow)
        hints = ("lang", lang), ("lang_guess", lang_guess), ("lang_guess", self.lang_guess)
        for argument, hint in hints:
            if hint is not None and (named := model_for_hint(argument, hint, state)):
                return self._decision(*named, workflow)
        return None

    def _route_by(self, found: Detection, questions: Questions | None) -> RouteDecision:
        workflow = workflow_of(questions or ())
        return self._decision(*model_for_detection(found, self.default), workflow, found)

    def _route_each(self, requests: Sequence[Request]) -> Iterator[RouteDecision]:
        """Languages are detected for many requests at once, as their decisions are drawn."""
        for start in range(0, len(requests), _ROUTED_AT_ONCE):
            block, hinted = requests[start : start + _ROUTED_AT_ONCE], []
            for index, request in enumerate(block, start):
                try:
                    hinted.append(self._route_by_hints(*map(request.get, _ROUTE_KEYS)))
                except LayaError as error:
                    error.location = location_of(index)
                    raise
            pairs = list(zip(block, hinted, strict=True))
            undecided = [request["state"] for request, known in pairs if not known]
            found = iter(detect_languages(undecided))
            for request, known in pairs:
                yield known or self._route_by(next(found), request["questions"])

    def _decision(
        self, key: str, reason: str, workflow: str | None = None, detection: Detection | None = None
    ) -> RouteDecision:
        repo = self._cache.descriptions[key]
        return RouteDecision(
            model=key, repo=repo, reason=reason, detection=detection, workflow=workflow
        )


def by_model(
    router: Router,
    work: Sequence[tuple[str, Item]],
    answer: Callable[[Agent, list[Item]], Iterable[Made]],
) -> list[Made]:
    """`answer` each named model's items together, and return what it makes in the items' order.

    Models that are loaded go first, so that none is dropped and loaded again.
    """
    groups: dict[str, list[int]] = {name: [] for name in router.loaded}
    for index, (name, _) in enumerate(work):
        groups.setdefault(name, []).append(index)
    made: dict[int, Made] = {}
    for name, indices in groups.items():
        if items := [work[index][1] for index in indices]:
            made.update(zip(indices, answer(router.load(name), items), strict=True))
    return [made[index] for index in range(len(work))]


def _routed(result: Result, chosen: RouteDecision) -> Result:
    result["routing"] = dict(chosen)
    return result
