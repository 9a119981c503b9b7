"""Options that several commands share."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from laya_jax._util.atomic import is_stream, require_writable
from laya_jax._util.files import expanded
from laya_jax.agent import Agent
from laya_jax.calibration.file import load_calibration
from laya_jax.checkpoints import filenames
from laya_jax.checkpoints.hub import DEFAULT_REPO
from laya_jax.errors import FLAGS, ArgumentError
from laya_jax.routing.router import Router


def in_panel(panel: str) -> Callable[..., Any]:
    def option(help: str, *names: str, **more: Any) -> Any:
        return typer.Option(*names, help=help, rich_help_panel=panel, **more)

    return option


_model, _data = in_panel("Model"), in_panel("Data")

Model = Annotated[
    str, _model("A folder, hub id or alias; or 'auto' to route by language.", "--model", "-m")
]
Subfolder = Annotated[str | None, _model("Where the checkpoint lies within the model.")]
Revision = Annotated[str | None, _model("A hub commit, branch or tag, or 'reviewed'.")]
Device = Annotated[str | None, _model("cpu, cuda, cuda:1 or tpu. By default, the fastest.")]
DeviceCount = Annotated[int | None, _model("How many devices to split batches over.")]

LabelledQuestions = Annotated[
    Path | None, _data("JSON questions. By default, one from the labels.", "--questions", "-q")
]
TextColumn = Annotated[str | None, _data("The column or field with the text.")]
LabelColumn = Annotated[str | None, _data("The column or field with the label.")]
MaxLen = Annotated[int | None, _data("Tokens allowed to a row.")]
HeadMaxLen = Annotated[
    Any,
    _data(
        "Tokens allowed to a question, or auto for as many as it needs.",
        parser=lambda text: text if text == "auto" else int(text),
        metavar="INTEGER|auto",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
Seed = Annotated[int, typer.Option(help="Fixes every random draw.", min=0)]


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """How to load the model. `grouped` turns each field into an option."""

    model: Model = DEFAULT_REPO
    route: Annotated[
        list[str] | None,
        _model("Route by language, with this source for a name.", metavar="NAME=MODEL"),
    ] = None
    subfolder: Subfolder = None
    revision: Revision = None
    calibration: Annotated[Path | None, _model("A calibration file to apply.")] = None
    device: Device = None
    devices: DeviceCount = None
    dtype: Annotated[str, _model("auto, float32, float16 or bfloat16.")] = "auto"
    kernels: Annotated[str, _model("auto, pallas or xla.")] = "auto"
    pinned_io: Annotated[
        bool, _model("Write ids into pinned memory and poll for logits, on a Hopper GPU.")
    ] = True
    cache: Annotated[bool, _model("Keep compiled steps and unfinished runs on disk.")] = True
    cache_dir: Annotated[
        Path | None, _model("Where. By default, ~/.cache/laya-jax.", envvar="LAYA_JAX_CACHE")
    ] = None

    @property
    def cache_folder(self) -> Path | None:
        if not self.cache:
            return None
        return self.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "laya-jax"

    @property
    def own_questions(self) -> Path | None:
        """The file that `train` leaves in a model's folder."""
        file = expanded(self.model) / (self.subfolder or "") / filenames.QUESTIONS
        return file if file.is_file() else None

    def load(self) -> Agent | Router:
        shared: dict[str, Any] = {"dtype": self.dtype, "kernels": self.kernels}
        shared |= {"device": self.device, "devices": self.devices, "revision": self.revision}
        shared |= {"cache_dir": self.cache_folder, "pinned_io": self.pinned_io}
        if self.route or self.model == "auto":
            return Router(self._routes(), agent_kwargs=shared)
        if self.calibration:
            load_calibration(self.calibration)  # A bad file should not wait for a download.
        return Agent(self.model, subfolder=self.subfolder, calibration=self.calibration, **shared)

    def _routes(self) -> dict[str, str]:
        if self.calibration or self.subfolder or self.model not in (DEFAULT_REPO, "auto"):
            raise ArgumentError(
                "--model, --subfolder and --calibration are for one model, not a router"
            )
        pairs = [route.partition("=") for route in self.route or ()]
        if not all(name and source for name, _, source in pairs):
            raise ArgumentError("write a route as in --route english=my-model")
        return {name: source for name, _, source in pairs}


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter as options, and gather them again.

    Paths also get their `~` expanded, which shells do not do in `--input=~/a.csv`, and
    the library's messages name the options by their flags.
    """
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: it.annotation for name, it in own.items() if dataclasses.is_dataclass(it.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [each for name, it in own.items() for each in fields.get(name, {name: it}).values()]

    @functools.wraps(command)
    def gathering(**values: Any) -> None:
        values |= {name: expanded(it) for name, it in values.items() if isinstance(it, Path)}
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in fields[name]})
        token = FLAGS.set({it.name: f"--{it.name.replace('_', '-')}" for it in flat})
        try:
            command(**values)
        finally:
            FLAGS.reset(token)

    shown: Any = gathering
    shown.__signature__ = inspect.Signature([it.replace(kind=it.KEYWORD_ONLY) for it in flat])
    shown.__annotations__ = {it.name: it.annotation for it in flat}
    return gathering


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse, before any work is done, an output that could not be written or would do harm."""
    taken = {path.resolve(): f"the input {path}" for path in inputs if path and path.is_file()}
    for output in filter(None, outputs):
        target = output.resolve()
        if target in taken:
            raise ArgumentError(f"{output} would overwrite {taken[target]}; choose another file")
        if target.is_dir():
            raise ArgumentError(f"{output} is a folder; name a file")
        if is_stream(output):
            continue
        require_writable(output)
        taken[target] = "another output"


def check_report(path: Path | None, *suffixes: str) -> None:
    if path and path.suffix.lower() not in ("", *suffixes):
        raise ArgumentError(f"cannot write a report as {path.suffix}; use {' or '.join(suffixes)}")
