"""Whether a state is English: first by its script, then by py3langid."""

import collections
import functools
import unicodedata
from typing import Any, TypedDict

from py3langid import langid

from laya_jax.routing.prose import passages

_FOREIGN_SCRIPT_SHARE = 0.2
# Short English texts often score highest as Nigerian Pidgin.
_ENGLISH_LIKE = ("en", "pcm")
# In nats, English over the likeliest other language. Between the two, a text is undecided.
_ENGLISH_LEAD, _FOREIGN_LEAD = 0.0, -2.0
_FEW_WORDS, _FEW_WORDS_LEAD = 2, 5.0  # A word or two can be a name, or shared by many languages.
_MIXED_LEAD, _MIXED_WORDS = -15.0, 4
_SCRIPT_NAMES = {"cjk": "han", "hiragana": "kana", "katakana": "kana", "katakana-hiragana": "kana"}


class Detection(TypedDict):
    """The keys are upstream's."""

    script: str  # "unknown" if there are no letters.
    script_profile: dict[str, float]
    language: str | None
    is_english: bool  # True also while undecided in Latin script.
    language_undecided: bool
    diacritic_rate: float
    non_latin_fraction: float
    mixed_segment: str | None  # A foreign line or field in a state that is otherwise English.


def detect_language(state: object) -> Detection:
    """Find a state's script and language, leaving out its keys, code and links.

    Args:
        state: Text, or a dict or list that holds some.

    Returns:
        A dict with `script`, `language`, `is_english`, `language_undecided` and the evidence.

    Example:
        >>> laya_jax.detect_language("Meine Karte wurde gestern gestohlen.")["language"]
        'de'
    """
    parts = passages(state)
    text = unicodedata.normalize("NFKC", " ".join(parts))
    letters = collections.Counter(filter(str.isalpha, text))
    scripts: collections.Counter[str] = collections.Counter()
    for letter, count in letters.items():
        scripts[_script(letter)] += count
    total, foreign = letters.total(), letters.total() - scripts["latin"]
    script = "latin" if total else "unknown"
    if foreign and foreign >= _FOREIGN_SCRIPT_SHARE * total:
        script = next(name for name, _ in scripts.most_common() if name != "latin")

    language, mixed = None, None
    if total:
        language, lead = _identify(text)
        if script == "latin" and lead >= _FOREIGN_LEAD:
            needed = _FEW_WORDS_LEAD if len(text.split()) <= _FEW_WORDS else _ENGLISH_LEAD
            language = "en" if lead > needed else None
            if len(parts) > 1 and (found := _foreign_passage(parts)):
                language, mixed = found
    accented = sum(n for c, n in letters.items() if not c.isascii() and _script(c) == "latin")
    return Detection(
        script=script,
        script_profile={name: round(count / total, 4) for name, count in scripts.items()},
        language=language,
        is_english=language in ("en", None),
        language_undecided=language is None,
        diacritic_rate=round(accented / (total or 1), 4),
        non_latin_fraction=round(foreign / (total or 1), 4),
        mixed_segment=mixed,
    )


def is_english(state: object) -> bool:
    """Tell whether a state is English.

    Args:
        state: As for `detect_language`.

    Returns:
        True if it is, and also if it is in Latin script and its language is in doubt.
    """
    return detect_language(state)["is_english"]


def detect_script(text: str) -> str:
    """Find a text's script.

    Args:
        text: The text.

    Returns:
        A name such as "latin" or "han", or "unknown" if there are no letters.
    """
    return detect_language(text)["script"]


def _foreign_passage(parts: list[str]) -> tuple[str, str] | None:
    for part in parts:
        # Names and addresses are capitalised, and foreign without being prose.
        words = sum(word.islower() for word in part.split())
        unspaced = sum(letter.isalpha() and _script(letter) != "latin" for letter in part) // 2
        if words + unspaced >= _MIXED_WORDS:
            language, lead = _identify(part)
            if lead < _MIXED_LEAD:
                return language, part
    return None


def _identify(text: str) -> tuple[str, float]:
    """The likeliest language other than English, and how far English leads it."""
    ranked = _identifier().rank(text)
    english = next(score for code, score in ranked if code in _ENGLISH_LIKE)
    code, score = next(pair for pair in ranked if pair[0] not in (*_ENGLISH_LIKE, "zxx"))
    return code, english - score


@functools.cache
def _identifier() -> Any:
    """Our own, since the library's shared one can be reconfigured by other code."""
    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE)


@functools.lru_cache(maxsize=8192)
def _script(letter: str) -> str:
    name = unicodedata.name(letter, "other").split()[0].lower()
    return _SCRIPT_NAMES.get(name, name)
