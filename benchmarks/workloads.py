"""The requests that every contender is given."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from laya_jax.checkpoints.tokenizer_files import read_tokenizer
from laya_jax.datasets.inputs import read_inputs

QUESTIONS: dict[str, Any] = {
    "team": {
        "type": "choice",
        "instructions": "Which team should handle this?",
        "criteria": ["billing", "technical support", "sales"],
    }
}


def several_questions(count: int) -> dict[str, Any]:
    """Questions of the usual length, which differ in a verb or in their options' order."""
    team, questions = QUESTIONS["team"], dict[str, Any]()
    orders = itertools.permutations(team["criteria"])
    for order, verb in itertools.islice(itertools.product(orders, ("handle", "answer")), count):
        wording = {"instructions": f"Which team should {verb} this?", "criteria": list(order)}
        questions[f"team {len(questions)}"] = team | wording
    return questions


LENGTHS = (48, 64, 176, 512)


def load_tokenizer(model: Path) -> tokenizers.Tokenizer:
    return read_tokenizer(model / "tokenizer")[0].backend


def passages(model: Path, file: Path, lengths: Iterable[int]) -> Iterator[str]:
    """Consecutive passages of a file's texts, each of the given number of tokens."""
    tokenizer = load_tokenizer(model)
    text = " ".join(str(each.state) for each in read_inputs(file))
    offsets, start = tokenizer.encode(text, add_special_tokens=False).offsets, 0
    for length in lengths:
        while True:
            if start + length > len(offsets):
                raise ValueError(f"{file} has too little text: {len(offsets):,} tokens")
            passage = text[offsets[start][0] : offsets[start + length - 1][1]]
            if len(tokenizer.encode(passage, add_special_tokens=False)) == length:
                break
            start += 1  # Cut within a word, it tokenised differently.
        yield passage
        start += length


class Texts:
    """Seeded texts that never repeat, of one-token words and marks so that lengths are exact."""

    def __init__(self, model: Path, seed: int = 0) -> None:
        tokenizer = load_tokenizer(model)
        vocabulary = tokenizer.get_vocab()
        spaced = [
            token for token in sorted(vocabulary, key=vocabulary.__getitem__) if token[0] == "Ġ"
        ]
        words = [f" {token[1:]}" for token in spaced if token[1:].isascii() and token[1:].isalpha()]
        encoded = tokenizer.encode_batch(words, add_special_tokens=False)
        self._words = [word for word, ids in zip(words, encoded, strict=True) if len(ids) == 1]
        # Zipf's law over the tokenizer's own order, which is by frequency.
        self._cumulative = np.cumsum(1 / np.arange(1, len(self._words) + 1))
        self._rng = np.random.default_rng(seed)

    def of(self, words: int) -> str:
        drawn = np.searchsorted(self._cumulative, self._rng.random(words) * self._cumulative[-1])
        pieces = [self._words[index] for index in drawn.tolist()]
        # One in ten is a mark, and never two in a row, which would make one token.
        for index in (1 + 2 * np.flatnonzero(self._rng.random(words // 2) < 0.2)).tolist():
            pieces[index] = ",,..?"[index % 5]
        return "".join(pieces)

    def mixed(self, count: int) -> Iterator[str]:
        """Word counts from lognormal(4.0, 0.9), clipped to 5 to 480."""
        for _ in range(count):
            yield self.of(min(480, max(5, int(self._rng.lognormal(4.0, 0.9)))))
