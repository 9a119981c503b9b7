"""A bucket's executable: from memory, from disk, or compiled in a thread of its own."""

import atexit
import contextlib
import functools
import hashlib
import os
import platform
import signal
import stat
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal

import flax
import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable

from laya_jax._util.atomic import atomic_file
from laya_jax._util.cache import LRU
from laya_jax._util.files import StrPath, expanded, own_folder
from laya_jax._util.progress import PATIENCE_SECONDS, Progress, tell_terminal
from laya_jax.errors import ArgumentError, brief, warn
from laya_jax.runtime.buckets import Bucket
from laya_jax.runtime.program import Program, Recipe, compiles_cancelled, source_digest
from laya_jax.runtime.runner import Counters

CacheDir = StrPath | Literal["auto"] | None

# For the whole process, so that agents of one architecture share.
SHARED: LRU[tuple[Program, Bucket], jax.stages.Compiled] = LRU(48)
MAX_DISK_BYTES = 10**9

_SUFFIX = ".laya-step"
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
_lock = threading.Lock()
_running: dict[Hashable, tuple[threading.Thread, Future[Any]]] = {}


class Executables:
    """The steps of one program. A model that was edited into another shape has no `recipe`."""

    def __init__(
        self, program: Program, recipe: Recipe | None, folder: Path | None, counters: Counters
    ) -> None:
        self.program, self._recipe, self._counters = program, recipe, counters
        self._disk = DiskCache(folder, program, recipe, counters) if folder and recipe else None
        self._on_disk: dict[Bucket, bool] = {}
        self._saved: set[Bucket] = set()

    @property
    def compiles_aside(self) -> bool:
        """Whether a compile in the background costs a running call nothing."""
        return self._recipe is not None and self.program.lowers_slowly

    def is_ready(self, bucket: Bucket) -> bool:
        """Whether it can be had without compiling."""
        if (self.program, bucket) in SHARED:
            return True
        if bucket not in self._on_disk:
            self._on_disk[bucket] = bool(self._disk and self._disk.has(bucket))
        return self._on_disk[bucket]

    def start(self, bucket: Bucket, *, is_urgent: bool = False) -> Future[jax.stages.Compiled]:
        """Load or compile it in the background. All who need the same one share the work.

        An urgent one is lowered in this process, which is sooner and slows any other thread.
        """
        elsewhere = self._recipe if self.compiles_aside and not is_urgent else None
        return _in_a_thread((self.program, bucket), lambda: self._build(bucket, elsewhere))

    def get(self, bucket: Bucket) -> jax.stages.Compiled:
        if executable := SHARED.get((self.program, bucket)):
            self._counters.add(hits=1)
        else:
            verb, began = "loading" if self.is_ready(bucket) else "compiling", time.perf_counter()
            with Progress(f"{verb} the model's step for {bucket} tokens"):
                executable = self.start(bucket, is_urgent=True).result()
            self._counters.add(wait_seconds=time.perf_counter() - began)
        if self._disk and bucket not in self._saved:  # Another agent built it.
            self._saved.add(bucket)
            if not self._disk.has(bucket):
                self._disk.store(bucket, executable)
        return executable

    def _build(self, bucket: Bucket, elsewhere: Recipe | None) -> jax.stages.Compiled:
        if executable := SHARED.get((self.program, bucket)):
            return executable
        executable = self._disk.load(bucket) if self._disk else None
        if not executable:
            began = time.perf_counter()
            executable = self.program.compile(bucket, elsewhere)
            self._counters.add(compiles=1, compile_seconds=time.perf_counter() - began)
            if self._disk:
                self._disk.store(bucket, executable)
        self._saved.add(bucket)
        self._on_disk.pop(bucket, None)
        self._counters.add(evictions=SHARED.put((self.program, bucket), executable))
        return executable


