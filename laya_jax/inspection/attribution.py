"""Integrated gradients, from a state and its questions to an `Explanation`."""

import numpy as np

from laya_jax._util.jax_defaults import jax_defaults
from laya_jax._util.waiting import waiting_for
from laya_jax.errors import DeviceMemoryError, NonFiniteError, argument, brief, warn
from laya_jax.inference.decoding import decode
from laya_jax.inference.engine import Engine
from laya_jax.inference.results import Answer
from laya_jax.inspection import gradients
from laya_jax.inspection.explanation import Attribution, Explanation
from laya_jax.inspection.quadrature import Integral, integrate
from laya_jax.inspection.quantity import Quantity
from laya_jax.inspection.words import words_of
from laya_jax.prompt.questions import Question
from laya_jax.prompt.rows import PreparedQuestions
from laya_jax.prompt.states import State
from laya_jax.runtime.devices import when_out_of_memory


@jax_defaults()
@waiting_for("explaining, which compiles at first")
def explain(
    engine: Engine, state: State, prepared: PreparedQuestions, tolerance: float, max_steps: int
) -> Explanation:
    ((chunk, outputs),) = engine.run([(state, prepared)])
    (result,) = decode(chunk, outputs)
    rows, model = chunk.rows, gradients.in_float32(engine.flax_runner.model)
    most = max(rows.kept, default=0)
    tokenizer = engine.builder.tokenizer
    blank = gradients.blank_embedding(model, tokenizer.pad_id)
    spans = tokenizer.spans(state.text, most, last=state.keeps_end)
    no_room = "the device has no memory for this state's gradients; lower max_len or token_budget"
    attributions = {}
    for row, question in enumerate(prepared.questions):
        option, name = _explained(question, result["answers"][question.id])
        slots = gradients.slots_for(len(question.labels))
        quantity = Quantity.of(question, prepared.rules[row], option, slots)
        budget = engine.flax_runner.ladder.token_budget
        with when_out_of_memory(lambda: DeviceMemoryError(no_room)):
            path = gradients.path_of(model, rows[row : row + 1], blank, quantity, budget)
            integral = integrate(path, tolerance, max_steps)
        _check(integral, question, tolerance)
        kept = rows.kept[row]
        read = spans[most - kept :] if state.keeps_end else spans[:kept]
        attributions[question.id] = Attribution(
            quantity=name,
            value=integral.end,
            baseline=integral.start,
            words=words_of(state.text, read, integral.shares.tolist()),
            steps=integral.steps,
            is_converged=integral.is_converged,
            is_truncated=kept < rows.state_tokens[row],
        )
    return Explanation(state.text, result, attributions)


def _explained(question: Question, answer: Answer) -> tuple[int | None, str]:
    """The option whose log-odds are explained, or None for the expected level; and that in words.

    A probability flattens out near 1, where a word that doubles the odds would seem to do nothing.
    """
    if answer["type"] == "noul":
        return 1, "the log-odds of true"
    if answer["type"] == "choice" and len(question.labels) > 1:  # A lone option has no odds.
        return question.labels.index(answer["choice"]), f"the log-odds of {answer['choice']!r}"
    return None, "the expected level"


def _check(integral: Integral, question: Question, tolerance: float) -> None:
    subject, change = f"question {brief(question.id)}", integral.end - integral.start
    if not np.isfinite([change, *integral.shares]).all():
        raise NonFiniteError(f"{subject}: the gradients are not finite between baseline and state")
    if not integral.is_converged:
        warn(
            f"{subject}: the explanation is not within {tolerance:g} after {integral.steps} steps, "
            f"so its scores are rough (they sum to {integral.shares.sum():.3g} for a change of "
            f"{change:.3g}); agent.explain takes a higher {argument('max_steps')}"
        )
