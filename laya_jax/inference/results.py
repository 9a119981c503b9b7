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
    type: Literal["choice"]
    choice: Label
    probabilities: dict[Label, float]


class ScoreAnswer(_Judged):
    type: Literal["score"]
    score: float
    legend: dict[str, str]
    probabilities: dict[str, float]


class NoulAnswer(_Judged):
    type: Literal["noul"]
    noul: float


Answer = ChoiceAnswer | ScoreAnswer | NoulAnswer


class CollapsedOptions(TypedDict):
    total: int
    distinct: int
    tokens_per_option: int | None


class Usage(TypedDict):
    input_tokens: int
    output_tokens: int
    # The rest are absent when there are no questions, and `options` unless some became identical.
    state_tokens: NotRequired[int]
    state_tokens_dropped: NotRequired[int]
    truncated: NotRequired[bool]
    truncated_questions: NotRequired[list[QuestionId]]
    options: NotRequired[dict[QuestionId, CollapsedOptions]]
    windows: NotRequired[int]  # From `predict_long`.


class Result(TypedDict):
    model: str
    answers: dict[QuestionId, Answer]
    usage: Usage
    routing: NotRequired[dict[str, Any]]  # From a router.
    shortlist: NotRequired[dict[QuestionId, dict[str, Any]]]
    tournament: NotRequired[dict[QuestionId, dict[str, Any]]]
