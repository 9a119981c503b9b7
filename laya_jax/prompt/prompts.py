"""The question's part of a row, `CLS instructions SEP (MASK option)... SEP`, cut to its budget."""

import bisect
import dataclasses
import itertools
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from laya_jax.errors import ArgumentError, QuestionError, brief
from laya_jax.prompt.questions import QUESTION_TYPES, Question
from laya_jax.prompt.tokenizer import Piece, Tokenizer

OptionLayout = Literal["sequential", "parallel"]
HeadMaxLen = int | Literal["auto"] | None
Ids = NDArray[np.int32]

MAX_LEN = 8192
_OPTION_TOKENS = 48  # Per option, not counting its marker.
_INSTRUCTION_RESERVE = 16  # Options are cut when they would leave the instructions less.
_MIN_OPTION_TOKENS = 4
_SEPARATORS, _MIN_STATE_ROOM = 4, 64
_MIN_INSTRUCTION_TOKENS = 8


@dataclasses.dataclass(frozen=True, slots=True)
class Budget:
    """Tokens allowed to a whole row, and to its instructions and options."""

    max_len: int = 512
    head_max_len: int = 192

    def __post_init__(self) -> None:
        if not _is_count(self.max_len) or not 1 <= self.max_len <= MAX_LEN:
            raise ArgumentError(
                f"max_len must be an integer from 1 to {MAX_LEN}, not {brief(self.max_len)}"
            )
        if not _is_count(self.head_max_len):
            raise ArgumentError(
                f"head_max_len must be a non-negative integer, not {brief(self.head_max_len)}"
            )

    @property
    def beside_question(self) -> int:
        """The tokens that a wider budget should leave to the state and the separators."""
        return _SEPARATORS + max(_MIN_STATE_ROOM, self.max_len - self.head_max_len)

    def override(self, max_len: int | None, head_max_len: int | None) -> "Budget":
        if max_len is None and head_max_len is None:
            return self
        return Budget(
            self.max_len if max_len is None else max_len,
            self.head_max_len if head_max_len is None else head_max_len,
        )


@dataclasses.dataclass(slots=True, eq=False)  # Freezing it would slow the making of each.
class Prompt:
    """A tokenised question, shared by the rows of every state that it is asked about."""

    type_id: int
    tokens: Ids
    # [4, tokens]: each token's position; 1 if it is an option's MASK; its option, counted from 1 in
    # the order shown; and the question's type.
    fields: Ids
    following: Ids  # [4, room]: the same for the tokens that may follow.
    closing: Ids  # The SEP after the state, unless there is no room for it.
    shown_at: tuple[int, ...]  # Where each option is shown, in declared order.
    room: int  # Tokens left for the state and the closing SEP.
    distinct_options: int
    tokens_per_option: int | None  # Set if the budget shortened the options.
    truncations: tuple[str, ...]  # What the budget cut, in words.


# The fields of tokens that are in no option, for each type of question.
_PLAIN_FIELDS = np.zeros((len(QUESTION_TYPES), 4, 2 * MAX_LEN), np.int32)
_PLAIN_FIELDS[:, 0] = np.arange(2 * MAX_LEN)
_PLAIN_FIELDS[:, 3] = np.arange(len(QUESTION_TYPES))[:, None]
_NO_IDS = np.empty(0, np.int32)
# For a text that is read alone.
NO_PROMPT = Prompt(
    0, _NO_IDS, _PLAIN_FIELDS[0, :, :0], _PLAIN_FIELDS[0], _NO_IDS, (), MAX_LEN, 0, None, ()
)


def require_budgets(max_len: int | None, head_max_len: Any) -> None:
    """Check a caller's two budgets before there is a model to apply them to."""
    Budget().override(max_len, None if _is_auto(head_max_len) else head_max_len)


def budget_for(
    questions: Sequence[Question],
    tokenizer: Tokenizer,
    usual: Budget,
    max_len: int | None,
    head_max_len: Any,
) -> Budget:
    """The usual budget with a caller's overrides. Only "auto" reads the questions."""
    if _is_auto(head_max_len):
        return _widened(usual, questions, tokenizer).override(max_len, None)
    return usual.override(max_len, head_max_len)


def _is_auto(head_max_len: object) -> bool:
    return isinstance(head_max_len, str) and head_max_len == "auto"


def _widened(budget: Budget, questions: Sequence[Question], tokenizer: Tokenizer) -> Budget:
    """The least budget, within the limit, that cuts no question and leaves the state its room."""
    needed = max((_needed(*_pieces(question, tokenizer)) for question in questions), default=0)
    if needed <= budget.head_max_len:
        return budget
    max_len = min(MAX_LEN, needed + budget.beside_question)
    return Budget(max_len, min(needed, max_len - _SEPARATORS - _MIN_STATE_ROOM))


