"""Storing a calibration: in upstream's file, or inside a checkpoint.

The settings hold its temperatures, for upstream. The whole of it lies in the weights' metadata, so
it follows those weights through conversion and the hub, and is not handed on to any that are
trained from them.
"""

import dataclasses
import json
import math
import sys
from collections.abc import Mapping
from typing import Any, get_args, get_type_hints

from laya_jax._util.atomic import write_json
from laya_jax._util.files import StrPath, parse_json, read_json, require_format, require_version
from laya_jax.calibration.calibration import (
    Bins,
    Calibration,
    Group,
    parse_thresholds,
    require_servable,
)
from laya_jax.calibration.origin import QuestionKey, Source, Wording
from laya_jax.calibration.provenance import OWN_KEY, Provenance, Sketch, TrainingRows, Wordings
from laya_jax.calibration.rules import SCORES, SetRule, Transform
from laya_jax.calibration.temperatures import (
    CLAMP,
    parse_languages,
    parse_temperatures,
    passes_clamp,
)
from laya_jax.checkpoints import filenames, hub
from laya_jax.checkpoints.checkpoint import Checkpoint, shareable_settings
from laya_jax.checkpoints.configs import TABLES
from laya_jax.checkpoints.export_manifest import Exported
from laya_jax.errors import CalibrationWarning, CheckpointError, DataError, brief, warn
from laya_jax.prompt.questions import OPTION_BUCKETS

UPSTREAM_VERSION = 2
FORMAT, VERSION = "laya-jax-calibration", 5
_TRANSFORMS = {kind._fields[0]: kind for kind in get_args(Transform)}


def save_calibration(path: StrPath, calibration: Calibration, source: Source) -> None:
    """Write upstream's file, labelled as the fit for `source`, which it names without a path."""
    tables = to_json(require_servable(calibration))
    own = tables.pop(OWN_KEY) | {"model": None, "weights": source.weights, "file": None}
    tables |= {
        "model_id_or_path": source.model and hub.public_name(source.model),
        "subfolder": source.subfolder,
    }
    config = source.config and shareable_settings(source.config)
    write_json(path, {"version": UPSTREAM_VERSION, **tables, "config": config, OWN_KEY: own})


def load_calibration(path: StrPath) -> Calibration:
    """Read a calibration file of ours or of upstream's.

    Args:
        path: The file.

    Returns:
        The calibration.

    Raises:
        DataError: If the file is no valid calibration, or is of a newer version.
    """
    calibration = from_json(read_json(path), str(path))
    provenance = calibration.provenance._replace(file=str(path))
    return dataclasses.replace(calibration, provenance=provenance)


def to_json(calibration: Calibration) -> dict[str, Any]:
    provenance = calibration.provenance
    own = {
        "format": FORMAT,
        "version": VERSION,
        "lang_temperatures": {code: own.to_tables() for code, own in calibration.languages.items()},
        "questions": [
            key._asdict() | scaling._asdict() | _wordings_to_json(provenance.scaled.get(key))
            for key, scaling in calibration.questions.items()
        ],
        "is_clamped": not passes_clamp(calibration.temperatures, *calibration.languages.values()),
        "mixtures": dict(calibration.mixtures),
        "priors": [
            key._asdict() | {"weights": weights} for key, weights in calibration.priors.items()
        ],
        "set_rules": [
            ({"bucket": group} if isinstance(group, str) else group._asdict()) | rule._asdict()
            for group, rule in calibration.set_rules.items()
        ],
        "min_confidence": dict(calibration.min_confidence),
        "promised_for": sorted(calibration.promised_for, key=str),
        "promised_wordings": [
            {"id": name} | _wordings_to_json(wordings)
            for name, wordings in provenance.guaranteed.items()
        ],
        "method": provenance.method,
        "file": provenance.file,
        "model": provenance.fitted_for.weights and provenance.fitted_for.name,
        "weights": provenance.fitted_for.weights,
        "dtype": provenance.dtype,
        "fitted_buckets": None if provenance.buckets is None else sorted(provenance.buckets),
        "fitted_on": provenance.fitted_on.encode(),
        "fitted_on_is_complete": provenance.is_complete,
        "promised_on": provenance.guaranteed_on.encode(),
    }
    binning = {"binning_map": dict(calibration.binning)} if calibration.binning else {}
    return calibration.temperatures.to_tables() | binning | {OWN_KEY: own}


