"""The folder beside the output in which an unfinished run keeps its state."""

from laya_jax._util.atomic import remove_abandoned, remove_folder, require_movable
from laya_jax._util.files import StrPath, expanded
from laya_jax.checkpoints import filenames
from laya_jax.errors import ArgumentError, DataError, argument, brief
from laya_jax.training.state_file import RunIdentity, read_state, write_state
from laya_jax.training.step import TrainState

_REPLACEABLE = {
    *(filenames.SETTINGS, filenames.ENCODER, filenames.TOKENIZER, filenames.SAFETENSORS),
    *(filenames.MANIFEST, filenames.PARAMS, filenames.TRAINING_REPORT, filenames.QUESTIONS),
}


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
