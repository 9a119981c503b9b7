"""What a refit makes stale: whatever was fitted on the probabilities that it changes."""

import dataclasses
from collections.abc import Iterator, Mapping

from laya_jax.calibration.rules import Calibration
from laya_jax.calibration.temperatures import Temperatures
from laya_jax.errors import brief
from laya_jax.prompt.option_buckets import OPTION_BUCKETS


def changed_buckets(calibration: Calibration, temperatures: Temperatures) -> set[str]:
    return {b for b in OPTION_BUCKETS if temperatures.at(b) != calibration.temperatures.at(b)}


def without_fits_on(calibration: Calibration, buckets: set[str]) -> Calibration:
    """Drop what was fitted on these buckets' old probabilities."""

    def fresh(table: Mapping[str, object]) -> dict:
        return {bucket: entry for bucket, entry in table.items() if bucket not in buckets}

    return dataclasses.replace(
        calibration,
        binning=fresh(calibration.binning),
        min_confidence=fresh(calibration.min_confidence),
        set_floors=fresh(calibration.set_floors),
    )


def dropped_from(calibration: Calibration, old: Calibration) -> Iterator[str]:
    """In words, what `old` had and this has not."""
    for what, before, after in (
        ("confidence map", old.binning, calibration.binning),
        ("abstention threshold", old.min_confidence, calibration.min_confidence),
        ("prediction sets", old.set_floors, calibration.set_floors),
    ):
        if lost := [bucket for bucket in before if bucket not in after]:
            yield f"dropped the {what} of {', '.join(lost)}, fitted on the old probabilities"
    if ids := [key.id for key in old.questions if key not in calibration.questions]:
        yield f"dropped the old scaling of the questions {brief(ids)}"
