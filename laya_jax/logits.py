"""The model's raw outputs: for one row, and as a table."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from laya_jax.prompt.questions import Label, Question, QuestionId, QuestionType
from laya_jax.prompt.rows import Row


@dataclasses.dataclass(frozen=True, slots=True)
class Scored:
    """A row with its untempered logits, in the question's declared option order."""

    question: Question
    row: Row
    logits: list[float]
    action_logits: list[float]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Logits:
    """Raw logits, one row for each state and question, states outermost.

    Options are in declared order whatever `option_order` says, and no temperature is applied.
    `logits[i]` is row i without its padding.
    """

    values: NDArray[np.float32]  # [N, K], padded with -inf so that a softmax ignores the padding.
    action: NDArray[np.float32]  # [N, actions]
    state_index: NDArray[np.int64]  # [N]
    truncated: NDArray[np.bool_]  # [N]
    question_ids: tuple[QuestionId, ...]
    types: tuple[QuestionType, ...]
    options: tuple[tuple[Label, ...], ...]

    @classmethod
    def from_states(cls, states: Iterable[Sequence[Scored]], action_count: int) -> "Logits":
        # Token ids are dropped as they come, so that memory holds the table alone.
        entries = [
            (index, scored.question, scored.logits, scored.action_logits, scored.row.dropped > 0)
            for index, state in enumerate(states)
            for scored in state
        ]
        indices, questions, logits, actions, truncated = (
            zip(*entries, strict=True) if entries else [()] * 5
        )
        values = np.full((len(logits), max(map(len, logits), default=0)), -np.inf, np.float32)
        for target, row in zip(values, logits, strict=True):
            target[: len(row)] = row
        return cls(
            values=values,
            action=np.array(actions, np.float32).reshape(-1, action_count),
            state_index=np.array(indices, np.int64),
            truncated=np.array(truncated, np.bool_),
            question_ids=tuple(question.id for question in questions),
            types=tuple(question.type for question in questions),
            options=tuple(question.labels for question in questions),
        )

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, row: int) -> NDArray[np.float32]:
        return self.values[row, : len(self.options[row])]

    def __repr__(self) -> str:
        return f"Logits({len(self)} rows, questions={list(dict.fromkeys(self.question_ids))})"
