"""The folder beside the output in which an unfinished run keeps its state."""

import json
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from laya_jax.convert import layout
from laya_jax.errors import ArgumentError, DataError, brief
from laya_jax.files import StrPath, atomic_path, require_format
from laya_jax.training.step import TrainState

FORMAT, VERSION = "laya-jax-training-state", 1
_REPLACEABLE = {
    *(layout.SETTINGS, layout.ENCODER, layout.TOKENIZER, layout.SAFETENSORS),
    *(layout.MANIFEST, layout.PARAMS, layout.TRAINING_REPORT, layout.QUESTIONS),
}


class Workspace:
    def __init__(self, out: StrPath, *, overwrite: bool) -> None:
        """Refuses, before any work, an output that must not be replaced."""
        self.out, self.overwrite = Path(out).expanduser().resolve(), overwrite
        self.folder = self.out.with_name(f"{self.out.name}.unfinished")
        self.state_file = self.folder / "state.safetensors"
        self.require_replaceable()

    def require_replaceable(self) -> None:
        out = self.out
        if not out.exists() or (out.is_dir() and not any(out.iterdir())):
            return
        if not (out / layout.SETTINGS).is_file():
            raise ArgumentError(f"{out} exists and is not a checkpoint; choose a new folder")
        if not self.overwrite:
            raise ArgumentError(f"{out} already exists; choose a new folder, or pass --overwrite")
        if others := sorted({path.name for path in out.iterdir()} - _REPLACEABLE):
            raise ArgumentError(f"replacing {out} would lose {brief(others)}; move them out first")

    def save(self, state: TrainState, job: str) -> None:
        header = json.dumps({"format": FORMAT, "version": VERSION, "job": job})
        leaves = {name: np.asarray(leaf, order="C") for name, leaf in _by_name(state).items()}
        with atomic_path(self.state_file) as draft:
            try:
                safetensors.numpy.save_file(leaves, draft, {"laya_jax": header})
            except safetensors.SafetensorError as error:
                raise OSError(f"cannot write {self.state_file}: {error}") from None

    def restore(self, like: TrainState, job: str) -> TrainState | None:
        """The saved state of this same job, on the host, if there is one."""
        if not self.state_file.exists():
            return None
        try:
            return read_state(self.state_file, like, job)
        except DataError as error:
            if self.overwrite:
                return None
            raise DataError(f"{error}. To start afresh, pass --overwrite") from None

    def remove(self) -> None:
        """Only what a run puts there, in case the folder was someone else's."""
        shutil.rmtree(self.folder / "last-good", ignore_errors=True)
        for file in (self.state_file, *self.folder.glob(".*.partial")):
            if file.is_dir():
                shutil.rmtree(file)
            file.unlink(missing_ok=True)
        if self.folder.is_dir() and not any(self.folder.iterdir()):
            self.folder.rmdir()


def read_state(file: Path, like: TrainState, job: str) -> TrainState:
    try:
        with safetensors.safe_open(file, framework="numpy") as stored:
            header = json.loads((stored.metadata() or {}).get("laya_jax", "null"))
            require_format(header, FORMAT, VERSION, file)
            if header.get("job") != job:
                raise DataError(f"{file} is from a run with another model, data or settings")
            leaves = [stored.get_tensor(name) for name in _by_name(like)]
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise DataError(f"{file} is damaged ({error})") from None
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _by_name(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
