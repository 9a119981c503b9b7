"""The commands that make or serve a model: `train`, `export`, `convert` and `serve`."""

import gc
import ipaddress
import os
import signal
import socket
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import laya_jax
from laya_jax._util.atomic import require_empty
from laya_jax._util.files import expanded
from laya_jax._util.progress import Progress
from laya_jax.checkpoints import filenames
from laya_jax.checkpoints.checkpoint import Format, read_checkpoint, refuse_an_export
from laya_jax.checkpoints.export_manifest import ExportDtype
from laya_jax.checkpoints.hub import DEFAULT_REPO, locate
from laya_jax.cli import options, terminal
from laya_jax.datasets.options import DataOptions, ReadOptions
from laya_jax.errors import ArgumentError, LayaWarning, require_extra
from laya_jax.exports.check import in_passing
from laya_jax.exports.export import ExportFormat
from laya_jax.training import start
from laya_jax.training.config import Scratch, TrainConfig


def train(
    file: Annotated[Path, typer.Argument()],
    *,
    out: Annotated[Path, typer.Option("--out", "-o")],
    model: options.Model = DEFAULT_REPO,
    width: int | None = None,
    layers: int | None = None,
    vocab_size: int | None = None,
    questions: options.QuestionsFile = None,
    validation: Path | None = None,
    overwrite: Annotated[bool, typer.Option("--overwrite")] = False,
    as_json: options.AsJson = False,
    device: str | None = None,
    devices: int | None = None,
    save_seconds: Annotated[float, typer.Option(min=0)] = 300,
    reading: DataOptions,
    learning: TrainConfig,
) -> None:
    """Fine-tune a model on labelled data. If it is killed, the same command resumes.

    Args:
        file: Read labelled data from this file.
        out: Write the trained checkpoint to this new folder.
        model: Start from this checkpoint or ModernBERT backbone, or with scratch from nothing.
        width: Make a model from scratch this wide, in place of 192.
        layers: Give a model from scratch this many encoder layers, in place of 4.
        vocab_size: Learn this many tokens for a model from scratch, in place of 4096.
        questions: Ask the questions in this JSON file, in place of one made from the labels.
        validation: Measure and calibrate on this file, in place of a share of the training data.
        overwrite: Replace a checkpoint at --out, and set aside any other run's unfinished state.
        as_json: Print JSON in place of tables.
        device: Train on cpu, cuda, cuda:1 or tpu, and by default on the fastest that there is.
        devices: Split each micro-batch over this many devices.
        save_seconds: Save the state for resuming after every so many seconds.
    """
    sizes = {"width": width, "layers": layers, "vocab_size": vocab_size}
    given = {name: size for name, size in sizes.items() if size is not None}
    if given and model != "scratch":
        raise ArgumentError("--width, --layers and --vocab-size are for --model scratch")
    refuse_an_export(expanded(model))
    data, held_out = start.read_data(file, validation, questions, reading, learning)
    with terminal.counter("Training") as count:
        result = laya_jax.train(
            Scratch(**given) if given else model,
            data,
            out=out,
            validation=held_out,
            device=device,
            devices=devices,
            overwrite=overwrite,
            save_seconds=save_seconds,
            progress=lambda done, total, loss: count(done, total, f", loss {loss:.3f}"),
            config=learning,
        )
    terminal.present(result, as_json=as_json, saved=[out])


