"""Rows: one for each state and question, `prompt state SEP`, held as columns."""

import array
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laya_jax._util.cache import LRU
from laya_jax.errors import DataWarning, TruncationWarning, brief, warn
from laya_jax.prompt.prompts import (
    Budget,
    HeadMaxLen,
    Ids,
    OptionLayout,
    Prompt,
    budget_for,
    build_prompt,
    wording_of,
)
from laya_jax.prompt.questions import CACHED_REQUESTS, Question, parse_questions
from laya_jax.prompt.states import CheckedState, State, texts_of
from laya_jax.prompt.tokenizer import PIECE_CHARS, Tokenizer

QUESTIONS_AT_ONCE = 128  # The requests that are worth giving to `look_ahead` together.
_REMEMBERED_WARNINGS = 512
_NO_IDS = np.empty(0, np.int32)


@dataclasses.dataclass(slots=True, eq=False)
class Rows:
    """Each list has an entry for each row. On a few rows, lists are far quicker than arrays."""

    state_ids: Ids  # The states' tokens end to end. The rows about one state share them.
    state_starts: list[int]  # Where the tokens that the row keeps begin among those.
    prompts: list[Prompt]
    lengths: list[int]  # The prompt, the kept tokens, and SEP unless the prompt fills the row.
    option_counts: list[int]
    state_tokens: list[int]  # The state's length before cutting.
    kept: list[int]  # How many of the state's tokens the model sees.

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice) -> "Rows":
        columns: Any = (getattr(self, name)[rows] for name in _COLUMNS)
        return Rows(self.state_ids, *columns)

    @staticmethod
    def empty(state_ids: Ids = _NO_IDS) -> "Rows":
        return Rows(state_ids, [], [], [], [], [], [])

    @staticmethod
    def concatenate(parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        joined, offset = Rows.empty(np.concatenate([part.state_ids for part in parts])), 0
        for part in parts:
            joined.state_starts += [start + offset for start in part.state_starts]
            for name in _COLUMNS[1:]:
                getattr(joined, name).extend(getattr(part, name))
            offset += len(part.state_ids)
        return joined

    @property
    def truncated(self) -> NDArray[np.bool_]:
        return np.less(self.kept, self.state_tokens)


_COLUMNS = tuple(field.name for field in dataclasses.fields(Rows))[1:]


class EncodedStates(NamedTuple):
    ids: Ids  # End to end. Of a very long state, only the part that some row may keep.
    ends: list[int]  # Where each state's ids stop.
    counts: list[int]  # Each state's whole length.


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
        self._prepared: LRU[tuple[int, str], PreparedQuestions] = LRU(CACHED_REQUESTS)
        self._warned: LRU[str, bool] = LRU(_REMEMBERED_WARNINGS)

    def prepare(
        self, questions: object, max_len: int | None = None, head_max_len: HeadMaxLen = None
    ) -> PreparedQuestions:
        """Check and tokenise questions as the caller gave them."""
        return self.tokenise(parse_questions(questions), max_len, head_max_len)

    def tokenise(
        self, questions: tuple[Question, ...], max_len: int | None, head_max_len: HeadMaxLen
    ) -> PreparedQuestions:
        # Questions that are parsed again come as the same tuple, which the cache keeps alive.
        is_usual = max_len is None and head_max_len is None  # Then the slow `repr` is spared.
        key = id(questions), "" if is_usual else repr((max_len, head_max_len))
        if not (prepared := self._prepared.get(key)):
            budget = budget_for(questions, self.tokenizer, self.budget, max_len, head_max_len)
            prompts = [self.prompt(question, budget) for question in questions]
            prepared = PreparedQuestions(questions, tuple(prompts))
            self._prepared.put(key, prepared)
        return prepared

    def look_ahead(self, asked: Iterable[tuple[Question, ...]]) -> None:
        """Tokenise the wording of many questions at once, which is far quicker than one by one."""
        distinct = {id(questions): questions for questions in asked}
        if len(distinct) > 1:
            wordings = map(wording_of, itertools.chain(*distinct.values()))
            self.tokenizer.encode_recurring(list(itertools.chain(*wordings)))

    def prompt(self, question: Question, budget: Budget) -> Prompt:
        """Tokenise a question. The first time, warn about its misspelt keys and its cuts."""
        prompt = build_prompt(question, self.tokenizer, budget, self.layout)
        if notes := question.warnings + prompt.truncations:
            message = f"question {brief(question.id)}: {'; '.join(notes)}"
            if message not in self._warned:
                warn(message, TruncationWarning if prompt.truncations else DataWarning)
                self._warned.put(message, True)
        return prompt

    def rows(self, states: Sequence[CheckedState], prompts: Sequence[Sequence[Prompt]]) -> Rows:
        """A row for each of each state's own prompts, states outermost."""
        return join(states, prompts, self.encode(states, prompts))

    def encode(
        self, states: Sequence[CheckedState], prompts: Sequence[Sequence[Prompt]]
    ) -> EncodedStates:
        """The slow half of `rows`. It mostly releases the GIL, and never warns."""
        texts = texts_of(states)
        short = self.tokenizer.encode_each([text for text in texts if len(text) <= PIECE_CHARS])
        ids, ends, counts = array.array("i"), [], []
        for state, text, own in zip(states, texts, prompts, strict=True):
            if len(text) <= PIECE_CHARS:
                found = next(short)
                count = len(found)
            else:
                keep = max((prompt.room for prompt in own), default=0) + 1
                keeps_end = isinstance(state, State) and state.keeps_end
                found, count = self.tokenizer.encode_end(text, keep, last=keeps_end)
            ids.fromlist(found)
            ends.append(len(ids))
            counts.append(count)
        return EncodedStates(np.frombuffer(ids, np.int32), ends, counts)


def join(
    states: Sequence[CheckedState], prompts: Sequence[Sequence[Prompt]], encoded: EncodedStates
) -> Rows:
    """Cut each state to the room that each of its prompts leaves."""
    rows, start = Rows.empty(encoded.ids), 0
    for state, own, end, count in zip(states, prompts, encoded.ends, encoded.counts, strict=True):
        for prompt in own:
            first, kept, tail = start, count, count + 1
            if tail > prompt.room:
                kept, tail = max(0, prompt.room - 1), prompt.room
                if isinstance(state, State) and state.keeps_end:
                    first = end - kept
                elif isinstance(state, State) and state.is_other_conversation:
                    warn(
                        "a state that looks like a conversation is too long and loses its end, "
                        "where the newest turns are; pass the turns as a list, which keeps its "
                        "end, or raise max_len",
                        TruncationWarning,
                    )
            rows.state_starts.append(first)
            rows.prompts.append(prompt)
            rows.lengths.append(len(prompt.tokens) + tail)
            rows.option_counts.append(len(prompt.shown_at))
            rows.state_tokens.append(count)
            rows.kept.append(kept)
        start = end
    return rows
