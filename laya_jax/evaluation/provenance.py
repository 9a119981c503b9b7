"""What lies behind a report's figures: the models, the questions' wording and the calibration."""

from collections.abc import Iterator, Mapping
from typing import Any

from laya_jax._util.version import __version__
from laya_jax.calibration.file import served_by
from laya_jax.calibration.provenance import TrainingRows
from laya_jax.calibration.rules import Calibration, rows_reached
from laya_jax.logits.origin import Source
from laya_jax.logits.table import Logits

_MAX_QUESTIONS = 100
_OWN = "the checkpoint's own"


def provenance_of(table: Logits, given: Calibration | None) -> dict[str, Any]:
    """For a report's `config`. A calibration that is `given` takes the place of those served."""
    groups = table.sources.groups()
    parts = {
        source: table.take(rows) if len(groups) > 1 else table for source, rows in groups.items()
    }
    if given is None:
        served = [(source, part) for source, part in parts.items() if source.calibration]
        calibrations = [_calibration(served_by(source), part, _OWN) for source, part in served]
    else:
        calibrations = [_calibration(given, table, "the one given")]
    asked = sorted(table.questions.zip(table.wordings).groups().items(), key=lambda g: -len(g[1]))
    return {
        "models": [_model(source, part) for source, part in parts.items()],
        "calibrations": calibrations,
        "questions": [
            {"id": key.id, "type": key.type, "n": len(rows), **wording.to_json()}
            for (key, wording), rows in asked[:_MAX_QUESTIONS]
            if wording
        ],
        "states": int(table.states.max()) + 1,
        "truncated": int(table.truncated.sum()),
        "laya_jax": __version__,
    }


def calibration_notes(config: Mapping[str, Any]) -> Iterator[str]:
    """Which calibration applied, and how far, unless it is only a checkpoint's temperatures."""
    for each in config["calibrations"]:
        if each["name"] != _OWN or len(each["reached"]) > 1:
            reached = ", ".join(f"{part} {rows:,}" for part, rows in each["reached"].items())
            yield (
                f"the calibration is {each['name']}; of {each['n']:,} rows, its parts reached: "
                f"{reached or 'it changes nothing'}"
            )


def in_sample_notes(config: Mapping[str, Any]) -> Iterator[str]:
    """Where a figure is measured on rows that it was tuned on."""
    shares = [("the model was trained", it["trained_share"]) for it in config["models"]]
    for each in config["calibrations"]:
        shares.append(("the calibration was fitted", each["fitted_share"]))
    for what, share in shares:
        if share:
            yield f"{what} on about {share:.0%} of these rows, which flatters the figures"


def _model(source: Source, rows: Logits) -> dict[str, Any]:
    trained = TrainingRows.of(source.config).trained_on.share_of(rows)
    identity = {"name": source.name, "revision": source.revision, "weights": source.weights}
    return identity | {"trained_share": trained}


def _calibration(calibration: Calibration, rows: Logits, unnamed: str) -> dict[str, Any]:
    provenance = calibration.provenance
    return {
        "name": provenance.name or unnamed,
        "fitted_for": provenance.fitted_for.name,
        "n": len(rows),
        "reached": rows_reached(calibration, rows),
        "fitted_share": provenance.fitted_on.union(provenance.promised_on).share_of(rows),
    }
