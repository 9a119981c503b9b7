"""From a chunk's logits to typed answers."""

from laya_jax.calibration.rules import Rule
from laya_jax.inference.blanks import AS_NEEDED, Blanks
from laya_jax.inference.figures import Figures, figures_of
from laya_jax.inference.results import Answer, CollapsedOptions, Result, Usage
from laya_jax.logits.predictions import DECIMALS
from laya_jax.prompt.chunks import Chunk, Outputs
from laya_jax.prompt.questions import Question
from laya_jax.prompt.rows import PreparedQuestions, Rows

MODEL_NAME = "laya-rl-agent"


def decode(chunk: Chunk, outputs: Outputs, blanks: Blanks = AS_NEEDED) -> list[Result]:
    """The result for each state. No container but the results' own outlives its row."""
    rows, rules = chunk.rows, [rule for prepared in chunk.prepared for rule in prepared.rules]
    figures = figures_of(outputs, rules, rows.option_counts)
    results: list[Result] = []
    row = option = 0
    for prepared in chunk.prepared:
        result, answers = blanks.new_dict(), blanks.new_dict()
        result["model"], result["answers"] = MODEL_NAME, answers
        result["usage"] = _usage(prepared, rows, row, blanks)
        for question in prepared.questions:
            options = slice(option, option + rows.option_counts[row])
            answers[question.id] = _answer(question, rules[row], figures, row, options, blanks)
            row, option = row + 1, options.stop
        results.append(result)
    return results


def _answer(
    question: Question, rule: Rule, figures: Figures, row: int, options: slice, blanks: Blanks
) -> Answer:
    labels, shown, best = question.labels, figures.rounded[options], figures.best[row]
    answer, action = blanks.new_dict(), blanks.new_dict()
    answer["type"], action["act_probability"] = question.type, figures.act_probabilities[row]
    if question.type == "noul":
        answer["noul"], answer["confidence"] = shown[1], shown[best]
    else:
        if question.type == "choice":
            answer["choice"] = labels[best]
        else:
            p = figures.probabilities[options]
            answer["score"] = round(sum(level * share for level, share in enumerate(p)), DECIMALS)
            answer["legend"] = legend = blanks.new_dict()
            legend.update(zip(labels, question.legend, strict=True))
        answer["probabilities"] = by_label = blanks.new_dict()
        by_label.update(zip(labels, shown, strict=True))
        answer["confidence"] = figures.confidences[row]
    answer["answer_confidence"] = shown[best]
    if bins := rule.bins:
        index = int(figures.probabilities[options.start + best] * len(bins))
        answer["answer_confidence"] = round(bins[min(index, len(bins) - 1)], DECIMALS)
    answer["action"] = action

    if rule.sets:
        members = _set(figures.probabilities[options], figures.conforms[options])
        answer["prediction_set"] = [labels[index] for index in members]
    if (threshold := rule.min_confidence) is not None:
        abstained = answer["answer_confidence"] < threshold
        if abstained:
            answer["low_confidence"] = True
        answer["abstention"] = "abstained" if abstained else "passed"
        answer["abstention_threshold"] = threshold
    return answer


def _set(p: list[float], conforms: list[bool]) -> list[int]:
    """The options that conform, and always the answer, the most probable first."""
    top = max(p)
    members = (index for index, share in enumerate(p) if conforms[index] or share == top)
    return sorted(members, key=lambda index: -p[index])


def _usage(prepared: PreparedQuestions, rows: Rows, first: int, blanks: Blanks) -> Usage:
    """Of the state whose rows begin at `first`."""
    if not prepared.questions:
        return {"input_tokens": 0, "output_tokens": 0}
    tokens = dropped = 0
    state_tokens, truncated, collapsed = rows.state_tokens[first], blanks.new_list(), {}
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
    usage: Usage = blanks.new_dict()
    usage["input_tokens"], usage["output_tokens"] = tokens, 0
    usage["state_tokens"], usage["state_tokens_dropped"] = state_tokens, dropped
    usage["truncated"], usage["truncated_questions"] = dropped > 0, truncated
    if collapsed:
        usage["options"] = collapsed
    return usage
