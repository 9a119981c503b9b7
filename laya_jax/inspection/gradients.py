"""The path from a blank state to the real one, and the model's gradient along it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from laya_jax.inspection.quadrature import Floats, Path
from laya_jax.inspection.quantity import Quantity
from laya_jax.kernels.backend import Backend
from laya_jax.model.batch import Batch, unpacked
from laya_jax.model.network import DecisionModel
from laya_jax.model.remat import rematerialised
from laya_jax.prompt.rows import Rows
from laya_jax.runtime.buckets import LENGTHS

_MAX_LINES, _MIN_SLOTS = 8, 16
_CPU_STEP_TOKENS, _STEP_TOKENS = 512, 4096


def in_float32(model: DecisionModel) -> DecisionModel:
    """The same weights on the reference ops. Float16 loses small gradients, and int8 has none."""
    model = rematerialised(model)
    model.backend = Backend(platform=model.backend.platform)
    return model


def slots_for(options: int) -> int:
    """A power of two, so that few numbers of options need a compile of their own."""
    return max(_MIN_SLOTS, 1 << (options - 1).bit_length())


def blank_embedding(model: DecisionModel, pad_id: int | None) -> jax.Array:
    """The padding token's, which means nothing to the model; or if that is zero, the mean one."""
    table = model.encoder.embed.embedding[...]
    if pad_id is not None and np.asarray(padding := table[pad_id], np.float32).std() > 0:
        return padding
    return table.mean(0)


def path_of(
    model: DecisionModel, row: Rows, blank: jax.Array, quantity: Quantity, token_budget: int
) -> Path:
    """For one row. The parts of its slope are the tokens that the row keeps of the state."""
    length = next(length for length in LENGTHS if length >= row.lengths[0])
    line = unpacked(row, length)
    spare = len(quantity.weights) - row.option_counts[0]
    line = line._replace(markers=np.pad(line.markers, [(0, 0), (0, spare)], constant_values=-1))
    first = len(row.prompts[0].tokens)
    state = slice(first, first + row.kept[0])
    most = _CPU_STEP_TOKENS if model.backend.platform == "cpu" else _STEP_TOKENS
    lines = min(_MAX_LINES, max(1, min(most, token_budget) // length))

    def path(places: Sequence[float]) -> tuple[Floats, Floats]:
        progress = np.ones((len(places) + -len(places) % lines, length), np.float32)
        progress[: len(places), state] = np.array(places)[:, None]
        steps = np.split(progress, len(progress) // lines)
        results = [_slopes(model, line, blank, quantity, step) for step in steps]
        values, slopes = (np.concatenate(it, dtype=float) for it in zip(*results, strict=True))
        return values[: len(places)], slopes[: len(places), state]

    return path


@jax.jit
def _slopes(
    model: DecisionModel, line: Batch, blank: jax.Array, quantity: Quantity, progress: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The quantity [B] with each token `progress` [B, L] of the way along, and its gradient."""
    own = model.encoder.embed(line.tokens)
    # The LayerNorm that follows sees directions alone. From a shorter vector, and from zero most
    # of all, the whole turn would happen within the path's first step.
    start = blank * own.std(-1, keepdims=True) / jnp.maximum(blank.std(), 1e-12)
    batch = jax.tree.map(lambda ids: ids.repeat(len(progress), 0), line)

    def total(progress: jax.Array) -> tuple[jax.Array, jax.Array]:
        embeddings = own + (1 - progress[..., None]) * (start - own)
        values = jax.vmap(quantity.at)(model(batch, embeddings=embeddings).logits)
        return values.sum(), values

    slopes, values = jax.grad(total, has_aux=True)(progress)
    return values, slopes
