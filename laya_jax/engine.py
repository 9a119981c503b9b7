"""From states and their questions to finite logits in declared order."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import jax.numpy as jnp
from flax import nnx

from laya_jax.datasets.examples import Example
from laya_jax.errors import NonFiniteError, QuestionError, brief
from laya_jax.logits.scored import Scored
from laya_jax.model.network import DecisionModel
from laya_jax.prompt.prompts import Budget
from laya_jax.prompt.questions import Question
from laya_jax.prompt.rows import Asked, RowBuilder
from laya_jax.prompt.states import State
from laya_jax.runtime.runner import RowOutput, Runner


def score(
    runner: Runner,
    builder: RowBuilder,
    work: Iterable[tuple[State, Asked]],
    most_rows: int | None = None,
) -> Iterator[list[Scored]]:
    """Each state's rows, in order. States are drawn a few steps ahead of what is returned."""
    ahead, behind = itertools.tee(work)
    outputs = runner.run(builder.rows((state, asked.prompts) for state, asked in ahead), most_rows)
    for index, (_, asked) in enumerate(behind):
        yield [_declared(runner, index, question, next(outputs)) for question in asked.questions]


def prompted(
    builder: RowBuilder, examples: Sequence[Example], budget: Budget
) -> list[tuple[State, Asked]]:
    """Tokenise all questions first, so that one which cannot fit is refused before any row runs."""
    known: dict[int, Asked] = {}  # Examples share their tuple of questions wherever they can.
    for example in examples:
        if id(example.questions) not in known:
            try:
                prompts = tuple(builder.prompt(question, budget) for question in example.questions)
            except QuestionError as error:
                raise QuestionError(f"{example.place}: {error}") from None
            known[id(example.questions)] = Asked(example.questions, prompts)
    return [(example.state, known[id(example.questions)]) for example in examples]


def _declared(runner: Runner, state_index: int, question: Question, output: RowOutput) -> Scored:
    if not _is_finite(output):  # One row's NaN spreads along its line, so this may be a victim.
        (output,) = runner.run([output.row])
    if not _is_finite(output):
        raise NonFiniteError(
            f"the logits for state {state_index}, question {brief(question.id)} are not "
            f"finite: {_why_not_finite(runner.model)}"
        )
    logits = [0.0] * len(output.logits)
    for option, logit in zip(question.order, output.logits, strict=True):
        logits[option] = logit
    return Scored(question, output.row, logits, output.action_logits)


def _is_finite(output: RowOutput) -> bool:
    return math.isfinite(sum(output.logits) + sum(output.action_logits))


def _why_not_finite(model: DecisionModel) -> str:
    damaged = [
        ".".join(map(str, path))
        for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param))
        if not jnp.isfinite(param.get_value()).all()
    ]
    if damaged:
        return f"the weights {brief(damaged)} hold NaN or infinity in {model.backend.dtype}"
    advice = "; load with dtype='bfloat16' or 'float32'" * (model.backend.dtype == "float16")
    return f"a value overflowed {model.backend.dtype}{advice}"
