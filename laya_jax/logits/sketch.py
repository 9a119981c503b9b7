"""Remembering which rows something was fitted on, in a few kilobytes and without their texts."""

import base64
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laya_jax.logits.table import Logits
from laya_jax.prompt.questions import QUESTION_TYPES

Hashes = NDArray[np.uint64]

SIZE = 512
# Separate samples of real traffic share a few texts, such as "thanks".
_NEGLIGIBLE_SHARE = 0.02


class Sketch(NamedTuple):
    """The smallest hashes of a set of rows: a sample that any other set can be held to."""

    hashes: tuple[int, ...] = ()

    @classmethod
    def of(cls, hashes: Any) -> "Sketch":
        return cls(tuple(np.unique(np.asarray(hashes, np.uint64))[:SIZE].tolist()))

    @classmethod
    def decode(cls, text: str) -> "Sketch":
        return cls.of(np.frombuffer(base64.b64decode(text, validate=True), "<u8"))

    def encode(self) -> str:
        return base64.b64encode(np.array(self.hashes, "<u8").tobytes()).decode()

    def union(self, other: "Sketch") -> "Sketch":
        return self.of(self.hashes + other.hashes)

    def share_of(self, logits: Logits) -> float:
        """About what share of the table's rows are in the set; 0 if that is negligible."""
        if not self.hashes:
            return 0.0
        known, hashes = np.array(self.hashes, np.uint64), row_hashes(logits)
        sampled = hashes[hashes <= known[-1]] if len(known) == SIZE else hashes
        share = float(np.isin(sampled, known).sum() / max(1, len(sampled)))
        return share if share > _NEGLIGIBLE_SHARE else 0.0


def row_hashes(logits: Logits) -> Hashes:
    """A checkpoint's rows are known by their text, and another model's by their numbers."""
    types = logits.questions.array(lambda key: QUESTION_TYPES.index(key.type), np.uint64)
    has_text = logits.sources.array(lambda source: source.weights is not None, bool)
    values = np.where(np.isfinite(logits.values), logits.values, np.float32(0))[~has_text]
    numbers = values.view(np.uint32) @ _mixed(np.arange(1, 1 + values.shape[1], dtype=np.uint64))
    # Coarse outputs, such as 0.9 and 0.1, recur in any two samples, and so identify no row.
    _, rows, counts = np.unique(numbers, return_index=True, return_counts=True)
    rows = rows[counts == 1]
    ids = np.where(logits.state_digest, logits.state_digest, logits.state_index.astype(np.uint64))
    by_numbers = _mixed(numbers[rows] + _mixed(ids[~has_text][rows]))
    return np.concatenate([text_hashes(logits.state_digest, types)[has_text], by_numbers])


def text_hashes(digests: Any, type_ids: Any) -> Hashes:
    """A text's rows of different types are fitted apart, so they count as different rows."""
    return _mixed(np.asarray(digests, np.uint64) + np.asarray(type_ids, np.uint64))


def _mixed(words: Hashes) -> Hashes:
    """SplitMix64's finaliser. Saved files hold its results, so it must never change."""
    words = (words ^ (words >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> 27)) * np.uint64(0x94D049BB133111EB)
    return (words ^ (words >> 31)).astype(np.uint64)
