"""A bias, and optionally a scale, for each option of a fixed question."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from laya_jax._util.jax_defaults import jax_defaults
from laya_jax.calibration.rules import Scaling
from laya_jax.logits.column import Indices
from laya_jax.logits.origin import QuestionKey
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Floats, Resampling

MAX_LOGITS = 1_000_000  # For one fit. A question with more is fitted on a random share of rows.
_TILE = 64
_MAX_STEPS = 40
# Standard deviations of the priors on the log of the common scale, on the log of each option's
# own, and on each bias.
_COMMON_WIDTH, _OWN_WIDTH, _BIAS_WIDTH = 0.5, 0.25, 1.0


class TiledRows(NamedTuple):
    """The rows of all questions, in tiles that each hold one question's, so one fit serves all."""

    logits: Any  # [tiles, K, rows], centred; 0 where unused.
    targets: Any  # [tiles, K, rows]; all 0 in the rows that fill a tile up.
    block: Any  # [tiles, rows]
    question: Any  # [tiles]
    used: Any  # [questions, K]


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, 0, None, None))
def _fit_each_resample(
    block_weights: jax.Array, prior: jax.Array, tiles: TiledRows, own_width: float
) -> tuple[jax.Array, jax.Array]:
    """Scales and biases [questions, K], given each question's `prior` log scale."""
    z, targets = tiles.logits, tiles.targets * block_weights[tiles.block][:, None]
    weights, used = targets.sum(1), tiles.used[tiles.question][..., None]

    def by_question(values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values.sum(-1), tiles.question, len(prior))

    def scores_of(scale: jax.Array, bias: jax.Array) -> jax.Array:
        return jnp.where(
            used, z * scale[tiles.question, :, None] + bias[tiles.question, :, None], -1e30
        )

    # Each parameter moves in units of its standard error, which makes the loss nearly round.
    start = scores_of(jnp.exp(prior)[:, None], jnp.zeros(tiles.used.shape))
    p, start = jax.nn.softmax(start, 1), jnp.where(used, start, 0)
    spread = weights[:, None] * p * jnp.square(start - (p * start).sum(1, keepdims=True))
    variance = weights[:, None] * p * (1 - p)
    curvatures = (
        by_question(spread.sum(1)),
        by_question(variance * start**2),
        by_question(variance),
    )
    widths = (_COMMON_WIDTH, own_width, _BIAS_WIDTH)
    units = [lax.rsqrt(1 + c * width**2) for c, width in zip(curvatures, widths, strict=True)]

    def unpack(params: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        common, own, bias = (x * u * w for x, u, w in zip(params, units, widths, strict=True))
        return jnp.exp((prior + common)[:, None] + own), bias

    def loss(params: list[jax.Array]) -> jax.Array:
        cross_entropy = -(targets * jax.nn.log_softmax(scores_of(*unpack(params)), 1)).sum()
        penalty = sum(((x * u) ** 2).sum() for x, u in zip(params, units, strict=True)) / 2
        return cross_entropy + penalty

    return unpack(_minimise(loss, [jnp.zeros_like(unit) for unit in units]))


def _minimise(loss: Any, params: Any) -> Any:
    """L-BFGS, until a step gains less than a twentieth of a nat over all rows."""
    search = optax.scale_by_backtracking_linesearch(12, decrease_factor=0.4, increase_factor=4)
    solver = optax.lbfgs(memory_size=6, linesearch=search)

    def step(carry: Any) -> Any:
        params, state, count, _ = carry
        value, grad = jax.value_and_grad(loss)(params)
        updates, state = solver.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        gain = value - optax.tree.get(state, "value")
        return optax.apply_updates(params, updates), state, count + 1, gain

    def goes_on(carry: Any) -> jax.Array:
        return (carry[2] < _MAX_STEPS) & (carry[3] > 0.05)

    return lax.while_loop(goes_on, step, (params, solver.init(params), 0, jnp.float32(1)))[0]


@jax_defaults()
def fit_vectors(
    logits: Logits,
    groups: Mapping[QuestionKey, Indices],
    resampling: Resampling,
    temperatures: Mapping[QuestionKey, Floats],
    *,
    scales_each_option: bool,
) -> list[dict[QuestionKey, Scaling]]:
    """Each question's scaling in each resample, drawn toward its temperature's."""
    priors = np.stack([-np.log(temperatures[key]) for key in groups], 1, dtype=np.float32)
    own_width = _OWN_WIDTH if scales_each_option else 0.0
    fitted = _fit_each_resample(
        resampling.weights.astype(np.float32), priors, _tiles(logits, groups, resampling), own_width
    )
    return [
        {
            key: Scaling(*(tuple(part[: len(key.options)]) for part in parts))
            for key, *parts in zip(groups, scales, biases, strict=True)
        }
        for scales, biases in zip(*(np.asarray(part).tolist() for part in fitted), strict=True)
    ]


def _tiles(
    logits: Logits, groups: Mapping[QuestionKey, Indices], resampling: Resampling
) -> TiledRows:
    width = max(len(key.options) for key in groups)
    most = max(4 * _TILE, MAX_LOGITS // width // len(groups))
    rng = np.random.default_rng(0)
    chosen = [rng.permutation(rows)[:most] for rows in groups.values()]
    tiled = [np.pad(r, (0, -len(r) % _TILE), constant_values=-1).reshape(-1, _TILE) for r in chosen]
    rows = np.concatenate(tiled)
    values = np.ma.masked_invalid(logits.values[rows, :width])
    return TiledRows(
        (values - values.mean(-1, keepdims=True)).filled(0).astype(np.float32).swapaxes(1, 2),
        (logits.targets[rows, :width] * (rows >= 0)[..., None]).swapaxes(1, 2),
        resampling.block[rows],
        np.repeat(np.arange(len(tiled)), list(map(len, tiled))),
        np.arange(width) < np.array([[len(key.options)] for key in groups]),
    )
