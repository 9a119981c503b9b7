"""`laya-jax convert`."""

from pathlib import Path
from typing import Annotated

import typer

from laya_jax._util.atomic import require_empty
from laya_jax.checkpoints.checkpoint import Format, read_checkpoint
from laya_jax.checkpoints.hub import locate
from laya_jax.cli import terminal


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
    with terminal.stderr.status("Converting"):
        checkpoint = read_checkpoint(folder)
        checkpoint.save(dst, to)
    terminal.say("done", f"{len(checkpoint.weights.tensors)} tensors in {dst}, in the {to} format")
