"""Softmax temperatures by question type, option count and language."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from laya_jax.errors import ArgumentError, brief, nearest, suggestion, warn
from laya_jax.prompt.questions import QUESTION_TYPES, QuestionType

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.5, 5.0
_SIZES = {"2": 2, "3-5": 5, "6-10": 10, "11+": math.inf}
OPTION_BUCKETS = tuple(f"{kind}:{size}" for kind in QUESTION_TYPES for size in _SIZES)
_TYPE_OF = {bucket: index // len(_SIZES) for index, bucket in enumerate(OPTION_BUCKETS)}
TABLES = ("temperature", "temperature_by_options")
_LANGUAGE_CODE = re.compile("[a-z]{0,3}|posix")


def option_bucket(kind: QuestionType, option_count: int) -> str:
    """The key that temperatures and thresholds use for such a question, like `choice:3-5`."""
    size = next(size for size, most in _SIZES.items() if option_count <= most)
    return f"{kind}:{size}"


@dataclasses.dataclass(frozen=True)
class Temperatures:
    """One temperature for each question type, and exceptions by option bucket."""

    by_type: tuple[float, ...] = (1.0, 1.0, 1.0)
    by_options: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def at(self, bucket: str) -> float:
        fallback = self.by_type[_TYPE_OF[bucket]]
        temperature = self.by_options.get(bucket, fallback)
        if not 0 < _as_number(temperature) < math.inf:  # An agent's tables can be assigned to.
            raise ArgumentError(
                f"a temperature must be a positive number, not {brief(temperature)}"
            )
        return float(temperature)

    def to_tables(self) -> dict[str, Any]:
        by_options = {bucket: float(value) for bucket, value in self.by_options.items()}
        return dict(zip(TABLES, (list(map(float, self.by_type)), by_options), strict=True))


def table_problems(tables: Mapping[str, Any]) -> list[str]:
    """What is wrong with the shape of `temperature` and `temperature_by_options` in `tables`."""
    by_type, by_options = map(tables.get, TABLES)
    problems = []
    if by_type is not None and not (isinstance(by_type, list | tuple) and len(by_type) == 3):
        problems.append(
            f"'temperature' must list three numbers (choice, score, noul), not {brief(by_type)}"
        )
    if by_options and not isinstance(by_options, Mapping):
        problems.append(f"'temperature_by_options' must be a dict, not {brief(by_options)}")
    return problems


def parse_temperatures(
    tables: Mapping[str, Any], source: str, inherited: Temperatures | None = None
) -> Temperatures:
    """Read both tables, warning about each value that cannot be served as it is."""
    if problems := table_problems(tables):
        raise ArgumentError(f"{source}: {'; '.join(problems)}")
    changes = []

    def served(name: str, raw: Any) -> float:
        number = _as_number(raw)
        value = min(MAX_TEMPERATURE, max(MIN_TEMPERATURE, number)) if math.isfinite(number) else 1.0
        if value != number:
            shown = round(raw, 4) if isinstance(raw, float) else raw
            changes.append(f"{name} = {brief(shown)} is served as {value:g}")
        return value

    raw_types, raw_options = map(tables.get, TABLES)
    by_type = (inherited or Temperatures()).by_type
    if raw_types is not None:
        by_type = tuple(map(served, QUESTION_TYPES, raw_types))
    by_options = {bucket: served(bucket, raw) for bucket, raw in (raw_options or {}).items()}
    if changes:
        warn(
            f"{source}: temperatures must lie between {MIN_TEMPERATURE:g} and {MAX_TEMPERATURE:g}, so "
            f"{', '.join(changes)}; confidence is uncalibrated there"
        )
    for bucket in by_options.keys() - OPTION_BUCKETS:
        warn(f"{source}: {brief(bucket)} is no option bucket{suggestion(bucket, OPTION_BUCKETS)}")
    return Temperatures(by_type, by_options)


def parse_languages(overrides: object, base: Temperatures) -> dict[str, Temperatures]:
    """Read `lang_temperatures`. A language inherits the types' temperatures, not the buckets'."""
    if not isinstance(overrides, Mapping | None):
        raise ArgumentError(f"lang_temperatures must be a dict, not {brief(overrides)}")
    languages = {}
    for lang, tables in (overrides or {}).items():
        source = f"lang_temperatures[{brief(lang)}]"
        if not isinstance(tables, Mapping | None):
            raise ArgumentError(f"{source} must be a dict with the keys {TABLES}")
        for key in (tables or {}).keys() - TABLES:
            warn(f"{source}: the key {brief(key)} is ignored{suggestion(key, TABLES)}")
        languages[primary_language(lang)] = parse_temperatures(tables or {}, source, base)
    return languages


def primary_language(tag: object) -> str:
    """`de` for `de`, `DE-at` and `de_AT`."""
    if not isinstance(tag, str):
        raise ArgumentError(f"a language must be a code such as 'de', not {brief(tag)}")
    return re.split("[-_]", tag.strip())[0].lower()


def language_code_problem(tag: str) -> str | None:
    """In words, if it is not shaped like a code or a locale's name."""
    if _LANGUAGE_CODE.fullmatch(language := primary_language(tag).partition(".")[0]):
        return None
    hint = " (did you mean 'en'?)" * is_misspelt_english(language)
    return f"{brief(tag)} is not a language code such as 'de' or 'pt-BR'{hint}"


def is_misspelt_english(tag: str) -> bool:
    language = primary_language(tag)
    return len(language) > 3 and language != "english" and bool(nearest(language, ["english"], 0.8))


def _as_number(raw: Any) -> float:
    try:
        return math.nan if isinstance(raw, bool) else float(raw)
    except (TypeError, ValueError, OverflowError):
        return math.nan
