"""Finished chunks of a run, kept on disk so that a killed run can resume."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from laya_jax._util.atomic import remove_abandoned
from laya_jax._util.files import StrPath, expanded
from laya_jax.errors import DataError, warn
from laya_jax.logits.table import Logits


class ChunkStore:
    """Each run has a subfolder named by its fingerprint, so runs never mix."""

    def __init__(self, work_dir: StrPath, fingerprint: str) -> None:
        self._folder = expanded(work_dir) / fingerprint
        self.is_whole = True  # Until a chunk cannot be written.

    def finished(self, numbers: Iterable[int]) -> dict[int, Logits]:
        tables = {}
        for number in numbers:
            with contextlib.suppress(OSError, DataError):  # A missing or damaged chunk is rerun.
                tables[number] = Logits.load(self._file(number))
        return tables

    def keep(self, number: int, table: Logits) -> None:
        try:
            if self.is_whole:
                table.save(self._file(number))
        except OSError as error:
            self.is_whole = False
            warn(f"cannot write to {self._folder} ({error.strerror}); this run could not resume")

    def discard(self, numbers: Iterable[int]) -> None:
        with contextlib.suppress(OSError):  # Another process may still have chunks there.
            for number in numbers:
                self._file(number).unlink(missing_ok=True)
            remove_abandoned(self._folder)
            self._folder.rmdir()

    def _file(self, number: int) -> Path:
        return self._folder / f"{number}.npz"
