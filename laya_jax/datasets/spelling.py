"""Labels and numbers as people and spreadsheets spell them."""

import math
import re
import unicodedata

from laya_jax.prompt.questions import Label

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.ASCII)


def spelling_key(label: Label) -> str:
    """A label without the case, spacing and decimal zeros that people and spreadsheets vary."""
    text = unicodedata.normalize("NFKC", str(label)).casefold().replace("_", " ")
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", " ".join(text.split()))


def as_number(value: object) -> float | None:
    if isinstance(value, str):
        text = value.strip().lower()
        return float(text.replace(",", ".")) if NUMBER.fullmatch(text) else None
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if isinstance(value, float) or value.bit_length() < 1000 else math.inf


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