def from_json(document: Any, name: str) -> Calibration:
    if not isinstance(document, Mapping) or document.get("temperature") is None:
        raise DataError(f"{name} is not a calibration file: it has no 'temperature'")
    if isinstance(document.get("version"), int | float):  # Upstream's first version had none.
        require_version(document["version"], UPSTREAM_VERSION, name)
    own = document.get(OWN_KEY, {"format": FORMAT, "version": VERSION})
    require_format(own, FORMAT, VERSION, name)
    clamp = CLAMP if own.get("is_clamped", True) else (sys.float_info.min, math.inf)
    temperatures = parse_temperatures(document, name, clamp=clamp)
    try:
        # Up to version 4, a set that takes the options above a probability had a table of its own.
        floors = _shares_by_bucket(own.get("set_floors"))
        set_rules: dict[Group, SetRule] = {name: SetRule((floors[name],)) for name in floors}
        return Calibration(
            temperatures,
            binning=parse_binning(document.get("binning_map")),
            languages=parse_languages(own.get("lang_temperatures"), temperatures, clamp),
            questions=dict(map(_scaling, own.get("questions", ()))),
            min_confidence=_shares_by_bucket(own.get("min_confidence")),
            promised_for=frozenset(own.get("promised_for", ())),
            provenance=_provenance(document, own),
            mixtures=_shares_by_bucket(own.get("mixtures")),
            priors=dict(map(_prior, own.get("priors", ()))),
            set_rules=set_rules | dict(map(_set_rule, own.get("set_rules", ()))),
        )
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DataError(f"{name} is not a valid calibration file: {error}") from None


def parse_binning(binning_map: Any) -> dict[str, Bins]:
    if not isinstance(binning_map, Mapping | None):
        raise DataError(f"'binning_map' must be a dict by bucket, not {brief(binning_map)}")
    for bucket, entry in (binning_map or {}).items():
        values = entry.get("values") if isinstance(entry, Mapping) else None
        is_whole = values and _are_finite(values) and entry.get("bins") == len(values)
        if not (values and is_whole and 0 <= min(values) <= max(values) <= 1):
            raise DataError(
                f"binning_map[{brief(bucket)}] needs 'bins', and that many 'values' from 0 to 1"
            )
    return dict(binning_map or {})


def served_by(source: Source) -> Calibration:
    """What a checkpoint applied when its logits were recorded; nothing, for other models."""
    return from_json(source.calibration, "the logits") if source.calibration else Calibration()


def _shares_by_bucket(table: Any) -> Mapping[str, float]:
    return parse_thresholds(table) if table else {}


def _scaling(entry: Mapping[str, Any]) -> tuple[QuestionKey, Transform]:
    key = _key(entry)
    kind = _TRANSFORMS[next((name for name in _TRANSFORMS if name in entry), "scale")]
    for field, annotation in get_type_hints(kind).items():
        is_matrix = annotation != tuple[float, ...]
        rows = entry[field] if is_matrix else [entry[field]]
        is_short = is_matrix and len(rows) != len(key.options)
        if is_short or not all(_is_one_each(row, key) for row in rows):
            needed = " and a ".join(kind._fields)
            raise ValueError(f"question {brief(key.id)} needs a {needed} for each option")
    return key, kind(*(entry[field] for field in kind._fields))


def _prior(entry: Mapping[str, Any]) -> tuple[QuestionKey, tuple[float, ...]]:
    key, weights = _key(entry), entry["weights"]
    if not (_is_one_each(weights, key) and min(weights) > 0):
        raise ValueError(f"question {brief(key.id)} needs a positive weight for each option")
    return key, tuple(weights)


def _set_rule(entry: Mapping[str, Any]) -> tuple[Group, SetRule]:
    group = entry.get("bucket") or _key(entry)
    rule = SetRule(tuple(entry["floors"]), *(entry[name] for name in SetRule._fields[1:]))
    counts = (1,) if isinstance(group, str) else (1, len(group.options))
    is_sound = len(rule.floors) in counts and _are_finite((*rule.floors, *rule[2:]))
    if not (is_sound and rule.score in SCORES):
        raise ValueError(f"{brief(rule)} is no rule for the prediction sets of {brief(group)}")
    return group, rule


