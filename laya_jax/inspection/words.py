"""Gathering a state's tokens into the words that a reader sees."""

import itertools
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"
_JOINER = "\N{ZERO WIDTH JOINER}"
# These are written without spaces, so a token is the nearest thing to a word.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


class Word(NamedTuple):
    """A word of a state, and how far it moved an answer.

    Attributes:
        text: The word as the state spells it.
        start: Where it begins in the explanation's `text`.
        end: Where it stops there.
        score: What its tokens added to the explained quantity, in that quantity's units.
    """

    text: str
    start: int
    end: int
    score: float


def words_of(
    text: str, spans: Sequence[tuple[int, int]], scores: Sequence[float]
) -> tuple[Word, ...]:
    """From each token's characters and score. Every token counts towards exactly one word."""
    words: list[Word] = []
    unowned = 0.0  # Of blank tokens, which go with the next word, or failing that the last.
    for (start, end), score in zip(spans, scores, strict=True):
        piece = text[start:end]
        if not piece.strip():
            unowned += score
            continue
        start, end = end - len(piece.lstrip()), start + len(piece.rstrip())
        score, unowned = score + unowned, 0.0
        if words and (start < words[-1].end or (start == words[-1].end and _joins(text, start))):
            earlier = words.pop()
            start, end, score = earlier.start, max(end, earlier.end), earlier.score + score
        words.append(Word(text[start:end], start, end, score))
    if words:
        words[-1] = words[-1]._replace(score=words[-1].score + unowned)
    elif spans:
        start, end = min(itertools.chain(*spans)), max(itertools.chain(*spans))
        words.append(Word(text[start:end], start, end, unowned))
    return tuple(words)


def _joins(text: str, at: int) -> bool:
    """Whether the characters on either side of a place belong to one word."""
    before, after = text[at - 1], text[at]
    if unicodedata.category(after).startswith("M") or _JOINER in (before, after):
        return True
    if before in _APOSTROPHES:
        before = text[max(at - 2, 0)]
    elif after in _APOSTROPHES:
        after = text[min(at + 1, len(text) - 1)]
    return _is_spelt(before) and _is_spelt(after)


def _is_spelt(character: str) -> bool:
    is_unspaced = unicodedata.name(character, "").startswith(_UNSPACED)
    return unicodedata.category(character)[0] in "LMN" and not is_unspaced
