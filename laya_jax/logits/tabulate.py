"""Gathering rows into a table as they leave the model."""

import array
from collections.abc import Iterable, Sequence

import numpy as np

from laya_jax.logits.column import Column
from laya_jax.logits.origin import QuestionKey, Source, Wording, digest_of
from laya_jax.logits.table import Logits
from laya_jax.prompt.rows import PreparedQuestions, RowLogits
from laya_jax.prompt.states import State


def tabulate(
    work: Iterable[tuple[State, PreparedQuestions, Sequence[RowLogits]]], source: Source
) -> Logits:
    """An unlabelled table. Token ids are dropped as they come, so memory holds little else."""
    texts, sizes, questions, cuts, truncated = [], [], [], [], []
    logits, actions = array.array("f"), array.array("f")
    for state, prepared, rows in work:
        texts.append(state.text)
        sizes.append(len(rows))
        for question, output in zip(prepared.questions, rows, strict=False):
            questions.append(question)
            cuts.append(output.row.prompt.truncations)
            truncated.append(output.row.dropped > 0)
            logits.extend(output.logits)
            actions.extend(output.action_logits)

    keys, count = Column.of_objects(questions, QuestionKey.of), len(questions)
    widths = keys.array(lambda key: len(key.options), np.intp)
    values = np.full((count, widths.max(initial=0)), -np.inf, np.float32)
    values[np.arange(values.shape[1]) < widths[:, None]] = logits
    state_index = np.repeat(np.arange(len(sizes)), np.array(sizes, np.intp))
    return Logits(
        values=values,
        targets=np.zeros_like(values),
        action=np.array(actions, np.float32).reshape(count, -1 if count else 0),
        state_index=state_index,
        state_digest=np.fromiter(map(digest_of, texts), np.uint64)[state_index],
        truncated=np.array(truncated, np.bool_),
        flips=np.full(count, np.nan, np.float32),
        questions=keys,
        cuts=Column.of(cuts),
        languages=Column.filled(None, count),
        tags=Column.filled((), count),
        sources=Column.filled(source, count),
        wordings=Column.of_objects(questions, Wording.of),
        texts=np.array(texts, object)[state_index],
    )
