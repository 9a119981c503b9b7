"""`Calibration`: all that stands between raw logits and the probabilities of an answer."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypedDict, runtime_checkable

import jax
import numpy as np

from laya_jax._util.column import Column
from laya_jax._util.languages import language_code_problem, primary_language
from laya_jax.calibration.function import CalibrationFunction, NamedRule
from laya_jax.calibration.origin import QuestionKey, Wording
from laya_jax.calibration.provenance import Provenance, is_reworded
from laya_jax.calibration.rules import (
    Floats,
    Predictions,
    Rule,
    SetRule,
    Transform,
    predict,
)
from laya_jax.calibration.temperatures import Temperatures, passes_clamp
from laya_jax.errors import (
    ArgumentError,
    CalibrationWarning,
    DataError,
    brief,
    require_type,
    suggestion,
    warn,
)
from laya_jax.prompt.questions import OPTION_BUCKETS, QuestionId
from laya_jax.prompt.states import plain_scalar

Group = str | QuestionKey  # An option bucket or a question.
MinConfidence = float | Mapping[str, float]
ABSTAIN_ALWAYS = 1.0001  # The next rounded confidence after the highest there can be.
_KEYS = (*OPTION_BUCKETS, "default")


def parse_thresholds(min_confidence: MinConfidence) -> dict[str, float]:
    """Return the thresholds by bucket, where "default" stands for the buckets not named."""
    if not isinstance(min_confidence, Mapping):
        return {"default": _threshold(min_confidence, "min_confidence")}
    if not min_confidence:
        raise ArgumentError("min_confidence is an empty dict; leave it out to accept every answer")
    by_bucket = {}
    for key, value in min_confidence.items():
        if key not in _KEYS:
            raise ArgumentError(
                "min_confidence is keyed by 'default' or a bucket such as 'choice:3-5', "
                f"not {brief(key)}{suggestion(key, _KEYS)}"
            )
        by_bucket[key] = _threshold(value, f"min_confidence[{key!r}]")
    return by_bucket


def threshold_for(thresholds: Mapping[str, float], bucket: str) -> float | None:
    return thresholds.get(bucket, thresholds.get("default"))


def _threshold(value: Any, name: str) -> float:
    value = plain_scalar(value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not (0 <= value <= 1 or value == ABSTAIN_ALWAYS):
        raise ArgumentError(f"{name} must be a number from 0 to 1, not {brief(value)}")
    return float(value)


class Bins(TypedDict):
    """The confidence to report for each equal-width bin of the top probability."""

    bins: int
    values: list[float]


@runtime_checkable
class LogitsLike(Protocol):
    """What a calibration reads of a `Logits`, which is built on it in turn."""

    @property
    def values(self) -> np.ndarray: ...
    @property
    def questions(self) -> Column[QuestionKey]: ...
    @property
    def languages(self) -> Column[str | None]: ...
    @property
    def wordings(self) -> Column[Wording | None]: ...
    def without_labels(self) -> "LogitsLike": ...


class Asked(NamedTuple):
    """All that a row's rule depends on."""

    question: QuestionKey
    language: str | None
    wording: Wording | None


