"""An unfinished run's state on disk, and telling whether it is this run's."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import safetensors

from laya_jax._util.atomic import atomic_path
from laya_jax._util.files import require_format
from laya_jax.checkpoints.formats import Weights, checksum, write_safetensors
from laya_jax.errors import DataError, warn
from laya_jax.logits.origin import same_weights
from laya_jax.training.config import TrainConfig
from laya_jax.training.step import TrainState

FORMAT, VERSION = "laya-jax-training-state", 2
_KEY = "laya_jax"
# These change how the work is split, not what it is, so a run may resume with others.
_INESSENTIAL = ("remat", "token_budget")


class RunIdentity(NamedTuple):
    model: str  # A digest, as is `data`.
    data: str
    settings: TrainConfig

    def differences(self, saved: Mapping[str, Any]) -> Iterator[str]:
        if not same_weights(saved["model"], self.model):
            yield "another model"
        if saved["data"] != self.data:
            yield "other data"
        # A setting that is newer than the file was at its default.
        old = dataclasses.asdict(TrainConfig()) | saved["settings"]
        for name, value in dataclasses.asdict(self.settings).items():
            if name not in _INESSENTIAL and old[name] != value:
                yield f"{name}={old[name]!r}"


def write_state(file: Path, state: TrainState, identity: RunIdentity) -> None:
    tensors = jax.device_get(_by_name(state))
    header = {
        "format": FORMAT,
        "version": VERSION,
        **identity._asdict(),
        "checksum": checksum(tensors),
    }
    metadata = {_KEY: json.dumps(header, default=dataclasses.asdict)}
    with atomic_path(file) as draft:
        write_safetensors(draft, Weights(tensors, metadata))


def read_state(file: Path, like: TrainState, identity: RunIdentity) -> TrainState:
    """The state on the host, if it is this job's."""
    try:
        with safetensors.safe_open(file, framework="numpy") as stored:
            header = json.loads((stored.metadata() or {}).get(_KEY, "null"))
            require_format(header, FORMAT, VERSION, file)
            if differences := ", ".join(identity.differences(header)):
                raise DataError(f"{file} is from a run with {differences}")
            tensors = {name: stored.get_tensor(name) for name in _by_name(like)}
        if header["version"] == 1:
            warn(f"{file} is of version 1, which has no checksum, so damage to it would not show")
        elif header["checksum"] != checksum(tensors):
            raise DataError(f"{file} is damaged (its tensors do not match their checksum)")
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise DataError(f"{file} is damaged ({error})") from None
    leaves = list(tensors.values())
    if [(a.shape, a.dtype) for a in leaves] != [(a.shape, a.dtype) for a in jax.tree.leaves(like)]:
        raise DataError(f"{file} is damaged (a tensor has the wrong shape or type)")
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _by_name(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
