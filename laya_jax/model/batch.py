"""The one form in which rows reach the model: lines of ids, each holding one row or several."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from laya_jax.kernels.mosaic import WGMMA_ROWS
from laya_jax.prompt.prompts import Ids, Prompt
from laya_jax.prompt.rows import CACHED_PROMPTS, Rows

_TOKEN_FIELDS = 5
_LINES_AT_ONCE = 256  # Bounds the temporary arrays.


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


def unpacked(rows: Rows) -> Batch:
    """One row to a line, padded to a multiple of 64 tokens, as the kernels need."""
    length = -(-max(rows.lengths, default=1) // WGMMA_ROWS) * WGMMA_ROWS
    options = max(rows.option_counts, default=1)
    buffer = np.empty((len(rows), buffer_width(length, options, 1)), np.int32)
    for start in range(0, len(rows), _LINES_AT_ONCE):
        lines = [[row] for row in range(start, len(rows))[:_LINES_AT_ONCE]]
        fill(buffer[start : start + _LINES_AT_ONCE], rows, lines, length, options)
    return view(buffer, length, options)


def buffer_width(length: int, options: int, rows: int) -> int:
    return _TOKEN_FIELDS * length + options + rows


def clear(buffer: Ids, length: int) -> None:
    """Make every line padding."""
    buffer[:, : _TOKEN_FIELDS * length] = 0
    buffer[:, _TOKEN_FIELDS * length :] = -1


def fill(
    buffer: Ids, rows: Rows, lines: Sequence[Sequence[int]], length: int, options: int
) -> None:
    """Overwrite `buffer`, so that each line holds the rows at the given indices."""
    clear(buffer, length)
    fields, edge, begin = _end_to_end(rows, lines), _TOKEN_FIELDS * length, 0
    for target, line in zip(buffer, lines, strict=False):
        *starts, used = itertools.accumulate(map(rows.lengths.__getitem__, line), initial=0)
        own = fields[:, begin : begin + used]
        target[:edge].reshape(_TOKEN_FIELDS, length)[:, :used] = own[:_TOKEN_FIELDS]
        (markers,) = own[_TOKEN_FIELDS].nonzero()
        target[edge : edge + len(markers)] = markers
        target[edge + options : edge + options + len(starts)] = starts
        begin += used


def _end_to_end(rows: Rows, lines: Sequence[Sequence[int]]) -> Ids:
    """[6, T]: the token fields of all the lines' rows with no padding, and a flag on markers."""
    templates, last_column = [], dict[Prompt, int]()
    about: list[int] = []
    begin = columns = 0
    for line in lines:
        for segment, row in enumerate(line, start=1):
            prompt, length = rows.prompts[row], rows.lengths[row]
            if prompt not in last_column:
                templates.append(_template(prompt))
                columns += len(prompt.tokens) + 1
                last_column[prompt] = columns - 1
            about += length, begin + len(prompt.tokens), last_column[prompt], segment
            about += rows.state_starts[row], rows.kept[row]
            begin += length
    by_row = np.array(about, np.int32).reshape(-1, 6).T
    by_token = by_row[1:].repeat(by_row[0], axis=1)
    offset = np.arange(begin, dtype=np.int32) - by_token[0]  # From the state's first token.
    fields = np.concatenate(templates, axis=1).take(by_token[1] + np.minimum(offset, 0), axis=1)
    fields[1] += np.maximum(offset, 0)
    fields[2] = by_token[2]
    in_state = offset.view(np.uint32) < by_token[4].view(np.uint32)  # Negatives wrap around.
    fields[0][in_state] = rows.state_ids.take((by_token[3] + offset)[in_state])
    return fields


@functools.lru_cache(CACHED_PROMPTS)
def _template(prompt: Prompt) -> Ids:
    """[6, P + 1]: a prompt's fields, then a column from which those of the state and SEP start."""
    template = np.zeros((_TOKEN_FIELDS + 1, len(prompt.tokens) + 1), np.int32)
    tokens, positions, _, options, types, is_marker = template
    tokens[:-1], tokens[-1] = prompt.tokens, prompt.tokens[-1]  # A whole prompt ends in SEP too.
    positions[:-1], positions[-1] = prompt.positions, prompt.positions[-1] + 1
    options[:-1], types[:], is_marker[prompt.markers] = prompt.option_ids, prompt.type_id, 1
    return template
