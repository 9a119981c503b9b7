"""The most probable parameters of a small model of labelled logits, under normal priors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import Bounds, minimize

from laya_jax.calibration.scaling import LEAST_EXPONENT
from laya_jax.logits.column import Indices
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Floats, Resampling

# A group with more is fitted on a random share of its rows, which is ample for its parameters.
MAX_LOGITS, MAX_ROWS = 1_000_000, 20_000
_MIN_ROWS = 256
_MAX_STEPS, _TOLERANCE = 60, 0.1  # The latter is in standard errors.

# From parameters to the summed loss, and its gradient for each.
Loss = Callable[..., tuple[float, Sequence[Floats]]]


class Parameter(NamedTuple):
    """An array that starts at 0, which is the centre of its prior."""

    width: float  # The prior's standard deviation.
    curvature: Floats  # Of the loss, roughly. It gives the array its shape.
    bounds: tuple[Any, Any] = (-np.inf, np.inf)


class GroupedRows(NamedTuple):
    """The rows of several groups, one group after another, so that one fit serves them all."""

    logits: np.ndarray  # [K, N], with the highest of each row at 0.
    targets: np.ndarray  # [K, N]
    sizes: Indices  # [groups]

    def spread(self, values: Floats) -> np.ndarray:
        """From [..., groups] to what broadcasts as [..., N]."""
        values = values.astype(np.float32)
        return values if len(self.sizes) == 1 else values.repeat(self.sizes, -1)

    def totals(self, values: np.ndarray) -> Floats:
        """From [..., N] to [..., groups]."""
        sums, has_rows = np.zeros((*values.shape[:-1], len(self.sizes))), self.sizes > 0
        sums[..., has_rows] = np.add.reduceat(
            values, (self.sizes.cumsum() - self.sizes)[has_rows], -1
        )
        return sums


def training_rows(
    logits: Logits, groups: Mapping[Any, Indices], resampling: Resampling, most: int
) -> Iterator[GroupedRows]:
    """The groups' rows in each fold's training set, with at most so many from each group."""
    rng = np.random.default_rng(0)
    chosen = [rng.permutation(rows)[:most] for rows in groups.values()]
    rows, group = np.concatenate(chosen), np.repeat(np.arange(len(chosen)), list(map(len, chosen)))
    width = int(np.isfinite(logits.values[rows]).sum(1).max())
    values, targets = (it[rows, :width].T.copy() for it in (logits.values, logits.targets))
    values -= values.max(0)
    for weights in resampling.weights:
        kept = weights[resampling.block[rows]] > 0
        sizes = np.bincount(group[kept], minlength=len(chosen))
        yield GroupedRows(values.compress(kept, 1), targets.compress(kept, 1), sizes)


def rows_for_each(option_counts: Sequence[int]) -> int:
    """How many rows a fit takes from each of its groups."""
    return max(_MIN_ROWS, min(MAX_ROWS, MAX_LOGITS // sum(option_counts)))


def posterior_mode(loss: Loss, *parameters: Parameter) -> list[Floats]:
    """By L-BFGS, in units of each parameter's standard error, so the loss is nearly round."""
    shapes = [it.curvature.shape for it in parameters]
    ends = np.cumsum([it.curvature.size for it in parameters])

    def flat(arrays: Any) -> Floats:
        pairs = zip(arrays, shapes, strict=True)
        return np.concatenate([np.broadcast_to(it, shape).ravel() for it, shape in pairs])

    def unpack(x: Floats) -> list[Floats]:
        return list(map(np.reshape, np.split(x * units, ends[:-1]), shapes))

    precisions = flat(it.width**-2 for it in parameters)
    units = (flat(it.curvature for it in parameters) + precisions) ** -0.5

    def objective(x: Floats) -> tuple[float, Floats]:
        (value, gradients), pull = loss(*unpack(x)), precisions * units * x
        return value + (pull * units * x).sum() / 2, (flat(gradients) + pull) * units

    bounds = Bounds(*(flat(it.bounds[end] for it in parameters) / units for end in (0, 1)))
    options = {"maxiter": _MAX_STEPS, "gtol": _TOLERANCE, "ftol": 1e-7}
    found = minimize(
        objective, np.zeros(len(units)), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return unpack(found.x)


def softmax_and_loss(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, float]:
    """Of scores [K, N], which are overwritten: the probabilities, and the summed cross-entropy."""
    scores -= scores.max(0)
    wanted = np.einsum("kn,kn->n", scores, targets)
    np.exp(np.maximum(scores, LEAST_EXPONENT, out=scores), out=scores)
    totals = scores.sum(0)
    scores /= totals
    return scores, float((np.log(totals) - wanted).sum(dtype=float))
