"""`laya-jax convert`."""

from pathlib import Path
from typing import Annotated

import typer

from laya_jax.atomic import require_vacant
from laya_jax.cli import options, terminal
from laya_jax.convert.checkpoint import Format, read_checkpoint
from laya_jax.convert.hub import locate


@options.grouped
def convert(
    src: Annotated[str, typer.Argument(help="A checkpoint's folder, hub id or alias.")],
    dst: Annotated[Path, typer.Argument(help="A new folder.")],
    to: Annotated[Format, typer.Option(help="flax is Orbax with Flax names; laya is upstream's.")],
    subfolder: options.Subfolder = None,
    revision: options.Revision = None,
) -> None:
    """Write a checkpoint in the other format, bit for bit."""
    require_vacant(dst)
    folder = locate(src, subfolder=subfolder, revision=revision).folder
    with terminal.stderr.status("Converting"):
        checkpoint = read_checkpoint(folder)
        checkpoint.save(dst, to)
    terminal.say("done", f"{len(checkpoint.weights.tensors)} tensors in {dst}, in the {to} format")
