"""The step that is compiled for each bucket, and compiling it quickly.

Most of a compile is spent on the Pallas kernels, in two ways. XLA would compile them one after
another, so they are compiled side by side. And lowering them holds the GIL for seconds, so for a
step that nobody is waiting for, another process does it.
"""

import contextlib
import dataclasses
import functools
import gc
import hashlib
import os
import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from laya_jax._util.jax_defaults import jax_defaults
from laya_jax.kernels.backend import Backend
from laya_jax.model import batch
from laya_jax.model.network import DecisionModel
from laya_jax.model.transforms import with_int8_weights, with_stacked_layers
from laya_jax.runtime.buckets import Bucket
from laya_jax.runtime.devices import LINES, Device, Placement, usable_cores
from laya_jax.runtime.transfers import Step, transfers_for

# A flat tuple dispatches about ten times sooner than a module does.
FlatWeights = tuple[jax.Array, ...]
# A pytree with a `backend`, which maps a batch to `logits` and to a vector for each row.
Model = Any

_KERNEL_CALL = re.compile(
    r"stablehlo\.custom_call @(?P<target>mosaic_gpu\w*)\([^)]*\) (?P<settings>\{.*\}) : "
    r"\((?P<inputs>[^)]*)\) -> \(?(?P<outputs>tensor<\w*>(?:, tensor<\w*>)*)"
)
# The kernels' threads fill every core, and would hold up a call for milliseconds at a time.
_BACKGROUND_NICENESS = 10
_PACKAGE = Path(__file__).parents[1]
_exiting = threading.Event()
_helpers: set[subprocess.Popen[bytes]] = set()


class Recipe(NamedTuple):
    """How any process can make a model with shapes for its weights. It also names it on disk."""

    function: Callable[..., Model]
    arguments: tuple[Any, ...]

    def __call__(self) -> Model:
        return self.function(*self.arguments)

    def __repr__(self) -> str:
        return f"{self.function.__qualname__}{self.arguments!r}"


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A model's structure without its weights. Models of one architecture share one `Program`."""

    structure: Any
    weight_types: tuple[jax.ShapeDtypeStruct, ...]
    placement: Placement
    backend: Backend

    def is_like(self, other: "Program") -> bool:
        """Equality, which is too slow for the keys of a cache that every step reads."""
        return vars(self) == vars(other)

    @property
    def lowers_slowly(self) -> bool:
        """Whether its lowering is worth another process, and can be done there without a device."""
        return len(self.placement.devices) == 1 and self.backend.ops.has_mosaic_kernels

    def step(self, bucket: Bucket, weights: FlatWeights, buffer: jax.Array) -> jax.Array:
        """Return each line's option logits, followed by the vector of each of its rows."""
        model = jax.tree.unflatten(self.structure, weights)
        logits, vectors, *_ = model(batch.view(buffer, bucket.length, bucket.option_slots))
        return jnp.concatenate([logits, vectors.reshape(len(buffer), -1)], 1)

    @jax_defaults()
    def compile(self, bucket: Bucket, elsewhere: Recipe | None = None) -> jax.stages.Compiled:
        """Given its model's recipe, another process lowers the step, and leaves us the GIL."""
        exported, kernels = (elsewhere and _lowered_elsewhere(elsewhere, bucket)) or (None, None)
        step: Any = exported.call if exported else self._sharded(bucket)
        transfers = transfers_for(self.placement)
        jitted = jax.jit(transfers.wrap(step, bucket), out_shardings=transfers.sharding)
        _stop_if_exiting()
        traced = jitted.trace(self.weight_types, transfers.input_type(bucket))
        _stop_if_exiting()
        lowered = traced.lower()
        if kernels is None:
            kernels = _kernels_in(lowered.as_text()) if self.backend.ops.has_mosaic_kernels else []
        _stop_if_exiting()
        niceness = _BACKGROUND_NICENESS if elsewhere else 0
        with _compiling_side_by_side(kernels, self.placement.devices[0], niceness):
            return lowered.compile(self.backend.ops.compiler_options)

    def _sharded(self, bucket: Bucket) -> Step:
        step = functools.partial(self.step, bucket)
        if len(self.placement.devices) == 1:
            return step
        # XLA cannot partition a Pallas kernel, so each device is given its lines explicitly.
        lines = PartitionSpec(LINES)
        return jax.shard_map(
            step,
            mesh=self.placement.mesh,
            in_specs=(PartitionSpec(), lines),
            out_specs=lines,
            check_vma=False,
        )


def program_of(model: Model, placement: Placement) -> Program:
    """The model's weights may be shapes alone."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(served, model))
    types = (jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=placement.weights) for w in leaves)
    return _shared_program(structure, tuple(types), placement, model.backend)


def weights_of(model: Model, placement: Placement) -> FlatWeights:
    """Return the weights as the steps of the model's program take them."""
    return tuple(jax.device_put(jax.tree.leaves(served(model)), placement.weights))


