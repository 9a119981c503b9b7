"""An unfinished run's state on disk, in a folder beside its output."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import safetensors

from laya_jax._util.atomic import atomic_path, remove_abandoned, remove_folder, require_movable
from laya_jax._util.files import StrPath, expanded, require_format
from laya_jax.checkpoints import filenames
from laya_jax.checkpoints.formats import Weights, checksum, write_safetensors
from laya_jax.errors import ArgumentError, DataError, argument, brief, warn
from laya_jax.logits.origin import same_weights
from laya_jax.training.config import TrainConfig
from laya_jax.training.step import TrainState

FORMAT, VERSION = "laya-jax-training-state", 2
_KEY = "laya_jax"
# These change how the work is split, not what it is, so a run may resume with others.
_INESSENTIAL = ("remat", "token_budget")
_REPLACEABLE = {
    *(filenames.SETTINGS, filenames.ENCODER, filenames.TOKENIZER, filenames.SAFETENSORS),
    *(filenames.MANIFEST, filenames.PARAMS, filenames.TRAINING_REPORT, filenames.QUESTIONS),
}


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
    header = {"format": FORMAT, "version": VERSION, "checksum": checksum(tensors)}
    metadata = {_KEY: json.dumps(header | identity._asdict(), default=dataclasses.asdict)}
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


class Workspace:
    def __init__(self, out: StrPath, *, overwrite: bool) -> None:
        """Refuses, before any work, an output that must not be replaced."""
        self.out, self.overwrite = expanded(out).resolve(), overwrite
        self.folder = self.out.with_name(f"{self.out.name}.unfinished")
        self.state_file = self.folder / "state.safetensors"
        self.last_good = self.folder / "last-good"
        self.require_replaceable()

    def require_replaceable(self) -> None:
        out = self.out
        require_movable(out)
        if not out.exists() or (out.is_dir() and not any(out.iterdir())):
            return
        if not (out / filenames.SETTINGS).is_file():
            raise ArgumentError(f"{out} exists and is not a checkpoint; choose a new folder")
        if not self.overwrite:
            raise ArgumentError(
                f"{out} already exists; choose a new folder, or pass {argument('overwrite', True)}"
            )
        if others := sorted({path.name for path in out.iterdir()} - _REPLACEABLE):
            raise ArgumentError(f"replacing {out} would lose {brief(others)}; move them out first")

    def save(self, state: TrainState, identity: RunIdentity) -> None:
        write_state(self.state_file, state, identity)

    def restore(self, like: TrainState, identity: RunIdentity) -> TrainState | None:
        """The saved state of this same job, on the host, if there is one."""
        if not self.state_file.exists():
            return None
        try:
            return read_state(self.state_file, like, identity)
        except DataError as error:
            if self.overwrite:
                return None
            raise DataError(
                f"{error}. To start afresh, pass {argument('overwrite', True)}"
            ) from None

    def remove(self) -> None:
        """Only what a run puts there, in case the folder was someone else's."""
        remove_folder(self.last_good)
        remove_abandoned(self.folder)
        self.state_file.unlink(missing_ok=True)
        if self.folder.is_dir() and not any(self.folder.iterdir()):
            self.folder.rmdir()
