"""What a calibration was fitted for and on, so that a use beyond that can be pointed out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from laya_jax._util.files import require_format
from laya_jax._util.sharing import seal, unseal
from laya_jax.calibration.origin import QuestionKey, Source, Wording, same_weights
from laya_jax.errors import CalibrationWarning, DataError, brief
from laya_jax.prompt.questions import QuestionId

SKETCH_SIZE = 512  # For each option bucket, whose number is in a hash's top four bits.
BUCKET_SHIFT = np.uint64(60)

OWN_KEY = "laya_jax"  # In upstream's files, which ignores it.
_TRAINING_FORMAT, _TRAINING_VERSION = "laya-jax-training-rows", 2


class MismatchWarning(CalibrationWarning):
    """A calibration was fitted for other weights, or in another precision. Each load says so."""


class Sketch(NamedTuple):
    """The smallest hashes of a set of rows: a sample that any other set can be held to.

    It takes a few kilobytes, and holds none of their texts.
    """

    hashes: tuple[int, ...] = ()
    foreign: tuple[str, ...] = ()  # Records that other users sealed, which are only handed on.

    @classmethod
    def of(cls, hashes: Any) -> "Sketch":
        # Asked for counts, NumPy sorts, which for a million hashes is far quicker than its table.
        ordered, _ = np.unique(np.asarray(hashes, np.uint64), return_counts=True)
        starts = np.searchsorted(ordered, ordered >> BUCKET_SHIFT << BUCKET_SHIFT)
        return cls(tuple(ordered[np.arange(len(ordered)) - starts < SKETCH_SIZE].tolist()))

    @classmethod
    def decode(cls, text: str) -> "Sketch":
        sketch = cls()
        for part in text.split():
            record = unseal(part)
            own = cls(foreign=(part,)) if record is None else cls.of(np.frombuffer(record, "<u8"))
            sketch = sketch.union(own)
        return sketch

    def encode(self) -> str:
        """Seal it for a file, so that nobody else can test a text against it."""
        own = [seal(np.array(self.hashes, "<u8").tobytes())] if self.hashes else []
        return " ".join([*own, *self.foreign])

    def union(self, other: "Sketch") -> "Sketch":
        foreign = tuple(dict.fromkeys(self.foreign + other.foreign))
        return self.of(self.hashes + other.hashes)._replace(foreign=foreign)


Wordings = frozenset[Wording]


class Provenance(NamedTuple):
    """Each part is empty where it is unknown, as it is for upstream's files."""

    method: str | None = None
    file: str | None = None
    fitted_for: Source = Source()
    buckets: frozenset[str] | None = None  # Those whose temperatures were fitted.
    fitted_on: Sketch = Sketch()  # The rows behind the probabilities.
    is_complete: bool = False  # Whether those are all the rows behind its scalings and maps.
    guaranteed_on: Sketch = Sketch()  # The rows behind the guarantees.
    scaled: Mapping[QuestionKey, Wordings] = {}
    guaranteed: Mapping[QuestionId | None, Wordings] = {}
    # The precision of the logits that it was fitted on. `fitted_for` cannot tell it, because an
    # agent puts itself there for temperatures that nobody fitted on its logits.
    dtype: str | None = None

    @property
    def name(self) -> str | None:
        """None for a checkpoint's own temperatures."""
        fit = self.method and f"the {self.method!r} fit"
        return f"{fit} in {self.file}" if fit and self.file else fit or self.file

    def mismatch(self, source: Source) -> str | None:
        """In words, if it was fitted for another checkpoint than this, or in another precision."""
        name = self.name or "the calibration"
        if not self.is_for(source):  # Then the same precision would mend nothing.
            other = f", {brief(self.fitted_for.name)}," if self.fitted_for.name else ""
            return (
                f"{name} was fitted for another checkpoint{other} or other weights; it is "
                f"applied to {brief(source.name)} all the same"
            )
        if self.dtype and source.dtype and self.dtype != source.dtype:
            return (
                f"{name} was fitted in {self.dtype} and is applied in {source.dtype}, so its "
                "probabilities and any guarantees may be off; fit it again on logits from "
                f"{source.dtype}, or run the model in {self.dtype}"
            )
        return None

    def is_anothers(self, source: Source) -> bool:
        """Whether it is a fit for other weights. A checkpoint's own temperatures follow edits."""
        return bool(self.name) and not self.is_for(source)

    def is_for(self, source: Source) -> bool:
        """Whether it was fitted for these weights, as far as is known."""
        own = self.fitted_for
        if own.weights:
            return not source.model or same_weights(own.weights, source.weights)
        names = [(each.model, each.subfolder, each.config) for each in (own, source)]
        return not (own.model and source.model) or names[0] == names[1]


class TrainingRows(NamedTuple):
    """What `train` records in a checkpoint's settings."""

    trained_on: Sketch = Sketch()
    calibrated_on: Sketch = Sketch()

    @classmethod
    def of(cls, settings: Mapping[str, Any] | None) -> "TrainingRows":
        if not (own := (settings or {}).get(OWN_KEY)):
            return cls()
        name = f"the key {OWN_KEY!r} of the checkpoint's settings"
        require_format(own, _TRAINING_FORMAT, _TRAINING_VERSION, name)
        try:
            return cls(*(Sketch.decode(own[field]) for field in cls._fields))
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(f"{name} is damaged ({brief(error)})") from None

    def to_settings(self) -> dict[str, Any]:
        sketches = {field: sketch.encode() for field, sketch in self._asdict().items()}
        return {OWN_KEY: {"format": _TRAINING_FORMAT, "version": _TRAINING_VERSION, **sketches}}


def is_reworded(wording: Wording | None, known: Wordings | None) -> bool:
    return bool(wording and known and wording not in known)
