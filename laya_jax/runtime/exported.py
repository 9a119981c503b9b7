"""Running an exported graph, which takes one row to a line, in ONNX Runtime or XLA."""

import contextlib
import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from laya_jax._util.jax_defaults import jax_defaults
from laya_jax._util.pools import begin_in
from laya_jax._util.progress import Progress
from laya_jax.checkpoints import filenames
from laya_jax.checkpoints.export_manifest import Exported, GraphKind
from laya_jax.errors import CheckpointError, DeviceMemoryError, gist, require_extra
from laya_jax.kernels.backend import Backend
from laya_jax.model import batch, fused
from laya_jax.prompt.rows import Rows
from laya_jax.runtime.buckets import Bucket, Sizes
from laya_jax.runtime.devices import Device, usable_cores
from laya_jax.runtime.runner import Counters, Lines, StepOutput

_CPU_TOKENS, _ACCELERATOR_TOKENS = 512, 16_384  # In a step, unless one row is longer.
_LEAST_LENGTH = 64  # Where each new shape is compiled.
_ATTENTION_BYTES = 2**31  # For one row on a CPU, where running out kills the process.
_MOST_PADDING = 32  # Tokens for a step. More would cost more than another step does.

Session = Callable[[Mapping[str, np.ndarray]], Sequence[np.ndarray]]


class Runtime(NamedTuple):
    name: str
    require: Callable[[], Any]  # Imports what it needs of the "export" extra.
    open: Callable[[Exported, Device], Session]
    bytes_per_score: int  # Attention holds several float32 copies of its scores at once.
    is_cpu_only: bool = False
    compiles: bool = False  # For each shape, so that few shapes are better than little padding.


def import_onnxruntime() -> Any:
    """Its official builds send telemetry, unless they are told not to before they are imported."""
    is_unwanted = os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") == "1"
    onnxruntime = require_extra("onnxruntime", "export")
    if is_unwanted:
        onnxruntime.disable_telemetry_events()  # In case other code imported it first.
    return onnxruntime


def onnx_session(folder: Path) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()  # It would count the whole machine's.
    options.log_severity_level = 4  # Its errors are raised as well.
    return onnxruntime.InferenceSession(
        folder / filenames.ONNX, options, providers=["CPUExecutionProvider"]
    )


def _on_onnx_runtime(exported: Exported, _: Device) -> Session:
    run = functools.partial(onnx_session(exported.folder).run, fused.OUTPUTS)
    return functools.partial(_on_a_new_thread, run) if exported.dtype == "int8" else run


def _on_a_new_thread(run: Session, inputs: Mapping[str, np.ndarray]) -> Sequence[np.ndarray]:
    """ONNX Runtime's int8 kernels trust the AMX tile settings that they once made on a thread.

    After another library has changed them, as PyTorch does in bfloat16, the process would die of an
    illegal instruction.
    """
    with ThreadPoolExecutor(1) as pool:
        return begin_in(pool, functools.partial(run, inputs))()


def _on_xla(exported: Exported, device: Device) -> Session:
    serialised = bytearray((exported.folder / filenames.STABLEHLO).read_bytes())
    step = jax.jit(jax.export.deserialize(serialised).call)
    with np.load(exported.folder / filenames.STABLEHLO_WEIGHTS) as stored:
        weights = jax.device_put(dict(stored), device)
    return jax_defaults()(lambda inputs: jax.device_get(step(weights, inputs)))


RUNTIMES: dict[GraphKind, Runtime] = {
    "onnx": Runtime("onnxruntime", import_onnxruntime, _on_onnx_runtime, 16, is_cpu_only=True),
    "stablehlo": Runtime("stablehlo", lambda: None, _on_xla, 24, compiles=True),
}


