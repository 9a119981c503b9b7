"""The logits of one row as they leave the model, and gathering them into a table."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from laya_jax.logits.column import Column
from laya_jax.logits.origin import QuestionKey, Source, digest_of
from laya_jax.logits.table import Logits
from laya_jax.prompt.questions import Question
from laya_jax.prompt.rows import Row
from laya_jax.prompt.states import State


@dataclasses.dataclass(frozen=True, slots=True)
class Scored:
    """A row with its untempered logits, in the question's declared option order."""

    question: Question
    row: Row
    logits: list[float]
    action_logits: list[float]


def key_of(question: Question) -> QuestionKey:
    return QuestionKey(question.id, question.type, question.labels)


def tabulate(states: Iterable[tuple[State, Sequence[Scored]]], source: Source) -> Logits:
    """An unlabelled table. Token ids are dropped as they come, so memory holds little else."""
    entries: list[tuple[Any, ...]] = []
    for index, (state, rows) in enumerate(states):
        digest = digest_of(state.text)
        entries += [
            (
                *(index, digest, key_of(scored.question), scored.row.prompt.losses),
                *(scored.row.dropped > 0, scored.logits, scored.action_logits),
            )
            for scored in rows
        ]
    indices, digests, keys, cuts, truncated, logits, actions = (
        zip(*entries, strict=True) if entries else [()] * 7
    )
    count = len(entries)
    values = np.full((count, max(map(len, logits), default=0)), -np.inf, np.float32)
    for target, row in zip(values, logits, strict=True):
        target[: len(row)] = row
    return Logits(
        values=values,
        targets=np.zeros_like(values),
        action=np.array(actions, np.float32).reshape(count, -1 if count else 0),
        state_index=np.array(indices, np.int64),
        state_digest=np.array(digests, np.uint64),
        truncated=np.array(truncated, np.bool_),
        flips=np.full(count, np.nan, np.float32),
        questions=Column.of(keys),
        cuts=Column.of(cuts),
        languages=Column.filled(None, count),
        tags=Column.filled((), count),
        sources=Column.filled(source, count),
    )