@dataclasses.dataclass(frozen=True)
class Calibration:
    """All that stands between raw logits and the probabilities that are served.

    Upstream can apply the first two fields.

    Attributes:
        temperatures: The softmax temperatures.
        binning: For each option bucket, a map from the top probability to the confidence.
        languages: Temperatures that take the place of those, by language.
        questions: A `Scaling`, `MatrixScaling` or `OneVsRest` that takes the temperature's place,
            by `QuestionKey`.
        min_confidence: For each option bucket, the confidence under which answers abstain.
        promised_for: The ids of the questions that the guarantees were fitted on, if known.
        provenance: The model, rows and wordings that it was fitted for. Its form may change.
        mixtures: For each option bucket, the share of the uniform distribution that is mixed in.
        priors: By `QuestionKey`, a weight for each option's probability.
        set_rules: By option bucket or `QuestionKey`, the `SetRule` of its prediction sets.

    Raises:
        InputTypeError: If a field, or a temperature or scaling in one, is of another type.

    Example:
        >>> softer = laya_jax.Calibration(laya_jax.Temperatures((2.0, 2.0, 2.0)))
        >>> softer.apply(Logits.from_logits([[2.0, 0.0]])).probabilities.round(2).tolist()
        [[0.73, 0.27]]
    """

    temperatures: Temperatures = dataclasses.field(default_factory=Temperatures)
    binning: Mapping[str, Bins] = dataclasses.field(default_factory=dict)
    languages: Mapping[str, Temperatures] = dataclasses.field(default_factory=dict)
    questions: Mapping[QuestionKey, Transform] = dataclasses.field(default_factory=dict)
    min_confidence: Mapping[str, float] = dataclasses.field(default_factory=dict)
    promised_for: frozenset[QuestionId] = frozenset()
    provenance: Provenance = dataclasses.field(default=Provenance(), compare=False, repr=False)
    mixtures: Mapping[str, float] = dataclasses.field(default_factory=dict)
    priors: Mapping[QuestionKey, tuple[float, ...]] = dataclasses.field(default_factory=dict)
    set_rules: Mapping[Group, SetRule] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.default_factory is dict:
                require_type(field.name, getattr(self, field.name), Mapping)
        for temperatures in (self.temperatures, *self.languages.values()):
            require_type("temperatures", temperatures, Temperatures, "Temperatures((2, 1, 1))")
        for key, scaling in self.questions.items():
            require_type("a key of questions", key, QuestionKey)
            require_type("a value of questions", scaling, Transform)
        for field_name in ("questions", "priors", "set_rules"):  # Rows are grouped by their hash.
            entries = getattr(self, field_name).items()
            vars(self)[field_name] = {group: _as_tuples(entry) for group, entry in entries}

    def apply(self, logits: LogitsLike) -> Predictions:
        """Find what an agent with this calibration would say for each row.

        Args:
            logits: The rows, as a `Logits`.

        Returns:
            `probabilities` [N, K], each row's `confidence` and `min_confidence`, and the mask
            [N, K] of its prediction `sets`.

        Raises:
            InputTypeError: If `logits` is not a `Logits`.
        """
        return predict(rules_for(self, require_type("logits", logits, LogitsLike)), logits.values)

    def as_function(self, logits: LogitsLike) -> Callable[..., jax.Array]:
        """Make a JAX function that calibrates these rows, for `jit`, `grad` and `vmap`.

        It gives the logarithm of `apply`'s probabilities. A binning map, the thresholds and the
        prediction sets come after those and have no gradient, so it leaves them out.

        Args:
            logits: The rows. If they all ask one question, the function takes any number of rows.

        Returns:
            A callable pytree from `logits.arrays()`'s values to log probabilities, with -1e4 in the
            padding. Its leaves, which are in the dict `parameters`, are those that the rows use.

        Raises:
            ArgumentError: If there are no rows, or the calibration is a Python function.

        Example:
            >>> values, targets = logits.arrays()
            >>> function = agent.calibration.as_function(logits)
            >>> gradient = jax.grad(lambda f: laya_jax.cross_entropy(f(values), targets).mean())
            >>> sorted(gradient(function).parameters)
            ['temperature of choice', 'temperature of noul', 'temperature of score']
        """
        return function_for(self, _asked(require_type("logits", logits, LogitsLike)))

    @functools.cached_property
    def _scaled_ids(self) -> set[object]:
        return {key.id for key in (*self.questions, *self.priors)}

    @functools.cached_property
    def _ids_by_text(self) -> dict[str, QuestionId]:
        """An id of 7 comes back through JSON as "7". Where both are known, each is its own."""
        keys = (*self.questions, *self.priors, *self.set_rules)
        ids = {key.id for key in keys if isinstance(key, QuestionKey)} | self.promised_for
        counts = collections.Counter(map(str, ids))
        return {str(own): own for own in ids if own is not None and counts[str(own)] == 1}

    @property
    def is_portable(self) -> bool:
        """Whether upstream, given this calibration's file, serves the same probabilities."""
        is_ours = self.languages or self.questions or self.mixtures or self.priors
        return not (
            is_ours or passes_clamp(self.temperatures) or isinstance(self, FunctionCalibration)
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class FunctionCalibration(Calibration):
    """Probabilities from any function of the logits, which cannot be saved or served."""

    function: Callable[[Any], Floats]  # Of a `Logits`.

    def apply(self, logits: LogitsLike) -> Predictions:
        # Without the labels, which a function could otherwise read by mistake.
        given = self.function(require_type("logits", logits, LogitsLike).without_labels())
        probabilities = np.array(given, float)
        is_sound = probabilities.shape == logits.values.shape and (
            probabilities.min(initial=0) >= 0 and np.allclose(probabilities.sum(1), 1, 0, 1e-3)
        )
        if not is_sound or probabilities[np.isinf(logits.values)].any():
            raise DataError(
                f"a calibration must give probabilities of shape {logits.values.shape} that sum to "
                f"1 over each row's own options, not {brief(given)}"
            )
        with np.errstate(divide="ignore"):  # Its own temperatures are 1, and any prior follows.
            return predict(rules_for(self, logits), np.log(probabilities))

    def as_function(self, logits: LogitsLike) -> Callable[..., jax.Array]:
        raise ArgumentError(
            "this calibration is a Python function, which JAX cannot trace; write the method as a "
            "Flax module"
        )


def require_servable(calibration: Calibration) -> Calibration:
    if isinstance(calibration, FunctionCalibration):
        raise ArgumentError(
            "this calibration is a Python function or a Flax module, so it cannot be saved or "
            "served; use a built-in method, or one that returns a Calibration"
        )
    return calibration


def rule_for(
    calibration: Calibration,
    question: QuestionKey,
    language: str | None = None,
    wording: Wording | None = None,
    thresholds: Mapping[str, float] | None = None,
) -> Rule:
    """A caller's `thresholds` take the place of the calibration's, in the buckets they cover."""
    if (known := calibration._ids_by_text.get(str(question.id))) is not None:
        question = question._replace(id=known)
    bucket = question.bucket
    own = _own_language(calibration, language)
    is_unmatched = calibration.languages and not own
    if language and is_unmatched and (problem := language_code_problem(language)):
        warn(f"{problem}, so no language's own temperatures are applied", CalibrationWarning)
    bins = None if own else calibration.binning.get(bucket)  # As upstream has it.
    scaling = calibration.questions.get(question)
    prior = calibration.priors.get(question)
    if not (scaling or prior) and question.id in calibration._scaled_ids:
        warn(
            f"question {brief(question.id)} was calibrated with other options, or in another "
            "order, so its own scaling is not applied",
            CalibrationWarning,
        )
    if scaling and is_reworded(wording, calibration.provenance.scaled.get(question)):
        scaling = None
        warn(
            f"question {brief(question.id)} was calibrated in another wording (its instructions, "
            "descriptions or option_order), so its own scaling is not applied",
            CalibrationWarning,
        )
    sets = calibration.set_rules.get(question) or calibration.set_rules.get(bucket)
    given = threshold_for(thresholds, bucket) if thresholds else None
    # Once any threshold is asked for, every answer says whether it passed, as upstream's do.
    fitted = calibration.min_confidence.get(bucket, 0.0 if thresholds else None)
    is_guaranteed = sets or (bucket in calibration.min_confidence and given is None)
    if is_guaranteed and calibration.promised_for and question.id not in calibration.promised_for:
        warn(
            f"the guarantees were not fitted on {brief(question.id)}, and do not cover it",
            CalibrationWarning,
        )
    elif is_guaranteed and is_reworded(wording, calibration.provenance.guaranteed.get(question.id)):
        warn(
            f"the guarantees were fitted on another wording of {brief(question.id)}, and do not "
            "cover this one",
            CalibrationWarning,
        )
    return Rule(
        options=len(question.options),
        temperature=(own or calibration.temperatures).at(bucket),
        scaling=scaling,
        uniform_share=None if own or scaling else calibration.mixtures.get(bucket) or None,
        prior=prior,
        bins=tuple(bins["values"]) if bins else None,
        min_confidence=fitted if given is None else given,
        sets=sets,
    )


def rules_for(calibration: Calibration, logits: LogitsLike) -> Column[Rule]:
    return _asked(logits).map(lambda asked: rule_for(calibration, *asked))


def function_for(calibration: Calibration, rows: Column[Asked]) -> CalibrationFunction:
    if not len(rows):
        raise ArgumentError("there are no rows to make a function for")
    questions = dict.fromkeys(asked.question for asked in rows.values)
    namesakes = collections.Counter(question.id for question in questions)
    titles = {
        question: f"{question.id}" if namesakes[question.id] == 1 else f"{question.id} #{number}"
        for number, question in enumerate(questions, 1)
    }

    def named(asked: Asked) -> NamedRule:
        rule, question = rule_for(calibration, *asked), asked.question
        names = {}
        if rule.scaling:
            names["scaling"] = f"scaling of {titles[question]}"
        else:
            names["temperature"] = _temperature_name(calibration, asked)
        if rule.uniform_share:
            names["uniform_share"] = f"uniform share of {question.bucket}"
        if rule.prior:
            names["prior"] = f"prior of {titles[question]}"
        return NamedRule(rule, tuple(names.items()))

    return CalibrationFunction.of(rows.map(named))


def rows_reached(calibration: Calibration, logits: LogitsLike) -> dict[str, int]:
    """Count, for each part that a calibration has, the rows that it applies to."""
    if isinstance(calibration, FunctionCalibration):
        return {"function": len(logits.values)}
    fitted, rows = calibration.provenance.buckets, _asked(logits)
    counts = {"temperatures": 0} if fitted is None or fitted else {}
    if calibration.languages:
        counts["temperatures by language"] = 0
    present = [part for field, part in PARTS.items() if getattr(calibration, field)]
    counts |= {part.title: 0 for part in present}
    for asked, count in zip(rows.values, np.bincount(rows.codes).tolist(), strict=True):
        rule = rule_for(calibration, *asked)
        for part in present:
            if getattr(rule, part.in_rule) is not None:
                counts[part.title] += count
        if rule.scaling:
            continue
        if _own_language(calibration, asked.language):
            counts["temperatures by language"] += count
        elif fitted is None or asked.question.bucket in fitted:
            counts["temperatures"] += count
    return counts


class Part(NamedTuple):
    """A table of a calibration, by option bucket or question, which is fitted on other things."""

    title: str
    in_rule: str  # Its field in a `Rule`.
    depends_on: tuple[str, ...]


# By field. "fit" stands for all that was fitted, and "weights" for the model's own.
_PROBABILITIES = ("fit", "temperatures", "priors")
PARTS = {
    "questions": Part("scalings by question", "scaling", ("fit",)),
    "mixtures": Part("uniform mixtures", "uniform_share", ("fit", "temperatures")),
    "priors": Part("corrections for a prior", "prior", ("fit", "temperatures")),
    "binning": Part("confidence maps", "bins", _PROBABILITIES),
    "min_confidence": Part(
        "abstention thresholds", "min_confidence", (*_PROBABILITIES, "binning", "weights")
    ),
    "set_rules": Part("prediction sets", "sets", (*_PROBABILITIES, "weights")),
}


def invalidate(
    calibration: Calibration, changed: str, buckets: Collection[str] = OPTION_BUCKETS
) -> Calibration:
    """Drop, in these option buckets, every part that depends on what has changed."""
    kept: dict[str, Any] = {}
    for field, part in PARTS.items():
        if changed in part.depends_on:
            entries = getattr(calibration, field).items()
            kept[field] = {
                group: each for group, each in entries if bucket_of(group) not in buckets
            }
    return dataclasses.replace(calibration, **kept)


def dropped_from(calibration: Calibration, old: Calibration) -> Iterator[str]:
    """Say what `old` had and this has not."""
    for field, part in PARTS.items():
        lost = [group for group in getattr(old, field) if group not in getattr(calibration, field)]
        if lost:
            names = brief([group if isinstance(group, str) else group.id for group in lost])
            yield f"dropped the {part.title} of {names}, fitted on the old probabilities"


def changed_buckets(calibration: Calibration, temperatures: Temperatures) -> set[str]:
    old = calibration.temperatures
    return {bucket for bucket in OPTION_BUCKETS if temperatures.at(bucket) != old.at(bucket)}


def bucket_of(group: Group) -> str:
    return group if isinstance(group, str) else group.bucket


def _asked(logits: LogitsLike) -> Column[Asked]:
    pairs = logits.questions.zip(logits.languages).zip(logits.wordings)
    return pairs.map(lambda pair: Asked(*pair[0], pair[1]))


def _own_language(calibration: Calibration, language: str | None) -> Temperatures | None:
    return calibration.languages.get(primary_language(language)) if language else None


def _temperature_name(calibration: Calibration, asked: Asked) -> str:
    own, question = _own_language(calibration, asked.language), asked.question
    is_by_options = question.bucket in (own or calibration.temperatures).by_options
    name = f"temperature of {question.bucket if is_by_options else question.type}"
    return f"{name} in {primary_language(asked.language)}" if own else name


def _as_tuples(value: Any) -> Any:
    """Return a value with tuples in place of the lists and arrays that a user may have given."""
    try:
        hash(value)
    except TypeError:
        if hasattr(value, "tolist"):
            return _as_tuples(value.tolist())
        items = map(_as_tuples, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value