class DiskCache:
    """The steps of one program on disk. Any failure here costs a compile and nothing more.

    JAX's own persistent cache is a global setting, and is keyed by the lowered program, so a hit
    still pays for tracing and lowering every kernel. This is keyed by what went into the program.
    """

    def __init__(self, folder: Path, program: Program, recipe: Recipe, counters: Counters) -> None:
        self.folder, self.program, self._counters = folder, program, counters
        device = program.placement.devices[0]
        self._identity = (
            (repr(recipe), program.placement.pinned_io),
            [(weight.shape, weight.dtype.name) for weight in program.weight_types],
            [(item.device_kind, item.id) for item in program.placement.devices],
            (jax.__version__, jaxlib.__version__, flax.__version__, np.__version__),
            (device.client.platform_version, source_digest()),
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
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # In case it was cleared.
            with atomic_file(file, binary=True) as out:
                out.write(_checksum(file, payload) + payload)
            file.chmod(0o600)
        except Exception:
            self._counters.add(disk_errors=1)
        with contextlib.suppress(OSError):  # Another process may be pruning too.
            self._prune()

    def _prune(self) -> None:
        """Keep the most recently used steps that fit the limit."""
        statuses = {file: file.stat() for file in self.folder.glob(f"*{_SUFFIX}")}
        total = 0
        for file in sorted(statuses, key=lambda file: -statuses[file].st_mtime):
            total += statuses[file].st_size
            if total > MAX_DISK_BYTES:
                file.unlink()

    def _file(self, bucket: Bucket) -> Path:
        key = hashlib.sha256(repr((self._identity, bucket)).encode()).hexdigest()[:32]
        return self.folder / f"{bucket.lines}x{bucket.length}-{key}{_SUFFIX}"


def cache_folder(cache_dir: CacheDir) -> Path | None:
    """Make the folder for compiled steps, or return None if there is none that can be trusted.

    Its files are run as code, so nobody else may be able to write there.
    """
    if cache_dir is None:
        return None
    if not isinstance(cache_dir, str | os.PathLike):
        raise ArgumentError(f"cache_dir must be a folder's path or None, not {brief(cache_dir)}")
    is_default = cache_dir == "auto"
    folder = default_cache_dir() if is_default else expanded(cache_dir)
    if folder is None:
        return None
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_exposed(folder.stat()):
            raise PermissionError(f"other users can write there; run: chmod go-w {folder}")
    except OSError as error:
        if not is_default or os.environ.get("LAYA_JAX_CACHE"):
            warn(f"compiled steps are not kept in {folder}: {error}")
        return None
    return folder


def default_cache_dir() -> Path | None:
    chosen = os.environ.get("LAYA_JAX_CACHE")
    return expanded(chosen) if chosen else own_folder("XDG_CACHE_HOME", "~/.cache")


def _checksum(file: Path, payload: bytes) -> bytes:
    return hashlib.sha256(file.name.encode() + payload).digest()


def _is_exposed(status: os.stat_result) -> bool:
    if os.name != "posix":  # Elsewhere, these fields say nothing about who may write.
        return False
    is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return bool(is_open) or status.st_uid not in (os.geteuid(), 0)


def _in_a_thread(key: Hashable, build: Callable[[], Any]) -> Future[Any]:
    """Begin `build` in a thread of its own, unless one with this key is under way."""

    def run() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            settle = functools.partial(future.set_result, build())
        except BaseException as error:
            settle = functools.partial(future.set_exception, error)
        with _lock:
            del _running[key]
            settle()

    with _lock:
        if key not in _running:
            _finish_before_exit()
            future = Future[Any]()
            thread = threading.Thread(target=run, name="laya-jax compile", daemon=True)
            try:
                _running[key] = thread, future
                thread.start()
            except BaseException:  # After Ctrl-C here, the thread may or may not have begun.
                if future.cancel():
                    _running.pop(key, None)
                raise
        return _running[key][1]


def any_running() -> bool:
    with _lock:
        return bool(_running)


def wait_for_all(seconds: float | None = None) -> None:
    """`seconds` limits the wait for each."""
    with _lock:
        threads = [thread for thread, _ in _running.values()]
    for thread in threads:
        thread.join(seconds)


def exit_now(status: int) -> None:
    """End the process without waiting for any thread."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    with compiles_cancelled():
        os._exit(status)


@functools.cache
def _finish_before_exit() -> None:
    @atexit.register
    def _() -> None:
        # A thread that is inside XLA while the interpreter is torn down crashes the process.
        try:
            with compiles_cancelled():
                wait_for_all(PATIENCE_SECONDS)  # No timer, since no thread can be started by now.
                if any_running():
                    tell_terminal("ending a compile before exit; Ctrl-C skips this")
                wait_for_all()
        except KeyboardInterrupt:
            exit_now(128 + signal.SIGINT)
