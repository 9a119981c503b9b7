"""`laya-jax convert`."""

from pathlib import Path
from typing import Annotated

import typer

from laya_jax._util.atomic import require_empty
from laya_jax.checkpoints.checkpoint import Format, read_checkpoint
from laya_jax.checkpoints.hub import locate
from laya_jax.cli import options, terminal


@options.grouped
def convert(
    src: Annotated[str, typer.Argument(help="A checkpoint's folder, hub id or alias.")],
    dst: Annotated[Path, typer.Argument(help="A new folder.")],
    to: Annotated[Format, typer.Option(help="flax is Orbax with Flax names; laya is upstream's.")],
    subfolder: options.Subfolder = None,
    revision: options.Revision = None,
) -> None:
    """Write a checkpoint in the other format, bit for bit."""
    require_empty(dst)
    folder = locate(src, subfolder=subfolder, revision=revision).folder
    with terminal.stderr.status("Converting"):
        checkpoint = read_checkpoint(folder)
        checkpoint.save(dst, to)
    terminal.say("done", f"{len(checkpoint.weights.tensors)} tensors in {dst}, in the {to} format")
