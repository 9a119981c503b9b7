"""Turning texts into token ids, quickly and in bounded memory."""

import bisect
import functools
import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import tokenizers

from laya_jax.prompt.word_cache import WordCache, splits_at_spaces

# The library needs about 150 bytes for each character it holds, so long texts go in pieces.
PIECE_CHARS = 65_536
BATCH_CHARS = 4 * PIECE_CHARS
# It makes two containers for each text, and 700 at once would set off a garbage collection.
_BATCH_TEXTS = 256
# A single space between two words starts a new token in byte-level and Metaspace tokenizers alike.
_WORD_GAP = re.compile(r"(?<=\w) (?=\w)")
# One text is spread over the library's threads in parts of this size, so many at a time.
_SHARED_CHARS, _PARTS_AT_ONCE = 1024, 32
_REMEMBERED, _RECURRING_CHARS = 20_000, 1000
_IDS = operator.attrgetter("ids")

Piece = tuple[int, ...]  # Unlike a list, it does not count towards a full garbage collection.


class Tokenizer:
    """Encodes text with no special tokens added. Safe to call from many threads."""

    def __init__(self, backend: tokenizers.Tokenizer, *, cls: str, sep: str, mask: str) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.mask_token = mask
        self.cls_id, self.sep_id, self.mask_id = map(backend.token_to_id, (cls, sep, mask))
        self._recurring: dict[str, Piece] = {}

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer itself puts before and after a text."""
        framed = self.backend.encode("a")
        is_added = framed.special_tokens_mask
        start, stop = is_added.index(0), len(is_added) - is_added[::-1].index(0)
        return framed.ids[:start], framed.ids[stop:]

    @functools.cached_property
    def _words(self) -> WordCache | None:
        return WordCache(self.backend) if splits_at_spaces(self.backend) else None

    def highest_id(self) -> int:
        return max(self.backend.get_vocab().values())

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text."""
        return list(self.encode_each(texts))

    def encode_recurring(self, texts: Sequence[str]) -> list[Piece]:
        """As `encode`, for texts that come again, as options do."""
        known = self._recurring
        found: list[Any] = list(map(known.get, texts))
        if None not in found:
            return found
        missing = list({text: None for text, ids in zip(texts, found, strict=True) if ids is None})
        encoded = dict(zip(missing, map(tuple, self.encode_each(missing)), strict=True))
        if len(known) + len(encoded) > _REMEMBERED:
            known = self._recurring = {}
        known.update({text: ids for text, ids in encoded.items() if len(text) <= _RECURRING_CHARS})
        return list(map(encoded.get, texts, found))

    def encode_each(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """One list at a time. The mask token is blanked, so that text cannot forge a marker."""
        cleaned = [text.replace(self.mask_token, " ") for text in texts]
        # Several texts are spread over the library's threads. One cannot be.
        if len(cleaned) == 1 and self._words:
            return map(self._words.encode, cleaned)
        is_long = len(cleaned) > 1 and sum(map(len, cleaned)) > BATCH_CHARS + PIECE_CHARS
        if is_long or len(cleaned) > _BATCH_TEXTS:
            middle = len(texts) // 2
            halves = map(self.encode_each, (texts[:middle], texts[middle:]))
            return itertools.chain.from_iterable(halves)
        return map(_IDS, self.backend.encode_batch_fast(cleaned, add_special_tokens=False))

    def encode_gradually(self, text: str) -> Iterator[list[int]]:
        """Every id of a text of any length, in runs that are made only as they are drawn."""
        parts = _pieces(text, _SHARED_CHARS)
        while some := list(itertools.islice(parts, _PARTS_AT_ONCE)):
            yield from self.encode_each(some)

    def decode(self, pieces: Sequence[list[int]]) -> list[str]:
        return self.backend.decode_batch(pieces, skip_special_tokens=False)

    def encode_end(self, text: str, keep: int, *, last: bool) -> tuple[list[int], int]:
        """The first (or last) `keep` ids of a long text, and its token count, in bounded memory."""
        kept: list[int] = []
        count = 0
        for piece in _pieces(text):
            (ids,) = self.encode([piece])
            count += len(ids)
            kept = (kept + ids)[-keep:] if last else (kept + ids)[:keep]
        return kept, count

    def spans(self, text: str, keep: int, *, last: bool) -> list[tuple[int, int]]:
        """Where in `text` each of the tokens lies that `encode_end` keeps."""
        kept: list[tuple[int, int]] = []
        start = 0
        for piece in _pieces(text):
            if not keep or (len(kept) == keep and not last):
                break
            found = [(start + first, start + stop) for first, stop in self._offsets(piece)]
            kept = (kept + found)[-keep:] if last else (kept + found)[:keep]
            start += len(piece)
        return kept

    def _offsets(self, text: str) -> list[tuple[int, int]]:
        parts = text.split(self.mask_token)
        # Each mask token shrinks to one space, and what follows is moved back to its own place.
        ends = list(itertools.accumulate(len(part) + 1 for part in parts[:-1]))
        lost = len(self.mask_token) - 1
        spans = self.backend.encode(" ".join(parts), add_special_tokens=False).offsets
        return [
            (a + lost * bisect.bisect_right(ends, a), b + lost * bisect.bisect_right(ends, b))
            for a, b in spans
        ]


def _pieces(text: str, size: int = PIECE_CHARS) -> Iterator[str]:
    start = 0
    while start < len(text):
        limit = start + 4 * PIECE_CHARS
        gap = _WORD_GAP.search(text, start + size, limit)
        stop = gap.start() if gap else limit
        yield text[start:stop]
        start = stop