def wording_of(question: Question) -> list[str]:
    """Return the texts that the model reads: the instructions, and then the options as shown."""
    options = [f" {question.options[index]}" for index in question.order]
    return [f"{question.type} question: {question.instructions}", *options]


def _pieces(question: Question, tokenizer: Tokenizer) -> tuple[Piece, list[Piece]]:
    instructions, *texts = tokenizer.encode_recurring(wording_of(question))
    return instructions, texts


def _needed(instructions: Piece, texts: list[Piece]) -> int:
    options = sum(1 + min(len(text), _OPTION_TOKENS) for text in texts)
    return options + max(_INSTRUCTION_RESERVE, len(instructions))


def build_prompt(
    question: Question, tokenizer: Tokenizer, budget: Budget, layout: OptionLayout
) -> Prompt:
    """An exam has a question for each row, so this is on the path of a batch."""
    instructions, texts = _pieces(question, tokenizer)
    options, cap = texts, None
    if max(map(len, texts)) > _OPTION_TOKENS:
        options = [text[:_OPTION_TOKENS] for text in texts]
    whole = options
    left = budget.head_max_len - len(options) - sum(map(len, options))  # Each has a marker too.
    if left < _INSTRUCTION_RESERVE:
        cap = max(_MIN_OPTION_TOKENS, (budget.head_max_len - _INSTRUCTION_RESERVE) // len(whole))
        options = [option[: cap - 1] for option in whole]
        left = budget.head_max_len - len(options) - sum(map(len, options))
    shown = instructions[: max(_MIN_INSTRUCTION_TOKENS, left)]

    tokens, markers = [tokenizer.cls_id, *shown, tokenizer.sep_id], []
    for option in options:
        markers.append(len(tokens))
        tokens.append(tokenizer.mask_id)
        tokens += option
    tokens.append(tokenizer.sep_id)
    if (fitting := bisect.bisect_left(markers, budget.max_len)) < len(markers):
        raise QuestionError(
            f"question {brief(question.id)}: only {fitting} of its {len(options)} options fit in "
            f"max_len={budget.max_len}; they need max_len={len(tokens) + 1}, and the state "
            "needs more"
        )

    distinct = len(set(options))
    truncations = []
    if len(shown) < len(instructions) or options != whole:
        truncations.append(
            _cuts(budget, instructions, len(shown), texts, cap if options != whole else None)
        )
    if whole is not texts:
        overlong = sum(len(text) > _OPTION_TOKENS for text in texts)
        truncations.append(
            f"{overlong} of its options pass the fixed limit of {_OPTION_TOKENS} tokens"
        )
    if distinct < len(options):
        truncations.append(
            f"the model sees only {distinct} different options among its {len(options)}"
        )
    if len(tokens) + 1 >= budget.max_len:
        truncations.append(
            f"max_len={budget.max_len} leaves no room for the state; it needs "
            f"max_len={len(tokens) + 1} plus the state's tokens"
        )

    type_id, ids = QUESTION_TYPES.index(question.type), np.array(tokens, np.int32)
    fields = _PLAIN_FIELDS[type_id, :, : min(len(ids), budget.max_len)].copy()
    for number, (start, stop) in enumerate(itertools.pairwise([*markers, len(ids) - 1]), start=1):
        fields[1, start], fields[2, start:stop] = 1, number
    if layout == "parallel":
        fields[0] = _parallel_positions(markers[0], [1 + len(option) for option in options])[
            : budget.max_len
        ]
    room, resume = max(0, budget.max_len - len(tokens)), fields.item(0, -1) + 1
    return Prompt(
        type_id=type_id,
        tokens=ids[: budget.max_len],
        fields=fields,
        following=_PLAIN_FIELDS[type_id, :, resume : resume + room],
        closing=ids[-1:] if room else _NO_IDS,
        shown_at=tuple(sorted(question.order, key=question.order.__getitem__)),
        room=room,
        distinct_options=distinct,
        tokens_per_option=cap,
        truncations=tuple(truncations),
    )


def _cuts(
    budget: Budget, instructions: Piece, shown: int, texts: list[Piece], cap: int | None
) -> str:
    """Say what `head_max_len` cut, and what budget would cut nothing."""
    cuts = []
    if shown < len(instructions):
        cuts.append(f"its instructions from {len(instructions)} tokens to {shown}")
    if cap:
        cuts.append(f"its options to {cap - 1} tokens each")
    needed = _needed(instructions, texts)
    wider = min(MAX_LEN, needed + budget.beside_question)
    return (
        f"head_max_len={budget.head_max_len} cuts {' and '.join(cuts)}; "
        f"head_max_len={needed} would fit, with max_len={wider}"
    )


def _parallel_positions(opening: int, lengths: list[int]) -> list[int]:
    """Every option starts at the same position."""
    restarts = [opening + offset for length in lengths for offset in range(length)]
    return [*range(opening), *restarts, opening + max(lengths)]


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0
