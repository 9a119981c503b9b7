"""The logits of one row as they leave the model, and gathering them into a table."""

import array
import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from laya_jax.logits.column import Column
from laya_jax.logits.origin import QuestionKey, Source, Wording, digest_of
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
    digests, sizes, questions, cuts, truncated = [], [], [], [], []
    logits, actions = array.array("f"), array.array("f")
    for state, rows in states:
        digests.append(digest_of(state.text))
        sizes.append(len(rows))
        for scored in rows:
            questions.append(scored.question)
            cuts.append(scored.row.prompt.truncations)
            truncated.append(scored.row.dropped > 0)
            logits.extend(scored.logits)
            actions.extend(scored.action_logits)

    keys, count = Column.of_objects(questions, key_of), len(questions)
    widths = keys.array(lambda key: len(key.options), np.intp)
    values = np.full((count, widths.max(initial=0)), -np.inf, np.float32)
    values[np.arange(values.shape[1]) < widths[:, None]] = logits
    state_index = np.repeat(np.arange(len(sizes)), np.array(sizes, np.intp))
    return Logits(
        values=values,
        targets=np.zeros_like(values),
        action=np.array(actions, np.float32).reshape(count, -1 if count else 0),
        state_index=state_index,
        state_digest=np.array(digests, np.uint64)[state_index],
        truncated=np.array(truncated, np.bool_),
        flips=np.full(count, np.nan, np.float32),
        questions=keys,
        cuts=Column.of(cuts),
        languages=Column.filled(None, count),
        tags=Column.filled((), count),
        sources=Column.filled(source, count),
        wordings=Column.of_objects(questions, Wording.of),
    )
