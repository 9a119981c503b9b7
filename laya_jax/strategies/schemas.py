"""`decide`: values for a schema's fields."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from laya_jax.errors import ArgumentError, SchemaError, brief
from laya_jax.inference.requests import Predictor, listed_states, predict_each
from laya_jax.inference.results import Result, Usage
from laya_jax.prompt.questions import Questions

MAX_FIELDS, MAX_VALUES, MAX_LEVELS = 32, 32, 10
_MAX_WRAPPERS = 20
_REMEDIES = {
    "string": "free text cannot be chosen; list its values in 'enum'",
    "array": "a list cannot be chosen; make a boolean field for each item",
    "object": "fields cannot be nested; move them to the top level",
}


class SchemaField(NamedTuple):
    question: dict[str, Any]
    values: tuple[Any, ...]  # What each option stands for.


def fields_of(schema: Any) -> dict[str, SchemaField]:
    root = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    properties = root.get("properties") if isinstance(root, Mapping) else None
    if not (
        isinstance(properties, Mapping) and properties and root.get("type") in (None, "object")
    ):
        raise SchemaError(
            "a schema is a pydantic model, or a JSON Schema of an object with 'properties', "
            f"not {brief(schema)}"
        )
    if len(properties) > MAX_FIELDS:
        raise SchemaError(f"the schema has {len(properties)} fields; the limit is {MAX_FIELDS}")
    fields = {}
    for name, spec in properties.items():
        try:
            fields[name] = _field(name, _unwrapped(spec, root))
        except SchemaError as error:
            raise SchemaError(f"field {brief(name)}: {error}") from None
    return fields


def _unwrapped(spec: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Follow references, lone `allOf`s and optionals down to the definition."""
    for _ in range(_MAX_WRAPPERS):
        if not isinstance(spec, Mapping):
            raise SchemaError(f"its definition must be an object, not {brief(spec)}")
        match spec:
            case {"$ref": reference, **own}:
                # An enum's docstring describes the type, and is no question about the field.
                spec = {**_resolved(reference, root), "description": None, **own}
            case {"const": _} | {"enum": _} | {"type": _}:
                return spec
            case {"allOf": [{**inner}], **own}:
                spec = inner | own
            case {"anyOf": [*branches]} | {"oneOf": [*branches]}:
                real = [
                    branch
                    for branch in branches
                    if isinstance(branch, Mapping) and branch.get("type") != "null"
                ]
                if len(real) != 1:
                    raise SchemaError("a union may hold one type, and null")
                spec = {"description": spec.get("description"), **real[0]}
            case _:
                return spec
    raise SchemaError("its definition refers to itself")


