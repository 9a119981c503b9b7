"""Rows: one for each state and question, `prompt state SEP`."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from laya_jax._util.lru import LRU, by_value
from laya_jax.errors import brief, warn
from laya_jax.prompt.prompts import (
    Budget,
    HeadMaxLen,
    Ids,
    OptionLayout,
    Prompt,
    budget_for,
    build_prompt,
)
from laya_jax.prompt.questions import CACHED_REQUESTS, Question, parse_questions
from laya_jax.prompt.states import State
from laya_jax.prompt.tokenizer import PIECE_CHARS, Tokenizer

Paired = TypeVar("Paired")

CACHED_PROMPTS = 512
_CHUNK_STATES = 128


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Row:
    prompt: Prompt
    tail: Ids  # What fits of the state, then SEP. Empty if the prompt fills the row.
    state_tokens: int  # The state's length before cutting.

    def __len__(self) -> int:
        return len(self.prompt.tokens) + len(self.tail)

    @property
    def tokens(self) -> Ids:
        return np.concatenate([self.prompt.tokens, self.tail])

    @property
    def dropped(self) -> int:
        """How many of the state's tokens the model does not see."""
        return self.state_tokens - max(0, len(self.tail) - 1)


class RowLogits(NamedTuple):
    """A row with its untempered logits, in its question's declared option order."""

    row: Row
    logits: list[float]
    action_logits: list[float]


class PreparedQuestions(NamedTuple):
    questions: tuple[Question, ...]
    prompts: tuple[Prompt, ...]
    rules: Sequence[Any] = ()  # For a request that is to be decoded: each question's calibration.


class RowBuilder:
    """Tokenises for one checkpoint, remembering the questions that it met most recently."""

    def __init__(
        self, tokenizer: Tokenizer, layout: OptionLayout, budget: Budget | None = None
    ) -> None:
        self.tokenizer, self.layout, self.budget = tokenizer, layout, budget or Budget()
        self._prompts: LRU[bytes, Prompt] = LRU(CACHED_PROMPTS)
        self._prepared: LRU[bytes, PreparedQuestions] = LRU(CACHED_REQUESTS)

    def prepare(
        self, questions: object, max_len: int | None = None, head_max_len: HeadMaxLen = None
    ) -> PreparedQuestions:
        """Check and tokenise questions as the caller gave them."""
        return by_value(
            self._prepared,
            (questions, max_len, head_max_len),
            lambda: self.tokenise(parse_questions(questions), max_len, head_max_len),
        )

    def tokenise(
        self, questions: tuple[Question, ...], max_len: int | None, head_max_len: HeadMaxLen
    ) -> PreparedQuestions:
        budget = budget_for(questions, self.tokenizer, self.budget, max_len, head_max_len)
        return PreparedQuestions(questions, tuple(self.prompt(it, budget) for it in questions))

    def prompt(self, question: Question, budget: Budget) -> Prompt:
        """Tokenise a question. The first time, warn about its misspelt keys and its cuts."""
        # A digest keeps the cache small however long the questions are.
        key = hashlib.blake2b(repr((question, budget)).encode()).digest()
        prompt = self._prompts.get(key)
        if prompt is None:
            prompt = build_prompt(question, self.tokenizer, budget, self.layout)
            if notes := question.warnings + prompt.truncations:
                warn(f"question {brief(question.id)}: {'; '.join(notes)}")
            self._prompts.put(key, prompt)
        return prompt

    def rows(self, work: Iterable[tuple[State, Sequence[Prompt]]]) -> Iterator[Row]:
        """Each state's rows in turn. States are drawn and tokenised a few at a time."""
        for chunk in _chunks(work):
            short = [state.text for state, _ in chunk if len(state.text) <= PIECE_CHARS]
            encoded = iter(self.tokenizer.encode(short))
            for state, prompts in chunk:
                if len(state.text) <= PIECE_CHARS:
                    ids = next(encoded)
                    count = len(ids)
                else:
                    keep = max((prompt.room for prompt in prompts), default=0) + 1
                    ids, count = self.tokenizer.encode_end(state.text, keep, last=state.keeps_end)
                for prompt in prompts:
                    if state.is_other_conversation and count >= prompt.room:
                        warn(
                            "a state that looks like a conversation is too long and loses its end, "
                            "where the newest turns are; pass the turns as a list, which keeps its "
                            "end, or raise max_len"
                        )
                    yield Row(prompt, self._tail(ids, prompt.room, state.keeps_end), count)

    def _tail(self, ids: list[int], room: int, keeps_end: bool) -> Ids:
        if room == 0:
            return np.empty(0, np.int32)
        kept = ids[max(0, len(ids) - (room - 1)) :] if keeps_end else ids[: room - 1]
        return np.array([*kept, self.tokenizer.sep_id], np.int32)


def _chunks(work: Iterable[tuple[State, Paired]]) -> Iterator[list[tuple[State, Paired]]]:
    chunk: list[tuple[State, Paired]] = []
    characters = 0
    for state, paired in work:
        chunk.append((state, paired))
        characters += len(state.text)
        if len(chunk) == _CHUNK_STATES or characters > 4 * PIECE_CHARS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