def _is_one_each(values: Any, key: QuestionKey) -> bool:
    return _are_finite(values) and len(values) == len(key.options)


def _are_finite(values: Any) -> bool:
    return isinstance(values, list | tuple) and all(
        isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf
        for value in values
    )


def _key(entry: Mapping[str, Any]) -> QuestionKey:
    return QuestionKey(entry["id"], entry["type"], tuple(entry["options"]))


def _provenance(document: Mapping[str, Any], own: Mapping[str, Any]) -> Provenance:
    """Version 1 has only the checkpoint's identity, and the precision is there since version 4."""
    buckets, dtype = own.get("fitted_buckets"), own.get("dtype")
    if not isinstance(dtype, str | None):
        raise ValueError(f"'dtype' must name a precision, not {brief(dtype)}")
    return Provenance(
        method=own.get("method"),
        file=own.get("file"),
        fitted_for=Source(
            own.get("model") or document.get("model_id_or_path"),
            None if own.get("model") else document.get("subfolder"),
            weights=own.get("weights"),
            config=document.get("config"),
        ),
        buckets=None if buckets is None else frozenset(buckets),
        fitted_on=Sketch.decode(own.get("fitted_on", "")),
        is_complete=bool(own.get("fitted_on_is_complete")),
        guaranteed_on=Sketch.decode(own.get("promised_on", "")),
        scaled={_key(entry): _wordings(entry) for entry in own.get("questions", ())},
        guaranteed={entry["id"]: _wordings(entry) for entry in own.get("promised_wordings", ())},
        dtype=dtype,
    )


def _wordings(entry: Mapping[str, Any]) -> Wordings:
    return frozenset(map(Wording.from_json, entry.get("wordings", ())))


def _wordings_to_json(wordings: Wordings | None) -> dict[str, Any]:
    return {"wordings": [wording.to_json() for wording in sorted(wordings or ())]}


KEY = filenames.CALIBRATION_KEY


def to_checkpoint(
    calibration: Calibration, source: Source
) -> tuple[dict[str, Any], dict[str, str]]:
    """What to add to the settings of the checkpoint `source`, and to its weights' metadata."""
    for bucket in OPTION_BUCKETS:  # An agent's tables can be assigned anything.
        calibration.temperatures.at(bucket)
    document, provenance = to_json(calibration), calibration.provenance
    # Unnamed, it is for the weights that it lies beside. Another model's fit stays that model's.
    own = dict.fromkeys(("model", "weights", "file"))
    if provenance.is_anothers(source):
        other = provenance.fitted_for
        own |= {"model": other.name and hub.public_name(other.name), "weights": other.weights}
    document[OWN_KEY] |= own
    text = json.dumps(document)
    from_json(json.loads(text), "the agent's calibration")  # Or `load` would refuse it later.
    return calibration.temperatures.to_tables(), {KEY: text}


def from_checkpoint(checkpoint: Checkpoint, name: str) -> Calibration:
    """What the checkpoint serves: its whole calibration if it has one, or else its temperatures."""
    settings, source = checkpoint.settings, f"checkpoint {name}"
    if text := (checkpoint.weights.metadata or {}).get(KEY):
        place = f"the calibration in the weights' metadata ({KEY})"
        try:
            document = parse_json(text, place)
            calibration = from_json(document, place)
        except DataError as error:
            raise CheckpointError(checkpoint.folder, [str(error)]) from None
        if all(settings.get(table) == document.get(table) for table in TABLES):
            return calibration
        warn(
            f"{source}: the temperatures in {filenames.SETTINGS} were changed after it was saved, "
            "so they are served alone, without the rest of the saved calibration",
            CalibrationWarning,
        )
    known = Provenance(fitted_on=TrainingRows.of(settings).calibrated_on)
    return Calibration(parse_temperatures(settings, source), provenance=known)


def from_export(exported: Exported) -> Calibration:
    """An export's lies in a file of its own, which a refit can replace."""
    try:
        found = load_calibration(exported.folder / filenames.CALIBRATION)
    except (DataError, OSError) as error:
        raise CheckpointError(exported.folder, [str(error)]) from None
    return dataclasses.replace(found, provenance=found.provenance._replace(file=None))
