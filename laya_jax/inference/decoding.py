"""From a chunk's logits to typed answers.

The arithmetic is done once for all rows. Its results come to Python as flat lists, so that the only
containers to outlive a row are those that the caller receives.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from laya_jax.calibration.conformity import conformity
from laya_jax.calibration.rules import Rule, reweighted
from laya_jax.calibration.transforms import transformed
from laya_jax.inference.results import Answer, CollapsedOptions, Result, Usage
from laya_jax.prompt.chunks import Chunk, Outputs
from laya_jax.prompt.questions import Question
from laya_jax.prompt.rows import PreparedQuestions, Rows

Floats = NDArray[np.float64]

MODEL_NAME = "laya-rl-agent"
DECIMALS = 4
_SCALE = 10.0**DECIMALS


class _Figures(NamedTuple):
    """Unrounded figures for each row, and [N, K] ones flattened."""

    width: int
    probabilities: list[float]
    shown: list[float]  # The probabilities, rounded.
    entropies: list[float]
    act_probabilities: list[float]
    conforms: list[bool]  # Empty unless some rule has prediction sets.


def decode(chunk: Chunk, outputs: Outputs) -> Iterator[Result]:
    """The result for each state."""
    rules = [rule for prepared in chunk.prepared for rule in prepared.rules]
    figures: Any = _figures(outputs, rules, chunk.rows.option_counts) if rules else None
    row = 0
    for prepared in chunk.prepared:
        usage, answers = _usage(prepared, chunk.rows, row), {}
        for question in prepared.questions:
            answers[question.id] = _answer(question, rules[row], figures, row)
            row += 1
        yield {"model": MODEL_NAME, "answers": answers, "usage": usage}


def rounded(values: Floats) -> list[float]:
    """Flattened, and each exactly as `round(value, DECIMALS)` has it."""
    scaled = values.ravel() * _SCALE
    nearest = np.rint(scaled)
    listed = (nearest / _SCALE).tolist()
    # The product's own rounding can make a tie of what was none.
    for index in (np.abs(scaled - nearest) == 0.5).nonzero()[0].tolist():
        listed[index] = round(values.item(index), DECIMALS)
    return listed


def _figures(outputs: Outputs, rules: Sequence[Rule], option_counts: Sequence[int]) -> _Figures:
    logits = outputs.logits.astype(np.float64)
    p = _softmax(logits, np.array([rule.temperature for rule in rules], np.float64)[:, None])
    groups: dict[int, list[int]] = {}  # The rows of each rule that needs more than a temperature.
    for row, rule in enumerate(rules):
        if rule.scaling or rule.uniform_share or rule.prior or rule.sets:
            groups.setdefault(id(rule), []).append(row)
    conforms = np.zeros(p.shape if groups else 0, np.bool_)
    for rows in groups.values():
        rule, own = rules[rows[0]], (rows, slice(option_counts[rows[0]]))
        if rule.scaling:
            p[own] = _softmax(transformed(rule.scaling, logits[own]))
        if rule.uniform_share or rule.prior:
            p[own] = reweighted(rule, p[own])
        if rule.sets:
            conforms[own] = conformity(rule.sets, p[own]) >= rule.sets.floors
    return _Figures(
        width=p.shape[1],
        probabilities=p.ravel().tolist(),
        shown=rounded(p),
        entropies=np.add.reduce(entr(p), 1).tolist(),
        act_probabilities=_softmax(outputs.action_logits.astype(np.float64))[:, 0].tolist(),
        conforms=conforms.ravel().tolist(),
    )


def _softmax(logits: Floats, temperatures: Floats | None = None) -> Floats:
    # `max` and `sum` reach these reductions through Python, which a single request would notice.
    shifted = logits - np.maximum.reduce(logits, 1, keepdims=True)
    weights = np.exp(shifted if temperatures is None else shifted / temperatures)
    return weights / np.add.reduce(weights, 1, keepdims=True)


def _answer(question: Question, rule: Rule, figures: _Figures, row: int) -> Answer:
    labels, begin = question.labels, row * figures.width
    own = slice(begin, begin + len(labels))
    p, shown = figures.probabilities[own], figures.shown[own]
    top = max(p)
    best = p.index(top)
    answer: dict[str, Any] = {"type": question.type}
    if question.type == "noul":
        answer["noul"], answer["confidence"] = shown[1], shown[best]
    else:
        if question.type == "choice":
            answer["choice"] = labels[best]
        else:
            answer["score"] = round(sum(level * share for level, share in enumerate(p)), DECIMALS)
            answer["legend"] = dict(zip(labels, question.legend, strict=True))
        answer["probabilities"] = dict(zip(labels, shown, strict=True))
        # One minus the entropy's share of its maximum.
        certainty = 1 - figures.entropies[row] / math.log(len(p)) if len(p) > 1 else 1.0
        answer["confidence"] = round(max(0.0, certainty), DECIMALS)
    if bins := rule.bins:
        answer["answer_confidence"] = round(
            bins[min(int(top * len(bins)), len(bins) - 1)], DECIMALS
        )
    else:
        answer["answer_confidence"] = shown[best]
    answer["action"] = {"act_probability": round(figures.act_probabilities[row], DECIMALS)}

    if rule.sets:
        answer["prediction_set"] = [labels[index] for index in _set(p, figures.conforms[own])]
    if (threshold := rule.min_confidence) is not None:
        abstained = answer["answer_confidence"] < threshold
        if abstained:
            answer["low_confidence"] = True
        answer["abstention"] = "abstained" if abstained else "passed"
        answer["abstention_threshold"] = threshold
    return cast(Answer, answer)


def _set(p: list[float], conforms: list[bool]) -> list[int]:
    """The options that conform, and always the answer, the most probable first."""
    top = max(p)
    members = (index for index, share in enumerate(p) if conforms[index] or share == top)
    return sorted(members, key=lambda index: -p[index])


def _usage(prepared: PreparedQuestions, rows: Rows, first: int) -> Usage:
    """Of the state whose rows begin at `first`."""
    if not prepared.questions:
        return {"input_tokens": 0, "output_tokens": 0}
    tokens = dropped = 0
    state_tokens, truncated, collapsed = rows.state_tokens[first], [], {}
    for row, question in enumerate(prepared.questions, first):
        tokens += rows.lengths[row]
        if rows.kept[row] < state_tokens:
            dropped = max(dropped, state_tokens - rows.kept[row])
            truncated.append(question.id)
        if (prompt := rows.prompts[row]).distinct_options < rows.option_counts[row]:
            collapsed[question.id] = CollapsedOptions(
                total=rows.option_counts[row],
                distinct=prompt.distinct_options,
                tokens_per_option=prompt.tokens_per_option,
            )
    usage: Usage = {
        "input_tokens": tokens,
        "output_tokens": 0,
        "state_tokens": state_tokens,
        "state_tokens_dropped": dropped,
        "truncated": dropped > 0,
        "truncated_questions": truncated,
    }
    if collapsed:
        usage["options"] = collapsed
    return usage
