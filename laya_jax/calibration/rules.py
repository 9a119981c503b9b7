"""`Calibration`: all that stands between raw logits and the probabilities that are served."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from laya_jax._util.languages import language_code_problem, primary_language
from laya_jax.calibration.abstention import Thresholds
from laya_jax.calibration.provenance import Provenance, is_reworded
from laya_jax.calibration.temperatures import Temperatures
from laya_jax.errors import ArgumentError, DataError, brief, require_type, warn
from laya_jax.logits.column import Column
from laya_jax.logits.origin import QuestionKey, Wording
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Floats
from laya_jax.metrics.outcomes import Predictions
from laya_jax.prompt.questions import OPTION_BUCKETS, QuestionId


class Bins(TypedDict):
    """The confidence to report for each equal-width bin of the top probability."""

    bins: int
    values: list[float]


class Scaling(NamedTuple):
    """One question's probabilities are `softmax(scale * centred logits + bias)`.

    Attributes:
        scale: A factor for each option.
        bias: An offset for each option.
    """

    scale: tuple[float, ...]
    bias: tuple[float, ...]


class Rule(NamedTuple):
    """What a calibration does to one question in one language."""

    temperature: float
    scaling: Scaling | None  # Takes the temperature's place.
    bins: Sequence[float] | None
    min_confidence: float | None
    set_floor: float | None


@dataclasses.dataclass(frozen=True)
class Calibration:
    """All that stands between raw logits and the probabilities that are served.

    Upstream can apply the first two fields.

    Attributes:
        temperatures: The softmax temperatures.
        binning: For each option bucket, a map from the top probability to the confidence.
        languages: Temperatures that take the place of those, by language.
        questions: A `Scaling` that takes the temperature's place, by `QuestionKey`.
        min_confidence: For each option bucket, the confidence under which answers abstain.
        set_floors: For each option bucket, the least probability that is in a prediction set.
        promised_for: The ids of the questions that those two were fitted on, if they are known.
        provenance: The model, rows and wordings that it was fitted for. Its form may change.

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
    questions: Mapping[QuestionKey, Scaling] = dataclasses.field(default_factory=dict)
    min_confidence: Mapping[str, float] = dataclasses.field(default_factory=dict)
    set_floors: Mapping[str, float] = dataclasses.field(default_factory=dict)
    promised_for: frozenset[QuestionId] = frozenset()
    provenance: Provenance = dataclasses.field(default=Provenance(), compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("binning", "languages", "questions", "min_confidence", "set_floors"):
            require_type(name, getattr(self, name), Mapping)
        for temperatures in (self.temperatures, *self.languages.values()):
            require_type("temperatures", temperatures, Temperatures, "Temperatures((2, 1, 1))")
        for key, scaling in self.questions.items():
            require_type("a key of questions", key, QuestionKey)
            require_type("a value of questions", scaling, Scaling)

    def apply(self, logits: Logits) -> Predictions:
        """Find what an agent with this calibration would say for each row.

        Args:
            logits: The rows.

        Returns:
            `probabilities` [N, K], and each row's `confidence`, `min_confidence` and `set_floor`.

        Raises:
            InputTypeError: If `logits` is not a `Logits`.
        """
        rules, found = _rules_for(self, require_type("logits", logits, Logits))
        groups = [
            (found[pair], rows)
            for pair, rows in (rules.groups() if self.questions or self.binning else {}).items()
        ]
        scores = logits.values / rules.array(lambda pair: found[pair].temperature)[:, None]
        for rule, rows in groups:
            if rule.scaling:
                raw = logits.values[rows, : len(rule.scaling.bias)].astype(float)
                centred = raw - raw.mean(1, keepdims=True)
                scores[rows, : raw.shape[1]] = centred * rule.scaling.scale + rule.scaling.bias
        probabilities = _softmax(scores)
        confidence = probabilities.max(1, initial=0)
        for rule, rows in groups:
            if rule.bins:
                confidence[rows] = np.take(rule.bins, bin_of(confidence[rows], len(rule.bins)))
        return Predictions(
            probabilities,
            confidence,
            rules.array(lambda pair: found[pair].min_confidence),
            rules.array(lambda pair: found[pair].set_floor),
        )

    @functools.cached_property
    def _scaled_ids(self) -> set[object]:
        return {key.id for key in self.questions}

    @property
    def is_portable(self) -> bool:
        """Whether upstream, given this calibration's file, serves the same probabilities."""
        return not (self.languages or self.questions or isinstance(self, FunctionCalibration))


@dataclasses.dataclass(frozen=True, kw_only=True)
class FunctionCalibration(Calibration):
    """Probabilities from any function of the logits, which cannot be saved or served."""

    function: Callable[[Logits], Floats]

    def apply(self, logits: Logits) -> Predictions:
        probabilities = np.asarray(self.function(logits), float)
        has_shape = probabilities.shape == logits.values.shape
        if not (has_shape and np.allclose(probabilities.sum(1), 1, 0, 1e-3)):
            raise DataError(
                f"a calibration must give probabilities of shape {logits.values.shape} that sum to "
                f"1 in each row, not {brief(probabilities)}"
            )
        return Predictions(*Predictions.plain(probabilities)[:2], *super().apply(logits)[2:])


def require_servable(calibration: Calibration) -> Calibration:
    if isinstance(calibration, FunctionCalibration):
        raise ArgumentError(
            "this calibration is a Python function, so it cannot be saved or served; have its "
            "method return a Calibration"
        )
    return calibration


def rule_for(
    calibration: Calibration,
    question: QuestionKey,
    language: str | None = None,
    wording: Wording | None = None,
    thresholds: Thresholds | None = None,
) -> Rule:
    """`thresholds`, which a caller may give, take the place of the calibration's own."""
    bucket = question.bucket
    own = calibration.languages.get(primary_language(language)) if language else None
    is_unmatched = calibration.languages and not own
    if language and is_unmatched and (problem := language_code_problem(language)):
        warn(f"{problem}, so no language's own temperatures are applied")
    bins = None if own else calibration.binning.get(bucket)  # As upstream has it.
    scaling = calibration.questions.get(question)
    if scaling is None and calibration.questions and question.id in calibration._scaled_ids:
        warn(
            f"question {brief(question.id)} was calibrated with other options, or in another "
            "order, so its own scaling is not applied"
        )
    if scaling and is_reworded(wording, calibration.provenance.scaled.get(question)):
        scaling = None
        warn(
            f"question {brief(question.id)} was calibrated in another wording (its instructions, "
            "descriptions or option_order), so its own scaling is not applied"
        )
    is_guaranteed = bucket in calibration.set_floors or (
        bucket in calibration.min_confidence and not thresholds
    )
    if is_guaranteed and calibration.promised_for and question.id not in calibration.promised_for:
        warn(f"the guarantees were not fitted on {brief(question.id)}, and do not cover it")
    elif is_guaranteed and is_reworded(wording, calibration.provenance.guaranteed.get(question.id)):
        warn(
            f"the guarantees were fitted on another wording of {brief(question.id)}, and do not "
            "cover this one"
        )
    return Rule(
        (own or calibration.temperatures).at(bucket),
        scaling,
        bins["values"] if bins else None,
        thresholds.at(bucket) if thresholds else calibration.min_confidence.get(bucket),
        calibration.set_floors.get(bucket),
    )


def rows_reached(calibration: Calibration, logits: Logits) -> dict[str, int]:
    """For each part that a calibration has, the number of rows that it applies to."""
    if isinstance(calibration, FunctionCalibration):
        return {"function": len(logits)}
    asked, rules = _rules_for(calibration, logits)
    fitted = calibration.provenance.buckets

    def parts(key: tuple[QuestionKey, str | None, Wording | None]) -> list[bool]:
        (question, language, _), rule = key, rules[key]
        by_language = bool(language) and primary_language(language) in calibration.languages
        by_bucket = not by_language and (fitted is None or question.bucket in fitted)
        own = (rule.scaling, rule.bins, rule.min_confidence, rule.set_floor)
        tempered = (it and not rule.scaling for it in (by_bucket, by_language))
        return [*tempered, *(it is not None for it in own)]

    present = {
        "temperatures": fitted is None or fitted,
        "temperatures by language": calibration.languages,
        "scalings by question": calibration.questions,
        "confidence maps": calibration.binning,
        "abstention thresholds": calibration.min_confidence,
        "prediction sets": calibration.set_floors,
    }
    counts = zip(present, asked.array(parts, bool).sum(0).tolist(), strict=True)
    return {part: count for part, count in counts if present[part]}


def _rules_for(calibration: Calibration, logits: Logits) -> tuple[Column[Any], dict[Any, Rule]]:
    """What each row's rule depends on, and the rule for each of those."""
    pairs = logits.questions.zip(logits.languages).zip(logits.wordings)
    asked = pairs.map(lambda pair: (*pair[0], pair[1]))
    return asked, {key: rule_for(calibration, *key) for key in asked.values}


def bin_of(confidence: Floats, bins: int) -> np.ndarray:
    """Closed on the left, as upstream's map is."""
    return np.minimum((confidence * bins).astype(np.intp), bins - 1)


def _softmax(scores: Floats) -> Floats:
    """In place."""
    scores -= scores.max(1, keepdims=True, initial=-np.inf)
    np.exp(scores, out=scores)
    scores /= scores.sum(1, keepdims=True)
    return scores


def changed_buckets(calibration: Calibration, temperatures: Temperatures) -> set[str]:
    return {b for b in OPTION_BUCKETS if temperatures.at(b) != calibration.temperatures.at(b)}


def without_fits_on(calibration: Calibration, buckets: set[str]) -> Calibration:
    """Drop what was fitted on these buckets' old probabilities."""

    def fresh(table: Mapping[str, object]) -> dict:
        return {bucket: entry for bucket, entry in table.items() if bucket not in buckets}

    return dataclasses.replace(
        calibration,
        binning=fresh(calibration.binning),
        min_confidence=fresh(calibration.min_confidence),
        set_floors=fresh(calibration.set_floors),
    )


def dropped_from(calibration: Calibration, old: Calibration) -> Iterator[str]:
    """In words, what `old` had and this has not."""
    for what, before, after in (
        ("confidence map", old.binning, calibration.binning),
        ("abstention threshold", old.min_confidence, calibration.min_confidence),
        ("prediction sets", old.set_floors, calibration.set_floors),
    ):
        if lost := [bucket for bucket in before if bucket not in after]:
            yield f"dropped the {what} of {', '.join(lost)}, fitted on the old probabilities"
    if ids := [key.id for key in old.questions if key not in calibration.questions]:
        yield f"dropped the old scaling of the questions {brief(ids)}"
