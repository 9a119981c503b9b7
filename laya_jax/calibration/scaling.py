"""Fitting temperatures, as pure JAX functions.

The slope of each row's loss is tabulated once, over a grid of temperatures. The slope for any
group, fold or bootstrap draw is then a weighted sum of table rows, and its fit is that sum's root.
"""

import functools
from collections.abc import Hashable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from laya_jax._util.jax_defaults import jax_defaults
from laya_jax.logits.column import Indices
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Floats, Resampling

Name = TypeVar("Name", bound=Hashable)

LOG_GRID = np.linspace(np.log(0.05), np.log(50), 49, dtype=np.float32)
FLAT_PRIOR = 100.0  # A width at which the prior decides only where the data say nothing.
_CHUNK_ROWS = 1024


@jax.jit
def loss_slopes(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """d(cross-entropy) / d(log T) at each point of the grid: from two [N, K] to [grid, N]."""
    used = jnp.isfinite(logits.T)
    z = jnp.where(used, logits.T - logits.max(1), 0)
    wanted = (targets.T * z).sum(0)

    def slope(inverse: jax.Array) -> jax.Array:
        weights = jnp.where(used, jnp.exp(inverse * z), 0)
        return inverse * (wanted - (weights * z).sum(0) / weights.sum(0))

    return lax.map(slope, np.exp(-LOG_GRID))


def best_log_temperature(slope: jax.Array, prior: jax.Array, prior_width: float) -> jax.Array:
    """The minimum of the loss whose `slope` [grid] is given, under a normal prior on log T."""
    slope = slope + (LOG_GRID - prior) / prior_width**2
    lowest = jnp.argmin(jnp.cumsum(slope) - slope / 2)
    left = jnp.clip(lowest - (slope[lowest] > 0), 0, len(LOG_GRID) - 2)
    start = jnp.clip(left - 1, 0, len(LOG_GRID) - 4)
    a, b, c, d = lax.dynamic_slice(slope, (start,), (4,))

    def cubic(x: jax.Array) -> jax.Array:
        return a + x * (b - a + (x - 1) / 2 * (c - 2 * b + a + (x - 2) / 3 * (d - a + 3 * (b - c))))

    def halve(step: jax.Array, low: jax.Array) -> jax.Array:
        middle = low + 0.5**step
        return jnp.where(cubic(middle) < 0, middle, low)

    offset = lax.fori_loop(1, 21, halve, (left - start).astype(jnp.float32))
    return LOG_GRID[0] + (start + offset) * (LOG_GRID[-1] - LOG_GRID[0]) / (len(LOG_GRID) - 1)


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None, 0, None))
def _fit_each_resample(
    weights: jax.Array, slopes: jax.Array, priors: jax.Array, width: float
) -> jax.Array:
    """`weights` [blocks] and `slopes` [blocks, groups, grid] give log T [groups]."""
    summed = jnp.einsum("b,bgt->gt", weights, slopes, precision=lax.Precision.HIGHEST)
    return jax.vmap(best_log_temperature, (0, 0, None))(summed, priors, width)


@jax_defaults()
def tabulate_slopes(logits: Logits) -> np.ndarray:
    """[grid, N], in chunks of one size, so that the number of rows never causes a compile."""
    slopes = np.empty((len(LOG_GRID), len(logits)), np.float32)
    for start in range(0, len(logits), _CHUNK_ROWS):
        rows = np.arange(start, start + _CHUNK_ROWS).clip(max=len(logits) - 1)
        chunk = np.asarray(loss_slopes(logits.values[rows], logits.targets[rows]))
        slopes[:, start : start + _CHUNK_ROWS] = chunk[:, : len(logits) - start]
    return slopes


@jax_defaults()
def fit_groups(
    slopes: np.ndarray,
    groups: Mapping[Name, Indices],
    resampling: Resampling,
    priors: Mapping[Name, Floats | float],
    prior_width: float,
) -> dict[Name, Floats]:
    """Each group's unclamped temperature in each resample, drawn toward its prior's."""
    resamples = len(resampling.weights)
    size = max(16, 1 << len(groups).bit_length())  # Few sizes, so few compiles.
    group, log_priors = np.full(slopes.shape[1], size - 1), np.zeros((resamples, size), np.float32)
    for index, (name, rows) in enumerate(groups.items()):
        group[rows], log_priors[:, index] = index, np.log(priors[name])
    sums = np.stack(
        [resampling.block_sums(row, group, size) for row in slopes], -1, dtype=np.float32
    )
    fitted = _fit_each_resample(
        resampling.weights.astype(np.float32), sums, log_priors, prior_width
    )
    return dict(zip(groups, np.exp(np.asarray(fitted, float)).T, strict=False))
