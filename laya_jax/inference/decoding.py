"""From logits to typed answers.

Plain floats do the work: on a handful of options they are several times quicker than NumPy.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from laya_jax.calibration.conformity import SetRule, conformity
from laya_jax.calibration.rules import Rule, reweighted
from laya_jax.calibration.transforms import transformed
from laya_jax.inference.results import Answer, CollapsedOptions, Result, Usage
from laya_jax.prompt.questions import Question, QuestionId
from laya_jax.prompt.rows import PreparedQuestions, Row, RowLogits

MODEL_NAME = "laya-rl-agent"
DECIMALS = 4


def decode(prepared: PreparedQuestions, rows: Sequence[RowLogits]) -> Result:
    """The result for one state, given a row for each of its questions."""
    by_id, answers = {}, {}
    for question, output, rule in zip(prepared.questions, rows, prepared.rules, strict=True):
        by_id[question.id], answers[question.id] = output.row, _answer(question, output, rule)
    return {"model": MODEL_NAME, "answers": answers, "usage": _usage(by_id)}


def _answer(question: Question, output: RowLogits, rule: Rule) -> Answer:
    p = _probabilities(output.logits, rule)
    top = max(p)
    answer: dict[str, Any] = {"type": question.type}
    if question.type == "noul":
        answer["noul"] = round(p[1], DECIMALS)
        answer["confidence"] = round(top, DECIMALS)
    else:
        if question.type == "choice":
            answer["choice"] = question.labels[p.index(top)]
        else:
            answer["score"] = round(sum(level * share for level, share in enumerate(p)), DECIMALS)
            answer["legend"] = dict(zip(question.labels, question.legend, strict=True))
        answer["probabilities"] = {
            label: round(share, DECIMALS) for label, share in zip(question.labels, p, strict=True)
        }
        answer["confidence"] = round(_entropy_confidence(p), DECIMALS)
    mapped = rule.bins[min(int(top * len(rule.bins)), len(rule.bins) - 1)] if rule.bins else top
    answer["answer_confidence"] = round(mapped, DECIMALS)
    answer["action"] = {"act_probability": round(_softmax(output.action_logits)[0], DECIMALS)}

    if rule.sets:
        answer["prediction_set"] = [question.labels[index] for index in _set(p, rule.sets)]
    if (threshold := rule.min_confidence) is not None:
        abstained = answer["answer_confidence"] < threshold
        if abstained:
            answer["low_confidence"] = True
        answer["abstention"] = "abstained" if abstained else "passed"
        answer["abstention_threshold"] = threshold
    return cast(Answer, answer)


def _probabilities(logits: Sequence[float], rule: Rule) -> list[float]:
    if rule.scaling:
        p = _softmax(transformed(rule.scaling, np.array([logits]))[0].tolist())
    else:
        p = _softmax(logits, rule.temperature)
    return reweighted(rule, np.array([p]))[0].tolist() if rule.uniform_share or rule.prior else p


def _set(p: list[float], rule: SetRule) -> list[int]:
    """The options that conform, and always the answer, the most probable first."""
    conforms, top = (conformity(rule, np.array([p]))[0] >= rule.floors).tolist(), max(p)
    members = (index for index, share in enumerate(p) if conforms[index] or share == top)
    return sorted(members, key=lambda index: -p[index])


def _softmax(logits: Sequence[float], temperature: float = 1.0) -> list[float]:
    highest = max(logits)
    weights = [math.exp((logit - highest) / temperature) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]


def _entropy_confidence(p: Sequence[float]) -> float:
    """One minus the entropy's share of its maximum."""
    if len(p) == 1:
        return 1.0
    entropy = -sum(share * math.log(share) for share in p if share > 0)
    return max(0.0, 1 - entropy / math.log(len(p)))


def _usage(rows: Mapping[QuestionId, Row]) -> Usage:
    usage: Usage = {"input_tokens": sum(map(len, rows.values())), "output_tokens": 0}
    if not rows:
        return usage
    dropped = {name: row.dropped for name, row in rows.items()}
    usage["state_tokens"] = next(iter(rows.values())).state_tokens
    usage["state_tokens_dropped"] = max(dropped.values())
    usage["truncated"] = any(dropped.values())
    usage["truncated_questions"] = [name for name, count in dropped.items() if count]
    collapsed = {
        name: CollapsedOptions(
            total=len(row.prompt.shown_at),
            distinct=row.prompt.distinct_options,
            tokens_per_option=row.prompt.tokens_per_option,
        )
        for name, row in rows.items()
        if row.prompt.distinct_options < len(row.prompt.shown_at)
    }
    if collapsed:
        usage["options"] = collapsed
    return usage
