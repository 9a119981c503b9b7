"""A call's work in chunks of about a step each, tokenised ahead of need."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laya_jax._util.pools import begin_in
from laya_jax.prompt.rows import PreparedQuestions, RowBuilder, Rows, join
from laya_jax.prompt.states import CheckedState
from laya_jax.prompt.tokenizer import BATCH_CHARS

Work = Iterable[tuple[CheckedState, PreparedQuestions]]
_Untokenised = tuple[list[CheckedState], list[PreparedQuestions]]

_MAX_STATES, _FIRST_TOKENS = 512, 4096
_CHARS_PER_TOKEN = 6  # More than most text has, so that the first chunk usually fills a step.


class Chunk(NamedTuple):
    """Some states, each with its questions, and a row for each pair, states outermost."""

    states: list[CheckedState]
    prepared: list[PreparedQuestions]
    rows: Rows


class Outputs(NamedTuple):
    """The untempered logits of a chunk's rows."""

    logits: NDArray[np.float32]  # Row after row, each in declared option order.
    vectors: NDArray[np.float32]  # [N, width]: each row's action logits, or its embedding.

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.logits).all() and np.isfinite(self.vectors).all())

    @staticmethod
    def empty() -> "Outputs":
        return Outputs(np.empty(0, np.float32), np.empty((0, 0), np.float32))

    def padded(self, option_counts: Sequence[int]) -> NDArray[np.float32]:
        """The logits as [N, K], with -inf beyond each row's options."""
        is_option = np.greater.outer(option_counts, np.arange(max(option_counts, default=0)))
        padded = np.full(is_option.shape, -np.inf, np.float32)
        padded[is_option] = self.logits
        return padded


def tokenised(
    builder: RowBuilder, work: Work, step_tokens: int, cut_every: int | None = None
) -> Iterator[Chunk]:
    """The work is drawn on the caller's thread. If there is much, another thread tokenises it."""
    parts = _split(work, step_tokens, cut_every)
    # The device is waiting for the first chunk, so nothing more is drawn until it has that.
    for states, prepared in itertools.islice(parts, 1):
        yield Chunk(states, prepared, builder.rows(states, [asked.prompts for asked in prepared]))
    if second := next(parts, None):
        yield from _tokenised_ahead(builder, itertools.chain([second], parts))


def first_chunk_tokens(step_tokens: int) -> int:
    """The device is idle until the first chunk is tokenised, so that one is small."""
    return min(step_tokens, _FIRST_TOKENS)


def _split(work: Work, step_tokens: int, cut_every: int | None) -> Iterator[_Untokenised]:
    states: list[CheckedState] = []
    questions: list[PreparedQuestions] = []
    tokens = characters = 0
    previous, most = None, first_chunk_tokens(step_tokens)
    for drawn, (state, prepared) in enumerate(work, start=1):
        if prepared is not previous:
            previous, rows = prepared, len(prepared.prompts)
            asked = sum([len(prompt.tokens) for prompt in prepared.prompts])
            room = prepared.prompts[0].room if rows else 0
        size = len(state if isinstance(state, str) else state.text)
        states.append(state)
        questions.append(prepared)
        characters += size
        tokens += asked + rows * min(size // _CHARS_PER_TOKEN, room)
        is_full = tokens > most or characters > BATCH_CHARS or len(states) == _MAX_STATES
        if is_full or (cut_every and drawn % cut_every == 0):
            yield states, questions
            states, questions, tokens, characters, most = [], [], 0, 0, step_tokens
    if states:
        yield states, questions


def _tokenised_ahead(builder: RowBuilder, parts: Iterator[_Untokenised]) -> Iterator[Chunk]:
    pool = ThreadPoolExecutor(1, "laya-jax-tokenizer")

    def start(part: _Untokenised) -> Callable[[], Chunk]:
        states, prepared = part
        prompts = [asked.prompts for asked in prepared]
        encoded = begin_in(pool, functools.partial(builder.encode, states, prompts))
        return lambda: Chunk(states, prepared, join(states, prompts, encoded()))

    started = map(start, parts)
    try:
        finish = next(started)
        for following in started:  # Queued before the wait, so that the helper is never idle.
            yield finish()
            finish = following
        yield finish()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