def export(
    model: Annotated[str, typer.Argument()],
    out: Annotated[Path, typer.Argument()],
    *,
    format: ExportFormat = "onnx",
    dtype: ExportDtype = "float32",
    check: Path | None = None,
    questions: options.QuestionsFile = None,
    text_column: options.Columns = None,
    header: bool = True,
    delimiter: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    quotes: bool = True,
    calibration: Path | None = None,
    subfolder: str | None = None,
    revision: str | None = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a model for another runtime, and show how far its answers move.

    Args:
        model: Read the checkpoint from this folder, hub id or alias.
        out: Write the export to this folder, which must be new or empty.
        format: Write an ONNX graph, a StableHLO one, or ONNX with a JavaScript module and a page.
        dtype: Multiply in this type; int8 is the smallest, and usually the quickest on a CPU.
        check: Compare the export with the model on this file's texts, in place of built-in ones.
        questions: Ask the questions in this JSON file, in place of the model's own.
        text_column: Read the texts from this column: a name, a position from 1, or a dotted path.
        header: Take the first row of the texts' table for the columns' names.
        delimiter: Split that table's rows at this character, in place of the one that is found.
        encoding: Decode the texts from this encoding, in place of detecting one.
        sheet: Read the texts from this sheet of a workbook, in place of the first.
        quotes: Take double quotes in that table for quoting; without that, they are text.
        calibration: Export this calibration file in place of the checkpoint's own.
        subfolder: Look for the checkpoint in this folder within the model.
        revision: Fetch this hub commit, branch or tag; "reviewed" is the commit that upstream pins.
        as_json: Print JSON in place of a table.
    """
    # A refusal should not wait for a download.
    if (out / filenames.SETTINGS).is_file():
        raise ArgumentError(f"{out} holds a model; name the model first, and then a new folder")
    require_empty(out)
    refuse_an_export(expanded(model) / (subfolder or ""))
    reading: dict[str, Any] = {"header": header, "delimiter": delimiter, "encoding": encoding}
    reading |= {"sheet": sheet, "quotes": quotes}
    if check is None:
        ReadOptions(**reading).refuse_unused((), "the built-in texts; such flags are for --check")
    agent = in_passing(model, subfolder=subfolder, revision=revision, calibration=calibration)
    reading["text_column"] = text_column
    result = laya_jax.export(agent, out, format, dtype, check=check, questions=questions, **reading)
    terminal.present(result, as_json=as_json, saved=[out])


def convert(
    src: Annotated[str, typer.Argument()],
    dst: Annotated[Path, typer.Argument()],
    to: Format,
    subfolder: str | None = None,
    revision: str | None = None,
) -> None:
    """Write a checkpoint in the other format, bit for bit.

    Args:
        src: Read the checkpoint from this folder, hub id or alias.
        dst: Write the copy to this folder, which must be new or empty.
        to: Write flax, which is Orbax under Flax names, or laya, which is upstream's format.
        subfolder: Look for the checkpoint in this folder within the source.
        revision: Fetch this hub commit, branch or tag; "reviewed" is the commit that upstream pins.
    """
    require_empty(dst)
    folder = locate(src, subfolder=subfolder, revision=revision).folder
    with Progress("converting", at_once=True):
        checkpoint = read_checkpoint(folder)
        checkpoint.save(dst, to)
    terminal.say("done", f"{len(checkpoint.weights.tensors)} tensors in {dst}, in the {to} format")


_DRAIN_SECONDS = 30


def serve(
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    protocol: Literal["laya", "jev"] = "laya",
    queue_size: Annotated[int, typer.Option(min=1)] = 256,
    *,
    loading: options.ModelOptions,
) -> None:
    """Answer over HTTP. If LAYA_API_KEY is set, requests must bear it.

    Args:
        host: Listen on this address.
        port: Listen on this port, or with 0 on any that is free.
        protocol: Reply as upstream Laya does, or with jev as TypeSafe's API does.
        queue_size: Refuse new requests while this many are in progress.
    """
    uvicorn, _ = (require_extra(module, "serve") for module in ("uvicorn", "starlette"))
    from laya_jax.server.app import create_app
    from laya_jax.server.connections import HeaderDeadline

    api_key = os.environ.get("LAYA_API_KEY") or None
    with _bound(host, port) as listener:  # Now, so that a taken port does not wait for a warm-up.
        address, port = listener.getsockname()[:2]
        if not (api_key or ipaddress.ip_address(address).is_loopback):
            terminal.say(
                "warning", f"anyone who reaches {address} may ask; set LAYA_API_KEY", "yellow"
            )
        served = loading.load()
        terminal.say("loaded", "warming up")
        app = create_app(served, protocol=protocol, api_key=api_key, queue_size=queue_size)

        # Warnings about clients' questions would fill the log, and Python's record of them, memory.
        warnings.simplefilter("ignore", LayaWarning)
        # The model's thread waits this long whenever it needs the GIL.
        sys.setswitchinterval(0.0005)
        gc.freeze()
        gc.set_threshold(20_000)  # By default a tenth of the time goes on requests in progress.
        config = uvicorn.Config(
            app,
            http=HeaderDeadline,
            log_level="warning",
            ws="none",
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        server = uvicorn.Server(config)
        # Uvicorn raises the signal again once it has drained.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        listener.listen(config.backlog)
        terminal.say("ready", f"http://{f'[{address}]' if ':' in address else address}:{port}")
        server.run([listener])


def _bound(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        # SO_REUSEADDR allows a quick restart, but on Windows it would share a port that is in use.
        option = getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR)
        listener.setsockopt(socket.SOL_SOCKET, option, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"cannot listen on {host}:{port}: {error}") from None
    return listener
