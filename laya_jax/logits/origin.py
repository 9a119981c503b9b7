"""What a table remembers of its questions and of the checkpoint that answered them."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from laya_jax.prompt.questions import Label, QuestionId, QuestionType
from laya_jax.temperatures import option_bucket


def digest_of(text: object) -> int:
    data = str(text).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


class QuestionKey(NamedTuple):
    id: QuestionId | None  # None for another model's outputs that name no question.
    type: QuestionType
    options: tuple[Label, ...]

    @property
    def bucket(self) -> str:
        return option_bucket(self.type, len(self.options))


@dataclasses.dataclass(frozen=True)
class Source:
    """A checkpoint's identity, and the calibration that it served. Empty for other models."""

    model: str | None = None
    subfolder: str | None = None
    revision: str | None = None
    weights: str | None = None  # A digest.
    config: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False, repr=False)
    calibration: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False, repr=False)

    @property
    def name(self) -> str | None:
        return f"{self.model}/{self.subfolder}" if self.subfolder else self.model
