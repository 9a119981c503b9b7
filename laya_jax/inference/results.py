"""The shapes of the plain dicts that predictions return, for editors and type checkers."""

from typing import Any, Literal, NotRequired, TypedDict

from laya_jax.prompt.questions import Label, QuestionId


class Action(TypedDict):
    act_probability: float


class Window(TypedDict):
    index: int
    token_start: int
    token_end: int
    count: int


class _Judged(TypedDict):
    confidence: float
    answer_confidence: float
    action: Action
    window: NotRequired[Window]  # From `predict_long`, if the state took several.
    prediction_set: NotRequired[list[Label]]  # If the calibration has one. Most probable first.
    # The rest appear only when `min_confidence` is given, or the calibration has thresholds.
    low_confidence: NotRequired[bool]
    abstention: NotRequired[Literal["passed", "abstained"]]
    abstention_threshold: NotRequired[float]


class ChoiceAnswer(_Judged):
    """The answer to a choice question: a plain dict.

    Attributes:
        type: "choice".
        choice: The most probable label.
        probabilities: Each label's probability.
        confidence: One less the normalised entropy.
        answer_confidence: The highest probability, or what a calibration maps that to.
        action: The action head's `act_probability`.
        window: From `predict_long`, the window that gave the answer.
        prediction_set: If the calibration has sets, their labels, most probable first.
        abstention: If there is a threshold, "passed" or "abstained".
        abstention_threshold: That threshold.
        low_confidence: Present and true if the answer is under it.
    """

    type: Literal["choice"]
    choice: Label
    probabilities: dict[Label, float]


class ScoreAnswer(_Judged):
    """The answer to a score question. Its other keys are those of `ChoiceAnswer`.

    Attributes:
        type: "score".
        score: The expected level, counted from 0.
        legend: Each level's text, by its number.
        probabilities: Each level's probability, by its number.
    """

    type: Literal["score"]
    score: float
    legend: dict[str, str]
    probabilities: dict[str, float]


class NoulAnswer(_Judged):
    """The answer to a yes-or-no question. Its other keys are those of `ChoiceAnswer`.

    Attributes:
        type: "noul".
        noul: The probability of true.
        confidence: The greater of the two probabilities.
    """

    type: Literal["noul"]
    noul: float


Answer = ChoiceAnswer | ScoreAnswer | NoulAnswer


class CollapsedOptions(TypedDict):
    total: int
    distinct: int
    tokens_per_option: int | None


class Usage(TypedDict):
    """The tokens of one request: a plain dict. With no questions, it has only the first two keys.

    Attributes:
        input_tokens: The tokens in all its rows.
        output_tokens: Always 0.
        state_tokens: The state's length before any cut.
        state_tokens_dropped: The most of those that any question's row lost.
        truncated: Whether any did.
        truncated_questions: The ids of those questions.
        options: The questions whose options the budget made identical, if there are any.
        windows: From `predict_long`, the number of windows.
    """

    input_tokens: int
    output_tokens: int
    # The rest are absent when there are no questions, and `options` unless some became identical.
    state_tokens: NotRequired[int]
    state_tokens_dropped: NotRequired[int]
    truncated: NotRequired[bool]
    truncated_questions: NotRequired[list[QuestionId]]
    options: NotRequired[dict[QuestionId, CollapsedOptions]]
    windows: NotRequired[int]


class Result(TypedDict):
    """What a prediction returns: a plain dict.

    Attributes:
        model: Always "laya-rl-agent", as upstream has it.
        answers: Each question's answer, by its id.
        usage: The tokens that were read and cut.
        routing: From a router, its `RouteDecision`.
        shortlist: From a shortlist, each choice's surviving labels and their scores.
        tournament: From a tournament, each choice's surviving labels and its rounds.
    """

    model: str
    answers: dict[QuestionId, Answer]
    usage: Usage
    routing: NotRequired[dict[str, Any]]
    shortlist: NotRequired[dict[QuestionId, dict[str, Any]]]
    tournament: NotRequired[dict[QuestionId, dict[str, Any]]]
