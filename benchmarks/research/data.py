"""The public data sets, as rows for `evaluate`."""

import csv
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from laya_jax import Figure

Row = dict[str, Any]


def xsid(folder: Path) -> dict[str, list[tuple[str, str]]]:
    """Each language's texts and intents, from the files `<language>.test.conll`."""
    pattern = re.compile(r"^# text ?[=:] ?(.*)\n(?:#.*\n)*?# intent ?[=:] ?(.*)", re.MULTILINE)
    found = {
        file.name.split(".")[0]: pattern.findall(file.read_text("utf-8"))
        for file in sorted(folder.glob("*.test.conll"))
    }
    if "en" not in found:
        raise SystemExit(f"{folder} has no en.test.conll")
    return found


def banking77(file: Path) -> list[tuple[str, str]]:
    with file.open(encoding="utf-8", newline="") as lines:
        return [(row["text"], row["category"]) for row in csv.DictReader(lines)]


def among_others(pairs: Sequence[tuple[str, str]], options: int, limit: int) -> Iterator[Row]:
    """A seeded sample, each asking for its intent among random others."""
    rng, intents = random.Random(0), sorted({intent for _, intent in pairs})
    for text, intent in rng.sample(list(pairs), min(limit, len(pairs))):
        rivals = [other for other in intents if other != intent]
        shown = [intent, *rng.sample(rivals, min(options - 1, len(rivals)))]
        rng.shuffle(shown)
        criteria = [_in_words(name) for name in shown]
        question = {"type": "choice", "instructions": "What is the intent?", "criteria": criteria}
        yield {
            "state": text,
            "questions": {"intent": question},
            "expected": {"intent": _in_words(intent)},
        }


def share(figure: Figure) -> str:
    return f"{figure.value:.2f} ({figure.low:.2f} to {figure.high:.2f})"


def _in_words(intent: str) -> str:
    return re.sub(r"[/_]|(?<=[a-z])(?=[A-Z])", " ", intent).lower()
