"""What `export` returns."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from laya_jax.display.blocks import Document, Notes, Table
from laya_jax.display.displayable import Displayable
from laya_jax.evaluation.changes import Changes

_HEADER = ("answers", "the same", "mean change in probability", "largest change")
_LARGE_FOR_A_BROWSER = 700e6
_ENOUGH_ANSWERS = 300  # With no change among so many, fewer than 1% change, at 95% confidence.


@dataclasses.dataclass(frozen=True)
class Export(Displayable):
    """An export that has been written and checked. It prints as a short table.

    Attributes:
        folder: Where it lies.
        format: "onnx", "stablehlo" or "web".
        dtype: The type of its matrix products.
        bytes: The size of all its files.
        checked_on: The name of the texts that it was checked on.
        changes: How far its answers on those are from the model's in float32, as served.
    """

    folder: Path
    format: str
    dtype: str
    bytes: int
    checked_on: str
    changes: Changes

    def to_json(self) -> dict[str, Any]:
        """Turn it into plain values.

        Returns:
            A dict of the attributes, which `json.dumps` takes.
        """
        return vars(self) | {"folder": str(self.folder), "changes": self.changes._asdict()}

    def _document(self) -> Document:
        n, changed, share, mean, largest = self.changes
        row = [f"{n:,}", f"{n - changed:,} ({1 - share:.2%})", f"{mean:.3g}", f"{largest:.3g}"]
        table = Table(
            f"Against the model in float32, on {self.checked_on}", _HEADER, [row], labels=0
        )
        lead = f"{self.format} in {self.dtype}, {self.bytes / 1e6:,.1f} MB."
        return Document("Export", lead, [table, Notes(list(self._notes()))])

    def _notes(self) -> Iterator[str]:
        if self.dtype == "float16" and self.format != "stablehlo":
            yield "ONNX Runtime may widen float16 products on a CPU, so a GPU can differ by more."
        if self.format == "web" and self.dtype != "int8" and self.bytes > _LARGE_FOR_A_BROWSER:
            yield "A browser may refuse a model of this size. In int8 it is smaller."
        if self.dtype != "float32" and self.changes.n < _ENOUGH_ANSWERS:
            yield f"These texts are few. Check more of your own to learn what {self.dtype} costs."
