"""Remembering how words tokenise.

The library takes over 2 µs a token on one text, which at 512 tokens is nearly as long as the whole
model takes on an H100. Most words of a request were in an earlier one.
"""

import itertools
import re
from typing import Any

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

MOST_WORDS = 100_000
_LONGEST_WORD = 32
_GAP = re.compile(r" (?<=\S )(?=\S)")  # A lone space. Leading with it makes the search quick.
# A text's first word has no space before it, so it is told from the others by being in a tuple.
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
        and not any(" " in token.content and not _is_run(token.content) for token in added)
    )


class WordCache:
    """Gives a tokenizer's own ids, if it `splits_at_spaces`. Safe to call from many threads."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._known: dict[_Word, tuple[int, ...]] = {}

    def encode(self, text: str) -> list[int]:
        first, *rest = _GAP.split(text)
        words: list[_Word] = [(first,), *rest]
        found: list[Any] = list(map(self._known.get, words))
        if missing := [index for index, ids in enumerate(found) if ids is None]:
            fresh = self._tokenise(list({words[index] for index in missing}))
            for index in missing:
                found[index] = fresh[words[index]]
            self._remember(fresh)
        return list(itertools.chain.from_iterable(found))

    def _remember(self, fresh: dict[_Word, list[int]]) -> None:
        if len(self._known) + len(fresh) > MOST_WORDS:
            self._known = {}
            return
        # Tuples of integers are nothing to the garbage collector, where lists would slow it.
        short = (word for word in fresh if len(_spelt(word)) <= _LONGEST_WORD)
        self._known.update({word: tuple(fresh[word]) for word in short})

    def _tokenise(self, words: list[_Word]) -> dict[_Word, list[int]]:
        (encoding,) = self._backend.encode_batch(
            [list(map(_spelt, words))], is_pretokenized=True, add_special_tokens=False
        )
        fresh: dict[_Word, list[int]] = {word: [] for word in words}
        for index, token in zip(encoding.word_ids, encoding.ids, strict=True):
            fresh[words[index or 0]].append(token)
        return fresh


def _spelt(word: _Word) -> str:
    return word[0] if isinstance(word, tuple) else f" {word}"


def _is_run(content: str) -> bool:
    return len(content) > 1 and content.isspace()
