"""Compiled steps on disk.

JAX's own persistent cache is a global setting, and is keyed by the lowered program, so a hit still
pays for tracing and lowering every kernel. This one is keyed by what went into the program.
"""

import contextlib
import functools
import hashlib
import os
import platform
import stat
import weakref
from pathlib import Path

import flax
import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable

from laya_jax._util.atomic import atomic_file
from laya_jax._util.files import StrPath, expanded
from laya_jax.errors import ArgumentError, brief, warn
from laya_jax.runtime.buckets import Bucket
from laya_jax.runtime.program import Program
from laya_jax.runtime.stats import Counters

MAX_FILES = 128
_SUFFIX = ".laya-step"
_PACKAGE = Path(__file__).parents[1]
# Those that change a compiled step, and that `jax_defaults` does not fix.
_JAX_SETTINGS = (
    "jax_default_matmul_precision",
    "jax_disable_most_optimizations",
    "jax_exec_time_optimization_effort",
    "jax_memory_fitting_effort",
)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# On a CPU, an executable that was loaded saves again without its machine code, silently.
_LOADED: weakref.WeakSet[jax.stages.Compiled] = weakref.WeakSet()


class DiskCache:
    """The steps of one program. Any failure here costs a compile and nothing more."""

    def __init__(self, folder: StrPath, program: Program, model: str, counters: Counters) -> None:
        """`model` must describe all that distinguishes the program from others of this package."""
        self.folder = private_folder(folder)
        self.program = program
        self._counters = counters
        device = program.placement.devices[0]
        self._identity = (
            (model, program.placement.pinned_io),
            [(weight.shape, weight.dtype.name) for weight in program.weight_types],
            [(item.device_kind, item.id) for item in program.placement.devices],
            (jax.__version__, jaxlib.__version__, flax.__version__, np.__version__),
            (device.client.platform_version, source_digest(_PACKAGE)),
            [jax.config.values.get(name) for name in _JAX_SETTINGS],
            # A CPU executable uses the instructions of the machine that compiled it.
            platform.node() if device.platform == "cpu" else None,
            os.environ.get("XLA_FLAGS"),
        )

    def has(self, bucket: Bucket) -> bool:
        return os.path.isfile(self._file(bucket))  # noqa: PTH113 (pathlib raises if it may not look)

    def load(self, bucket: Bucket) -> jax.stages.Compiled | None:
        if not self.has(bucket):
            return None
        file = self._file(bucket)
        try:
            with file.open("rb") as opened:
                if _is_exposed(os.fstat(opened.fileno())):
                    raise PermissionError("another user could have written it")
                stored = opened.read()
            payload = stored[_CHECKSUM_BYTES:]
            if stored[:_CHECKSUM_BYTES] != _checksum(file, payload):
                raise ValueError("the checksum differs")
            devices = self.program.placement.devices
            executable = serialize_executable.deserialize_and_load(
                payload,
                in_tree=jax.tree.structure(((self.program.weight_types, 0), {})),
                out_tree=jax.tree.structure(0),
                backend=devices[0].client,
                execution_devices=devices,
            )
        except Exception:
            self._counters.add(disk_errors=1)
            return None
        with contextlib.suppress(OSError):
            file.touch()  # Marks it as recently used.
        self._counters.add(disk_hits=1)
        _LOADED.add(executable)
        return executable

    def store(self, bucket: Bucket, executable: jax.stages.Compiled) -> None:
        is_cpu = self.program.placement.devices[0].platform == "cpu"
        # JAX's own cache may have loaded it, and does not tell.
        if executable in _LOADED or (is_cpu and jax.config.values["jax_compilation_cache_dir"]):
            return
        file = self._file(bucket)
        try:
            payload, _, _ = serialize_executable.serialize(executable)
            private_folder(self.folder)
            with atomic_file(file, binary=True) as out:
                out.write(_checksum(file, payload) + payload)
            file.chmod(0o600)
        except Exception as error:
            self._counters.add(disk_errors=1)
            warn(f"compiled steps cannot be saved in {self.folder}: {type(error).__name__}")
        with contextlib.suppress(OSError):  # Another process may be pruning too.
            files = sorted(self.folder.glob(f"*{_SUFFIX}"), key=lambda path: path.stat().st_mtime)
            for stale in files[:-MAX_FILES]:
                stale.unlink()

    def _file(self, bucket: Bucket) -> Path:
        key = hashlib.sha256(repr((self._identity, bucket)).encode()).hexdigest()[:32]
        return self.folder / f"{bucket.lines}x{bucket.length}-{key}{_SUFFIX}"


def _checksum(file: Path, payload: bytes) -> bytes:
    return hashlib.sha256(file.name.encode() + payload).digest()


def private_folder(path: StrPath) -> Path:
    """Make the folder if need be. Its files are code, so nobody else may be able to write there."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"cache_dir must be a folder's path, not {brief(path)}")
    folder = expanded(path)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:  # Then nothing is kept, and `store` says so.
        return folder
    if _is_exposed(status):
        raise ArgumentError(
            f"other users can write to the cache folder {folder}, whose files are run as code; "
            f"choose a folder of your own, or run: chmod go-w {folder}"
        )
    return folder


def _is_exposed(status: os.stat_result) -> bool:
    if os.name != "posix":  # Elsewhere, these fields say nothing about who may write.
        return False
    is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return bool(is_open) or status.st_uid not in (os.geteuid(), 0)


@functools.cache
def source_digest(package: Path) -> str:
    """Covers edits that leave the version as it is, as in a checkout."""
    digest = hashlib.sha256()
    for file in sorted(package.rglob("*.py")):
        digest.update(f"{file.relative_to(package)}\0".encode() + file.read_bytes())
    return digest.hexdigest()
