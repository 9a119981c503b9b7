"""Options that several commands share."""

import os
from pathlib import Path
from typing import Annotated

import typer


def _about_model(help: str, *names: str, envvar: str | None = None) -> object:
    return typer.Option(*names, help=help, envvar=envvar, rich_help_panel="Model")


Model = Annotated[str, _about_model("A checkpoint's folder, hub id or alias.", "--model", "-m")]
Subfolder = Annotated[str | None, _about_model("Where the checkpoint lies within the model.")]
Revision = Annotated[str | None, _about_model("A hub commit, branch or tag, or 'reviewed'.")]
Device = Annotated[str | None, _about_model("cpu, cuda, cuda:1 or tpu. By default, the fastest.")]
DeviceCount = Annotated[int | None, _about_model("How many devices to split batches over.")]
Dtype = Annotated[str, _about_model("auto, float32, float16 or bfloat16.")]
KernelChoice = Annotated[str, _about_model("auto, pallas or xla.", "--kernels")]
Cache = Annotated[bool, _about_model("Keep compiled steps on disk for the next run.")]
CacheDir = Annotated[
    Path | None, _about_model("Where. By default, ~/.cache/laya-jax.", envvar="LAYA_JAX_CACHE")
]


def cache_folder(enabled: bool, chosen: Path | None) -> Path | None:
    if not enabled:
        return None
    return chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "laya-jax"
