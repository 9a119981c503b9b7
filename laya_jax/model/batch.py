"""The one form in which rows reach the model: lines of ids, each holding one row or several."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from laya_jax.kernels.mosaic import WGMMA_ROWS
from laya_jax.prompt.prompts import Ids
from laya_jax.prompt.rows import Row

_TOKEN_FIELDS = 5


class Batch(NamedTuple):
    """The model's input: B lines of L tokens, with room in each line for K options and R rows.

    The arrays are int32, NumPy's on the host and JAX's inside a transformation.

    Attributes:
        tokens: [B, L], the token ids.
        positions: [B, L], counted within the token's own row. They rise along it, except where the
            options of the parallel layout start again.
        segments: [B, L], 1 for a line's first row, 2 for its second, and 0 for padding.
        options: [B, L], 1 within a row's first option, 2 within its second, and otherwise 0.
        types: [B, L], the type of the row's question.
        markers: [B, K], where each option's MASK token is, row after row, and then -1.
        starts: [B, R], where each row's CLS token is, and then -1.
    """

    tokens: Any
    positions: Any
    segments: Any
    options: Any
    types: Any
    markers: Any
    starts: Any


def view(buffer: Any, length: int, options: int) -> Batch:
    """The fields of a buffer that holds them side by side, so that one upload moves them."""
    edge = _TOKEN_FIELDS * length
    fields = (buffer[:, start : start + length] for start in range(0, edge, length))
    return Batch._make([*fields, buffer[:, edge : edge + options], buffer[:, edge + options :]])


def unpacked(rows: Sequence[Row]) -> Batch:
    """One row to a line, padded to a multiple of 64 tokens, as the kernels need."""
    length = -(-max(map(len, rows), default=1) // WGMMA_ROWS) * WGMMA_ROWS
    options = max((len(row.prompt.markers) for row in rows), default=1)
    buffer = np.empty((len(rows), buffer_width(length, options, 1)), np.int32)
    return fill(buffer, [[row] for row in rows], length, options)


def buffer_width(length: int, options: int, rows: int) -> int:
    return _TOKEN_FIELDS * length + options + rows


def fill(buffer: Ids, lines: Sequence[Sequence[Row]], length: int, options: int) -> Batch:
    """Overwrite `buffer` with the given lines of rows."""
    buffer[:, : _TOKEN_FIELDS * length] = 0
    buffer[:, _TOKEN_FIELDS * length :] = -1
    batch = view(buffer, length, options)
    for line, rows in enumerate(lines):
        start = slot = 0
        for index, row in enumerate(rows):
            prompt = row.prompt
            middle, stop = start + len(prompt.tokens), start + len(row)
            resume = prompt.positions[-1] + 1
            batch.tokens[line, start:middle] = prompt.tokens
            batch.tokens[line, middle:stop] = row.tail
            batch.positions[line, start:middle] = prompt.positions
            batch.positions[line, middle:stop] = np.arange(resume, resume + len(row.tail))
            batch.segments[line, start:stop] = index + 1
            batch.options[line, start:middle] = prompt.option_ids
            batch.types[line, start:stop] = prompt.type_id
            batch.markers[line, slot : slot + len(prompt.markers)] = prompt.markers + start
            batch.starts[line, index] = start
            start, slot = stop, slot + len(prompt.markers)
    return batch
