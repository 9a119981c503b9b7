"""The `min_confidence` argument: thresholds under which an answer is flagged."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from laya_jax.errors import ArgumentError, brief, suggestion
from laya_jax.prompt.questions import OPTION_BUCKETS
from laya_jax.prompt.states import plain_scalar

MinConfidence = float | Mapping[str, float]
ABSTAIN_ALWAYS = 1.0001  # The next rounded confidence after the highest there can be.
_KEYS = (*OPTION_BUCKETS, "default")


@dataclasses.dataclass(frozen=True)
class Thresholds:
    by_bucket: Mapping[str, float]

    def at(self, bucket: str) -> float:
        return self.by_bucket.get(bucket, self.by_bucket.get("default", 0.0))


def parse_thresholds(min_confidence: MinConfidence) -> Thresholds:
    if not isinstance(min_confidence, Mapping):
        return Thresholds({"default": _threshold(min_confidence, "min_confidence")})
    if not min_confidence:
        raise ArgumentError("min_confidence is an empty dict; leave it out to accept every answer")
    by_bucket = {}
    for key, value in min_confidence.items():
        if key not in _KEYS:
            raise ArgumentError(
                "min_confidence is keyed by 'default' or a bucket such as 'choice:3-5', "
                f"not {brief(key)}{suggestion(key, _KEYS)}"
            )
        by_bucket[key] = _threshold(value, f"min_confidence[{key!r}]")
    return Thresholds(by_bucket)


def _threshold(value: Any, name: str) -> float:
    value = plain_scalar(value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not (0 <= value <= 1 or value == ABSTAIN_ALWAYS):
        raise ArgumentError(f"{name} must be a number from 0 to 1, not {brief(value)}")
    return float(value)