def _resolved(reference: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    section, _, name = str(reference).removeprefix("#/").partition("/")
    table = root.get(section) if section in ("$defs", "definitions") else None
    if not (isinstance(table, Mapping) and isinstance(table.get(name), Mapping)):
        raise SchemaError(f"{brief(reference)} is not among this schema's own definitions")
    return table[name]


def _field(name: str, spec: Mapping[str, Any]) -> SchemaField:
    def asking(kind: str, usual: str, values: Any, **more: Any) -> SchemaField:
        question = {"type": kind, "instructions": spec.get("description") or usual, **more}
        return SchemaField(question, tuple(values))

    # The three default instructions are upstream's prompts, which its answers depend on.
    values = [spec["const"]] if "const" in spec else spec.get("enum")
    listed = spec.get("type") if isinstance(spec.get("type"), list) else [spec.get("type")]
    kinds = [kind for kind in listed or () if kind != "null"]
    if (values is None and kinds == ["boolean"]) or _are_both_bools(values):
        return asking("noul", f"Is `{name}` true?", (False, True))
    if values is not None:
        return asking(
            "choice", f"What is `{name}`?", values, criteria=dict.fromkeys(_labels(values))
        )
    if kinds in (["integer"], ["number"]):
        levels = _levels(spec.get("minimum"), spec.get("maximum"))
        usual = f"Score `{name}` from {levels[0]} to {levels[-1]}"
        return asking("score", usual, levels, criteria=list(map(str, levels)))
    remedy = _REMEDIES.get(str(kinds[0])) if len(kinds) == 1 else None
    raise SchemaError(remedy or f"expected an enum, a boolean or a range, not {brief(spec)}")


def _are_both_bools(values: Any) -> bool:
    return isinstance(values, list | tuple) and set(map(repr, values)) == {"False", "True"}


def _labels(values: Any) -> list[str]:
    if not isinstance(values, list | tuple) or not 1 <= len(values) <= MAX_VALUES:
        raise SchemaError(f"'enum' must list 1 to {MAX_VALUES} values, not {brief(values)}")
    labels = ["null" if value is None else str(value) for value in values]
    if len(set(labels)) < len(labels):
        raise SchemaError(f"two of its values read the same: {brief(values)}")
    return labels


def _levels(low: Any, high: Any) -> range:
    if not (type(low) is type(high) is int and 0 <= high - low < MAX_LEVELS):
        raise SchemaError(
            f"a number needs an integer 'minimum' and 'maximum' that span 1 to {MAX_LEVELS} "
            f"values, not {brief(low)} and {brief(high)}"
        )
    return range(low, high + 1)


@dataclasses.dataclass
class DecisionResult:
    """What `decide` found, and what lies behind it. The dicts are by field.

    Attributes:
        values: Each field's value, or None where it abstains.
        confidence: Each answer's `confidence`.
        probabilities: Each answer's probabilities.
        answers: The answers, as `predict` gives them.
        usage: The tokens that were read and cut.
        routing: From a router, its decision.
        answer_confidence: Each answer's `answer_confidence`.
    """

    values: dict[Any, Any]
    confidence: dict[Any, float]
    probabilities: dict[Any, dict[Any, float]]
    answers: dict[Any, Any]
    usage: Usage
    routing: dict[str, Any] | None
    answer_confidence: dict[Any, float]


def decide(
    runner: Predictor,
    state: object,
    schema: Any = None,
    *,
    questions: Questions | None = None,
    return_details: bool = False,
    **settings: Any,
) -> Any:
    """Fill in a flat schema from a state. Agents and routers have this as a method.

    Args:
        runner: An agent or a router.
        state: Text, or anything that can be written as JSON.
        schema: A JSON Schema or a pydantic model, of enums, booleans and short integer ranges.
        questions: In place of a schema; their answers are then the values.
        return_details: Whether to return a `DecisionResult`.
        settings: For `predict`. Under `min_confidence`, a field that abstains is None.

    Returns:
        A dict of each field's value, or a `DecisionResult`.

    Raises:
        SchemaError: If no typed question can answer a field.
        ArgumentError: Unless just one of `schema` and `questions` is given.

    Example:
        >>> refund = {"type": "boolean", "description": "Does the customer ask for money back?"}
        >>> agent.decide("Please refund me.", {"properties": {"refund": refund}})
        {'refund': True}
    """
    return decide_batch(
        runner, [state], schema, questions=questions, return_details=return_details, **settings
    )[0]


def decide_batch(
    runner: Predictor,
    states: Iterable[object],
    schema: Any = None,
    *,
    questions: Questions | None = None,
    return_details: bool = False,
    **settings: Any,
) -> list[Any]:
    """`decide` for each state, in one pass.

    Args:
        states: A list or other iterable of states.
        runner, schema, questions, return_details, settings: As for `decide`.

    Returns:
        What `decide` returns, for each state in order.

    Raises:
        LayaError: As `decide` does.
    """
    if (schema is None) == (questions is None):
        raise ArgumentError("give a schema or questions=, and not both")
    fields = None if schema is None else fields_of(schema)
    asked = questions or {}
    if fields:
        asked = {name: field.question for name, field in fields.items()}
    states = listed_states(states, asked, settings)
    results = predict_each(runner, [(state, asked) for state in states], settings)
    return [(_decision if return_details else _values)(result, fields) for result in results]


def _values(result: Result, fields: Mapping[Any, SchemaField] | None) -> dict[Any, Any]:
    answers: dict[Any, Any] = result["answers"]
    if not fields:
        return dict(answers)
    return {name: _value(answer, fields[name]) for name, answer in answers.items()}


def _decision(result: Result, fields: Mapping[Any, SchemaField] | None) -> DecisionResult:
    answers: dict[Any, Any] = result["answers"]
    return DecisionResult(
        values=_values(result, fields),
        confidence={name: answer["confidence"] for name, answer in answers.items()},
        probabilities={name: _probabilities(answer) for name, answer in answers.items()},
        answers=answers,
        usage=result["usage"],
        routing=result.get("routing"),
        answer_confidence={name: answer["answer_confidence"] for name, answer in answers.items()},
    )


def _value(answer: Mapping[str, Any], field: SchemaField) -> Any:
    if answer.get("low_confidence"):
        return None
    if answer["type"] == "noul":
        return answer["noul"] >= 0.5
    shares = answer["probabilities"]
    label = answer["choice"] if answer["type"] == "choice" else max(shares, key=shares.get)
    return field.values[list(shares).index(label)]


def _probabilities(answer: Mapping[str, Any]) -> dict[Any, float]:
    if answer["type"] == "noul":
        return {"false": round(1 - answer["noul"], 4), "true": answer["noul"]}
    return dict(answer["probabilities"])