class GraphRunner:
    """The `Runner` of an export. Its steps depend on the rows alone, so they are repeatable."""

    steps_in_flight = 1

    def __init__(self, exported: Exported, device: Device, token_budget: int | None) -> None:
        runtime, self._layout = RUNTIMES[exported.graph], exported.config.option_layout
        runtime.require()
        try:
            self._session = runtime.open(exported, device)
        except Exception as error:  # Each runtime has types of its own.
            raise CheckpointError(
                exported.folder, [f"{runtime.name} cannot open the graph: {gist(error)}"]
            ) from None
        on_cpu, self._compiles = device.platform == "cpu", runtime.compiles
        self.step_tokens = token_budget or (_CPU_TOKENS if on_cpu else _ACCELERATOR_TOKENS)
        # One line already fills a CPU's cores, so more would only be more shapes to compile.
        self._most_lines = 1 if on_cpu and runtime.compiles else self.step_tokens
        most_scores = _ATTENTION_BYTES // (runtime.bytes_per_score * exported.config.heads)
        self._longest = math.isqrt(most_scores) if on_cpu else math.inf
        self._compiled: set[Bucket] = set()
        self.backend = Backend(runtime.name, exported.dtype, 0, "as exported", device.platform)
        self.counters = Counters()

    def choose(
        self, sizes: Sizes, previous: Bucket | None, repeatable: bool
    ) -> tuple[Bucket, Lines]:
        """Take the oldest row, with others of about its length."""
        group = next(group for group in self._groups(sizes.tokens) if 0 in group)
        return self._bucket(group, sizes), [[place] for place in group]

    def start(self, bucket: Bucket, rows: Rows, lines: Lines) -> Callable[[], StepOutput]:
        if bucket.length > self._longest:
            raise DeviceMemoryError(
                f"an export holds all of a row's attention scores, so this one takes at most "
                f"{self._longest:,} tokens with padding, not {bucket.length:,}; lower max_len, or "
                "load the checkpoint"
            )
        options = max((rows.option_counts[row] for (row,) in lines), default=1)
        options = bucket.length if self._compiles else options  # A slot costs less than a compile.
        buffer = np.empty((bucket.lines, batch.buffer_width(bucket.length, options, 1)), np.int32)
        batch.fill(buffer, rows, lines, bucket.length, options)
        inputs = fused.from_batch(batch.view(buffer, bucket.length, options), self._layout)

        def wait() -> StepOutput:
            try:
                with self._counting_a_compile(bucket):
                    logits, action_logits = self._session(inputs)
            except Exception as error:
                if "Failed to allocate" in str(error):  # As ONNX Runtime says it.
                    self.shrink(bucket, Sizes([bucket.length], [options]))
                raise
            return StepOutput(logits, action_logits[:, None])

        return wait

    def shrink(self, failed: Bucket, oldest: Sizes) -> None:
        raise DeviceMemoryError(
            f"there is no memory for {failed} tokens; lower max_len or token_budget"
        ) from None

    def warm_up(self, work: Sequence[Sizes] | None, max_len: int) -> None:
        """Run padding in the shapes of those sets of rows, or by default in every shape."""
        if work is None:
            lengths = {self._padded(n, _LEAST_LENGTH) for n in range(1, max_len + 1)}
            lengths = {length for length in lengths if length <= self._longest}
            counts = {self._padded(n) for n in range(1, self.step_tokens // _LEAST_LENGTH + 2)}
            shapes = itertools.product(counts, lengths) if self._compiles else [(1, _LEAST_LENGTH)]
            work = [Sizes([length] * count, [1] * count) for count, length in shapes]
        for sizes in work:
            for bucket in {self._bucket(group, sizes) for group in self._groups(sizes.tokens)}:
                self.start(bucket, Rows.empty(), [])()

    def _groups(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """Yield the rows, longest first, in groups of about one length that each fit a step."""
        group: list[int] = []
        length = padding = 0
        for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            own = self._padded(lengths[row], _LEAST_LENGTH)
            padding += length - own
            is_full = self._padded(len(group) + 1) * length > self.step_tokens
            if group and (is_full or len(group) == self._most_lines or padding > _MOST_PADDING):
                yield group
                group = []
            if not group:
                length, padding = own, 0
            group.append(row)
        yield group

    def _bucket(self, group: Sequence[int], sizes: Sizes) -> Bucket:
        return Bucket(self._padded(len(group)), self._padded(sizes.tokens[group[0]], _LEAST_LENGTH))

    @contextlib.contextmanager
    def _counting_a_compile(self, bucket: Bucket) -> Iterator[None]:
        """Count a shape's first step, whose time is nearly all the compile's."""
        if not self._compiles or bucket in self._compiled:
            yield
            return
        start = time.perf_counter()
        with Progress(f"compiling the step for {bucket} tokens"):
            yield
        seconds = time.perf_counter() - start
        self._compiled.add(bucket)
        self.counters.add(compiles=1, compile_seconds=seconds, wait_seconds=seconds)

    def _padded(self, size: int, least: int = 1) -> int:
        """Round up to a power of two, where each new shape is compiled."""
        return max(least, 1 << (size - 1).bit_length()) if self._compiles else size
