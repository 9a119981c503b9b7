"""Making an engine of a checkpoint, or of an export."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from jax.typing import DTypeLike

from laya_jax._util.files import StrPath
from laya_jax._util.waiting import waiting_for
from laya_jax.checkpoints.checkpoint import Checkpoint, Description
from laya_jax.checkpoints.exported import Exported
from laya_jax.checkpoints.tensors import abstract_model, build_model
from laya_jax.errors import ArgumentError, DeviceMemoryError, argument
from laya_jax.inference.engine import Engine
from laya_jax.kernels.backend import choose_backend, dtype_name
from laya_jax.prompt.rows import RowBuilder
from laya_jax.runtime.buckets import default_ladder
from laya_jax.runtime.devices import Placement, choose_placement, when_out_of_memory
from laya_jax.runtime.graph_runner import GraphRunner
from laya_jax.runtime.runner import Runner
from laya_jax.runtime.sessions import RUNTIMES


class EngineOptions(NamedTuple):
    """As `Agent` takes them."""

    placement: Placement
    names_device: bool  # Whether the caller chose the placement.
    dtype: DTypeLike
    kernels: str
    token_budget: int | None
    cache_dir: StrPath | None
    deterministic: bool


def open_checkpoint(checkpoint: Checkpoint, options: EngineOptions) -> Engine:
    config, placement, device = checkpoint.config, options.placement, options.placement.devices[0]
    backend = choose_backend(
        options.kernels,
        options.dtype,
        device,
        head_dims=config.head_dims,
        mlp_width=config.mlp_width,
    )
    ladder = default_ladder(
        device.platform,
        backend.ops.skips_masked_blocks,
        checkpoint.budget.max_len,
        options.token_budget,
        len(placement.devices),
        waits=options.deterministic,
    )
    build = functools.partial(build_model, config, checkpoint.weights.tensors, backend, device)
    no_room = f"{device} has no memory for the weights; free some, or pass device='cpu'"
    with (
        waiting_for(f"loading the weights onto {device}"),
        ThreadPoolExecutor(1) as pool,
        when_out_of_memory(lambda: DeviceMemoryError(no_room)),
    ):
        digest = pool.submit(checkpoint.digest)  # Beside the upload, so that it adds no wait.
        abstract = abstract_model(config, backend)
        runner = Runner(
            abstract, build, placement, ladder, options.cache_dir, options.deterministic
        )
    return Engine(_builder(checkpoint), runner, digest.result())


def open_export(exported: Exported, options: EngineOptions) -> Engine:
    """What the export has settled cannot be asked for otherwise."""
    runtime, (device, *others) = RUNTIMES[exported.graph], options.placement.devices
    if runtime.is_cpu_only and not options.names_device:
        (device,) = choose_placement("cpu", None).devices
    is_auto = isinstance(options.dtype, str) and options.dtype == "auto"
    clashes = {
        "dtype": not is_auto and dtype_name(options.dtype, device.platform) != exported.dtype,
        "kernels": options.kernels not in ("auto", runtime.name),
        "device": runtime.is_cpu_only and device.platform != "cpu",
        "devices": bool(others),
    }
    if asked := [argument(name) for name in clashes if clashes[name]]:
        where = "the CPU" if runtime.is_cpu_only else "one device"
        raise ArgumentError(
            f"{exported.folder} is an export, which {runtime.name} runs in {exported.dtype} on "
            f"{where}; leave out {' and '.join(asked)}, or load the checkpoint itself"
        )
    with waiting_for("opening the graph"):
        runner = GraphRunner(exported, device, options.token_budget)
    return Engine(_builder(exported), runner, exported.digest)


def _builder(model: Description) -> RowBuilder:
    return RowBuilder(model.tokenizer, model.config.option_layout, model.budget)