@jax_defaults()
def served(model: Model) -> Model:
    """Return a model with the same logits, whose weights are in the form that its ops read best."""
    if not isinstance(model, DecisionModel):
        return model
    ops = model.backend.ops
    model = with_int8_weights(model) if ops.reads_quantised_weights else model
    return with_stacked_layers(model) if ops.reads_stacked_weights else model


_shared_program = functools.lru_cache(maxsize=64)(Program)


@functools.cache
def source_digest(package: Path = _PACKAGE) -> str:
    """Tell one state of the package from another, even within a version, as in a checkout."""
    digest = hashlib.sha256()
    for file in sorted(package.rglob("*.py")):
        digest.update(f"{file.relative_to(package)}\0".encode() + file.read_bytes())
    return digest.hexdigest()


@contextlib.contextmanager
def compiles_cancelled() -> Iterator[None]:
    """Within the block, each compile stops after its present stage, which cannot be interrupted."""
    _exiting.set()
    for helper in list(_helpers):
        helper.kill()
    try:
        yield
    finally:
        _exiting.clear()


def _stop_if_exiting() -> None:
    if _exiting.is_set():
        raise CancelledError


def _kernels_in(module: str) -> list[str]:
    """Return a module of its own for each distinct kernel in a step's, the largest first."""
    kernels = set()
    for call in _KERNEL_CALL.finditer(module):
        inputs, outputs = call["inputs"].split(", "), call["outputs"]
        arguments = [f"%in{index}" for index in range(len(inputs))]
        results = ", ".join(f"%out{index}" for index in range(outputs.count("tensor<")))
        typed = ", ".join(map(": ".join, zip(arguments, inputs, strict=True)))
        kernels.add(
            f"func.func @main({typed}) -> ({outputs}) {{\n"
            f"{results} = stablehlo.custom_call @{call['target']}({', '.join(arguments)}) "
            f"{call['settings']} : ({call['inputs']}) -> ({outputs})\n"
            f"return {results} : {outputs}\n}}"
        )
    return sorted(kernels, key=len, reverse=True)


@contextlib.contextmanager
def _compiling_side_by_side(kernels: list[str], device: Device, niceness: int) -> Iterator[None]:
    """Fill Mosaic's cache of kernels, which lasts the process, while XLA begins on the step.

    JAX does not promise that cache. Without it, or if this fails, the step compiles them as usual.
    """
    waiting = iter(kernels)

    def compile_in_turn() -> None:
        with contextlib.suppress(Exception):
            os.nice(niceness)  # On Linux, where alone these kernels run, this is the thread's own.
            options = jax.extend.backend.get_compile_options(1, 1, [[device.id]])
            for kernel in waiting:
                device.client.compile_and_load(kernel, [device], options)

    # Not a pool, which refuses work once the main thread ends, and would make the exit slow.
    count = min(len(kernels), usable_cores(logical=True))
    threads = [threading.Thread(target=compile_in_turn, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        for thread in threads:
            thread.join()


def _lowered_elsewhere(recipe: Recipe, bucket: Bucket) -> tuple[Any, list[str]] | None:
    """Return the exported step and its kernels, or None if no other process could make them."""
    precision = jax.config.values["jax_default_matmul_precision"]
    request = pickle.dumps((source_digest(), precision, recipe, bucket))
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [
        sys.executable,
        "-P",
        "-c",
        f"import {__name__} as helper; helper.lower_on_request()",
    ]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with _helper_slots(), contextlib.suppress(Exception):
        _stop_if_exiting()
        with subprocess.Popen(command, env=environment, **pipes) as helper:
            _helpers.add(helper)
            try:
                serialised, kernels = pickle.loads(helper.communicate(request)[0])
            finally:
                _helpers.discard(helper)
        return jax.export.deserialize(serialised), kernels
    return None


@functools.cache
def _helper_slots() -> threading.Semaphore:
    return threading.Semaphore(max(1, usable_cores() - 1))


@jax_defaults()
def lower_on_request() -> None:
    """Be the other process: read a request on standard input, and write the lowered step."""
    gc.disable()  # It ends in seconds, and nearly all that it makes lasts until then.
    reply, sys.stdout = sys.stdout.buffer, sys.stderr
    digest, precision, recipe, bucket = pickle.load(sys.stdin.buffer)
    if digest != source_digest():
        sys.exit("the package has changed since the asking process imported it")
    jax.config.update("jax_default_matmul_precision", precision)
    program = program_of(recipe(), Placement((jax.local_devices()[0],)))
    weights = tuple(jax.ShapeDtypeStruct(w.shape, w.dtype) for w in program.weight_types)
    exported = jax.export.export(
        jax.jit(functools.partial(program.step, bucket)),
        platforms=("cuda",),
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")],
    )(weights, jax.ShapeDtypeStruct(bucket.buffer_shape, jnp.int32))
    pickle.dump((exported.serialize(), _kernels_in(exported.mlir_module())), reply)
    reply.flush()
    os._exit(0)  # Tidying JAX away would take a good part of a second.
