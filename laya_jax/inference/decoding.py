"""From a chunk's logits to typed answers.

NumPy's overhead is several times the work on a few rows, so those take a bare temperature in plain
floats. Either way they come as flat lists, which leave the garbage collector nothing to visit.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from laya_jax._util.column import Column
from laya_jax.calibration.rules import DECIMALS, Rule, predict, rounded, softmax
from laya_jax.inference.results import Answer, CollapsedOptions, Result, Usage
from laya_jax.prompt.chunks import Chunk, Outputs
from laya_jax.prompt.questions import Question
from laya_jax.prompt.rows import PreparedQuestions, Rows

MODEL_NAME = "laya-rl-agent"
_FEW_LOGITS = 48


class DecodedRows(NamedTuple):
    """The first three have an entry for each option, row after row, and the rest for each row."""

    probabilities: list[float]
    rounded: list[float]
    in_set: list[bool]  # Whether it is in its row's prediction set.
    best: list[int]  # The first of the most probable options.
    answer_confidences: list[float]  # Rounded.
    confidences: list[float]  # One minus the entropy's share of its maximum, rounded.
    act_probabilities: list[float]  # Rounded.


def decode(chunk: Chunk, outputs: Outputs) -> list[Result]:
    """The result for each state. No container but the results' own outlives its row."""
    rows, rules = chunk.rows, [rule for prepared in chunk.prepared for rule in prepared.rules]
    is_small = outputs.logits.size <= _FEW_LOGITS and all(rule.is_bare for rule in rules)
    figures = in_floats(outputs, rules) if is_small else in_arrays(outputs, rules)
    results: list[Result] = []
    row = option = 0
    for prepared in chunk.prepared:
        answers, usage = {}, _usage(prepared, rows, row)
        for question in prepared.questions:
            options = slice(option, option + rows.option_counts[row])
            answers[question.id] = _answer(question, rules[row], figures, row, options)
            row, option = row + 1, options.stop
        results.append({"model": MODEL_NAME, "answers": answers, "usage": usage})
    return results


def _answer(
    question: Question, rule: Rule, figures: DecodedRows, row: int, options: slice
) -> Answer:
    labels, shown, best = question.labels, figures.rounded[options], figures.best[row]
    answer: Any = {"type": question.type}
    if question.type == "noul":
        answer["noul"], answer["confidence"] = shown[1], shown[best]
    else:
        if question.type == "choice":
            answer["choice"] = labels[best]
        else:
            p = figures.probabilities[options]
            answer["score"] = round(sum(level * share for level, share in enumerate(p)), DECIMALS)
            answer["legend"] = dict(zip(labels, question.legend, strict=True))
        answer["probabilities"] = dict(zip(labels, shown, strict=True))
        answer["confidence"] = figures.confidences[row]
    answer["answer_confidence"] = figures.answer_confidences[row]
    answer["action"] = {"act_probability": figures.act_probabilities[row]}

    if rule.sets:
        p = figures.probabilities[options]
        members = itertools.compress(range(len(p)), figures.in_set[options])
        likeliest_first = sorted(members, key=lambda index: -p[index])
        answer["prediction_set"] = [labels[index] for index in likeliest_first]
    if (threshold := rule.min_confidence) is not None:
        abstained = answer["answer_confidence"] < threshold
        if abstained:
            answer["low_confidence"] = True
        answer["abstention"] = "abstained" if abstained else "passed"
        answer["abstention_threshold"] = threshold
    return answer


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


def in_arrays(outputs: Outputs, rules: Sequence[Rule]) -> DecodedRows:
    column = Column.of_objects(rules, lambda rule: rule)
    counts = column.array(lambda rule: rule.options, np.intp)
    predictions = predict(column, outputs.padded(counts.tolist()))
    p = predictions.probabilities
    is_option = np.arange(p.shape[1]) < counts[:, None]
    entropies = -(p * np.log(np.where(p > 0, p, 1))).sum(1)
    confidences = 1 - entropies / np.log(np.maximum(2, counts))
    return DecodedRows(
        probabilities=p[is_option].tolist(),
        rounded=rounded(p[is_option]).tolist(),
        in_set=predictions.sets[is_option].tolist(),
        best=p.argmax(1).tolist(),
        answer_confidences=rounded(predictions.confidence).tolist(),
        confidences=rounded(np.maximum(confidences, 0.0)).tolist(),
        act_probabilities=rounded(softmax(outputs.vectors.astype(float))[:, 0]).tolist(),
    )


def in_floats(outputs: Outputs, rules: Sequence[Rule]) -> DecodedRows:
    """Give what `in_arrays` does, for rules that are bare temperatures."""
    figures = DecodedRows([], [], [], [], [], [], [])
    flat, actions = iter(outputs.logits.tolist()), outputs.vectors.tolist()
    for action_logits, rule in zip(actions, rules, strict=True):
        p = _float_softmax(list(itertools.islice(flat, rule.options)), rule.temperature)
        best, shown = p.index(max(p)), [round(share, DECIMALS) for share in p]
        entropy = -sum([share * math.log(share) for share in p if share > 0])
        confidence = max(0.0, 1 - entropy / math.log(max(2, len(p))))
        figures.probabilities.extend(p)
        figures.rounded.extend(shown)
        figures.in_set.extend([False] * len(p))
        figures.best.append(best)
        figures.answer_confidences.append(shown[best])
        figures.confidences.append(round(confidence, DECIMALS))
        figures.act_probabilities.append(round(_float_softmax(action_logits)[0], DECIMALS))
    return figures


def _float_softmax(logits: Sequence[float], temperature: float = 1.0) -> list[float]:
    highest = max(logits)
    weights = [math.exp((logit - highest) / temperature) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]
