"""Maps from the top probability to the accuracy seen with it, as pure JAX functions.

Both are tables over equal-width bins, which is the form that upstream can apply.
"""

from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from laya_jax._util.jax_defaults import jax_defaults
from laya_jax.calibration.rules import Bins, bin_of
from laya_jax.logits.column import Rows
from laya_jax.metrics.bootstrap import Array, Resampling

MapKind = Literal["histogram", "isotonic"]
BINS: dict[MapKind, int] = {"histogram": 15, "isotonic": 100}


def histogram(counts: jax.Array, hits: jax.Array) -> jax.Array:
    """Each bin's accuracy, or its midpoint if it is empty."""
    midpoints = (jnp.arange(len(counts)) + 0.5) / len(counts)
    return jnp.where(counts > 0, hits / jnp.maximum(counts, 1), midpoints)


def isotonic(counts: jax.Array, hits: jax.Array) -> jax.Array:
    """The non-decreasing table nearest to the accuracies, by the max-min formula."""
    index = jnp.arange(len(counts))

    def spans(values: jax.Array) -> jax.Array:
        return jnp.cumsum(jnp.where(index[:, None] <= index, values, 0), axis=1)

    means = jnp.where(spans(counts) > 0, spans(hits) / jnp.maximum(spans(counts), 1), jnp.inf)
    least_beyond = jax.lax.cummin(means, axis=1, reverse=True)
    starts = (index[:, None] <= index) & (counts > 0)[:, None]
    fitted = jnp.where(starts & (counts > 0), least_beyond, -jnp.inf).max(0)
    # An empty bin repeats the one below it, or else the lowest that has rows.
    return jnp.maximum(jax.lax.cummax(fitted), jnp.minimum(means[0].min(), 1))


_FIT_EACH_RESAMPLE = {
    "histogram": jax.jit(jax.vmap(histogram)),
    "isotonic": jax.jit(jax.vmap(isotonic)),
}


@jax_defaults()
def fit_maps(
    kind: MapKind,
    confidence: Array,
    correct: Array,
    groups: Mapping[str, Rows],
    sample: Resampling,
    bins: int | None = None,
) -> list[dict[str, Bins]]:
    """Each bucket's map under each weighting."""
    size = bins or BINS[kind]
    maps: list[dict[str, Bins]] = [{} for _ in sample.weights]
    for bucket, rows in groups.items():
        index, part = bin_of(confidence[rows], size), sample.take(rows)
        sums = (part.sums(values, index, size).astype(np.float32) for values in (1, correct[rows]))
        tables = np.asarray(_FIT_EACH_RESAMPLE[kind](*sums), float).round(6).tolist()
        for found, values in zip(maps, tables, strict=True):
            found[bucket] = Bins(bins=size, values=values)
    return maps
