"""Remembering how words tokenise.

The library takes over 2 µs a token on one text, which at 512 tokens is nearly as long as the whole
model takes on an H100. Most words of a request are in the vocabulary or were in an earlier request.
"""

import array
import re
from typing import Any

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

MAX_WORDS = 100_000
_LONGEST_WORD = 32
_FEW_WORDS = 16
_BYTE_LEVEL_SPACE = "Ġ"
_GAP = re.compile(r" (?<=\S )(?=\S)")  # A lone space. Leading with it makes the search quick.
# How a byte-level tokenizer parts letters, digits and marks, which it then never joins.
_ASCII_PARTS = re.compile(r"'(?:[stmd]|re|ve|ll)| ?[A-Za-z]+| ?[0-9]+| ?[!-/:-@\[-`{-~]+")
# A word with no space before it, such as a text's first, is told apart by being in a tuple.
_Word = str | tuple[str]


def splits_at_spaces(backend: tokenizers.Tokenizer) -> bool:
    """Whether a text's ids are sure to be those of its words, one after another."""
    splitter, added = backend.pre_tokenizer, backend.get_added_tokens_decoder().values()
    return (
        isinstance(backend.normalizer, normalizers.NFC | None)
        and isinstance(splitter, pre_tokenizers.ByteLevel)
        and splitter.use_regex
        and not splitter.add_prefix_space
        and isinstance(backend.model, models.BPE)
        and not backend.model.dropout
        and not any(token.rstrip or token.single_word for token in added)
        and not any(_spans_words(token.content) for token in added)
    )


class WordCache:
    """Gives a tokenizer's own ids, if it `splits_at_spaces`. Safe to call from many threads."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._model = backend, backend.model
        # Ids are kept as bytes, which take one memory access to read.
        # Low ids are the commonest words, which then lie together in the processor's cache.
        vocabulary = backend.get_vocab()
        tokens = sorted(vocabulary, key=vocabulary.__getitem__)
        spaced = [token[1:] for token in tokens if token[0] == _BYTE_LEVEL_SPACE]
        common = [word for word in spaced if word.isascii() and word][: MAX_WORDS // 2]
        packed = self._tokenise([f" {word}" for word in common])
        self._common: dict[_Word, bytes] = dict(zip(common, packed, strict=True))
        added = [re.escape(token.content) for token in backend.get_added_tokens_decoder().values()]
        self._added = re.compile("|".join(added))
        self._known = dict(self._common)

    def encode(self, text: str) -> list[int]:
        plain = "  " not in text and text.isprintable()  # Then every space is a gap.
        words: list[Any] = text.split(" ") if plain else _GAP.split(text)
        words[0] = (words[0],)
        found: list[Any] = list(map(self._known.get, words))
        if None in found:
            missing = [index for index, ids in enumerate(found) if ids is None]
            # One by one, words cost three times as much, so a text of new ones goes in whole.
            whole = len(missing) > max(_FEW_WORDS, len(words) // 3)
            for index in missing[:_FEW_WORDS] if whole else missing:
                found[index] = self._learn(words[index])
            if whole:
                found = self._tokenise([text])
        return array.array("i", b"".join(found)).tolist()

    def _learn(self, word: _Word) -> bytes:
        text = word[0] if isinstance(word, tuple) else f" {word}"
        parts = _ASCII_PARTS.findall(text) if len(text) <= _LONGEST_WORD else []
        if "".join(parts) != text or self._added.search(text):
            (ids,) = self._tokenise([text])
        elif len(parts) == 1:  # Nothing is left to do but the merges.
            tokens = self._model.tokenize(text.replace(" ", _BYTE_LEVEL_SPACE))
            ids = array.array("i", [token.id for token in tokens]).tobytes()
        else:
            keys = [part[1:] if part[0] == " " else (part,) for part in parts]
            ids = b"".join([self._known.get(key) or self._learn(key) for key in keys])
        if len(self._known) >= MAX_WORDS:
            self._known = dict(self._common)
        if len(text) <= _LONGEST_WORD:
            self._known[word] = ids
        return ids

    def _tokenise(self, texts: list[str]) -> list[bytes]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [array.array("i", encoding.ids).tobytes() for encoding in encodings]


def _spans_words(token: str) -> bool:
    is_run_of_spaces = len(token) > 1 and token.isspace()
    return not is_run_of_spaces and " " in token
