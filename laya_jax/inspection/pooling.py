"""The encoder's hidden states for many texts: packed many to a line, and pooled on the device."""

import functools
import itertools
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from laya_jax._util.jax_defaults import jax_defaults
from laya_jax._util.waiting import waiting_for
from laya_jax.errors import ArgumentError, brief
from laya_jax.kernels.weights import multiply
from laya_jax.model.batch import Batch
from laya_jax.model.network import DecisionModel
from laya_jax.prompt.tokenizer import BATCH_CHARS, PIECE_CHARS, Tokenizer
from laya_jax.runtime.buckets import Bucket, Ladder, Sizes, pack

Layers = int | Iterable[int] | Literal["all"] | None
Pooling = Literal["mean", "cls"]
_Row = tuple[int, list[int]]  # A text's place among the texts, and its ids.

_LENGTHS = (64, 512, 1024, 2048, 4096, 8192)  # Few, since each is a compile.
_TEXTS_AT_ONCE = 256


def layer_indices(layer: Layers, depth: int) -> NDArray[np.int32] | None:
    """Places among the embeddings and the layers' outputs. One layer gives an array of no axes."""
    if layer is None:
        return None
    if isinstance(layer, str) and layer == "all":
        return np.arange(depth + 1, dtype=np.int32)
    given: Any = layer.tolist() if isinstance(layer, np.ndarray | jax.Array) else layer
    is_several = isinstance(given, Iterable) and not isinstance(given, str | bytes | set)
    listed = list(given) if is_several else [given]
    for index in listed or [given]:
        is_integer = isinstance(index, numbers.Integral) and not isinstance(index, bool)
        if not (is_integer and -depth - 1 <= int(index) <= depth):
            raise ArgumentError(
                f"layer must be an integer from {-depth - 1} to {depth} (0 is the embeddings, and "
                f"the encoder has {depth} layers), a list of those, or 'all', not {brief(index)}"
            )
    return np.array(listed if is_several else given, np.int32) % np.int32(depth + 1)


@jax_defaults()
@waiting_for("embedding texts, which compiles at first")
def pooled_states(
    model: DecisionModel,
    tokenizer: Tokenizer,
    ladder: Ladder,
    texts: Sequence[str],
    *,
    max_length: int,
    layers: NDArray[np.int32] | None,
    pooling: Pooling,
) -> NDArray[np.float32]:
    """[texts, *layers.shape, D]. Beside that, it holds only a few steps' ids and one's states."""
    shape = () if layers is None else layers.shape
    vectors = np.zeros((len(texts), *shape, model.config.width), np.float32)
    run = functools.partial(_run, model, layers, pooling)
    for bucket, lines in _steps(_tokenised(tokenizer, texts, max_length), ladder):
        rows = [row for line in lines for row in line]
        for row, vector in zip(rows, run(bucket, lines), strict=True):
            # One row's overflow spreads along its line, so the fault may be another's.
            is_sound = len(rows) == 1 or np.isfinite(vector).all()
            vectors[row[0]] = vector if is_sound else run(_line_for(len(row[1])), [[row]])[0]
    return vectors


def _tokenised(tokenizer: Tokenizer, texts: Sequence[str], max_length: int) -> Iterator[_Row]:
    backend, start = tokenizer.backend, 0
    room = max(1, max_length - backend.num_special_tokens_to_add(False))
    while heads := [text[:PIECE_CHARS] for text in texts[start : start + _TEXTS_AT_ONCE]]:
        count = sum(total <= BATCH_CHARS for total in itertools.accumulate(map(len, heads)))
        encodings = backend.encode_batch(heads[:count], add_special_tokens=False)
        for index, encoding in enumerate(encodings, start):
            encoding.truncate(room)
            yield index, backend.post_process(encoding).ids
        start += count


def _steps(rows: Iterator[_Row], ladder: Ladder) -> Iterator[tuple[Bucket, list[list[_Row]]]]:
    """Each step's bucket and lines. A job's last rows keep its bucket, which saves a compile."""
    largest = ladder.batched[-1]
    full = largest._replace(lines=largest.lines // ladder.devices)
    smaller = [Bucket(1, length) for length in _LENGTHS[:2] if length < full.tokens]
    waiting: list[_Row] = []
    bucket = None
    while True:
        tokens = sum(full.footprint(len(ids), 1) for _, ids in waiting)
        for row in rows:
            if len(row[1]) > full.length:
                yield _line_for(len(row[1])), [[row]]
                continue
            waiting.append(row)
            if (tokens := tokens + full.footprint(len(row[1]), 1)) > 2 * full.tokens:
                break  # The second step's worth fills the first's gaps.
        if not waiting:
            return
        bucket = bucket or next((it for it in smaller if tokens <= it.tokens), full)
        lines = pack(Sizes([len(ids) for _, ids in waiting], [1] * len(waiting)), bucket)
        yield bucket, [[waiting[index] for index in line] for line in lines]
        taken = {index for line in lines for index in line}
        waiting = [row for index, row in enumerate(waiting) if index not in taken]


def _line_for(tokens: int) -> Bucket:
    return Bucket(1, next(length for length in _LENGTHS if length >= tokens))


def _run(
    model: DecisionModel,
    layers: NDArray[np.int32] | None,
    pooling: Pooling,
    bucket: Bucket,
    lines: list[list[_Row]],
) -> list[NDArray[np.float32]]:
    """Each row's vectors, line after line."""
    tokens, positions, segments = np.zeros((3, *bucket), np.int32)
    for number, line in enumerate(lines):
        edges = itertools.accumulate((len(ids) for _, ids in line), initial=0)
        for slot, (start, stop) in enumerate(itertools.pairwise(edges)):
            place = number, slice(start, stop)
            tokens[place], positions[place] = line[slot][1], np.arange(stop - start)
            segments[place] = slot + 1
    is_pooled = positions == 0 if pooling == "cls" else segments > 0
    batch = Batch(tokens, positions, segments, np.zeros_like(tokens), None, None, None)
    means = np.asarray(_means(model, batch, segments * is_pooled, layers, bucket.rows))
    return [means[number, slot] for number, line in enumerate(lines) for slot in range(len(line))]


@functools.partial(jax.jit, static_argnames="rows")
def _means(
    model: DecisionModel, batch: Batch, pools: jax.Array, layers: jax.Array | None, rows: int
) -> jax.Array:
    """[B, R, *layers.shape, D]. `layers` is an argument, so another layer costs no compile."""
    members = (pools[:, None] == jnp.arange(1, rows + 1)[:, None]).astype(jnp.float32)

    def mean(state: jax.Array) -> jax.Array:
        return multiply("brl,bld->brd", members, state) / members.sum(-1, keepdims=True).clip(1)

    encoded, states = model.encoder(model.encoder.embed(batch.tokens), batch, model.backend)
    if layers is None:
        return mean(encoded)
    return jnp.stack(list(map(mean, states)), axis=2)[:, :, layers]
