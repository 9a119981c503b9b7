"""The rotation that spreads an outlier over many channels before they are quantised.

Both operands of a product take it, which leaves the product unchanged. It mixes the channels that
are cheapest for a warp to mix: each 16 neighbours, and the same channel of every slice of 128.
"""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from laya_jax.kernels import warps
from laya_jax.kernels.warps import SLICE, Slices
from laya_jax.kernels.weights import multiply

_REFLECTION = np.eye(4, dtype=np.float32) - 0.5  # A Hadamard matrix, which one sum applies.
_NEIGHBOURS = np.kron(_REFLECTION, _REFLECTION)


def padded(x: jax.Array) -> jax.Array:
    """With zeros, to a whole number of slices."""
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % SLICE)])


def reference(x: jax.Array) -> jax.Array:
    """Rotate the last axis, once it is `padded`. The result is float32."""
    slices = padded(x).astype(jnp.float32).reshape(*x.shape[:-1], -1, SLICE)
    across = functools.reduce(np.kron, map(_hartley, _factors(slices.shape[-2])), np.eye(1))
    mixed = multiply("...sc,ts->...tc", slices, jnp.asarray(across, jnp.float32))
    groups = mixed.reshape(*x.shape[:-1], -1, len(_NEIGHBOURS))
    return multiply("...c,dc->...d", groups, jnp.asarray(_NEIGHBOURS)).reshape(*x.shape[:-1], -1)


def in_registers(slices: Slices) -> Slices:
    """The rotation times the square root of the number of slices, which saves a multiplication."""
    stride = len(slices)
    for size in _factors(len(slices)):
        stride //= size
        matrix = (_hartley(size) * size**0.5).round(9)
        slices = [_mixed(slices, index, stride, matrix) for index in range(len(slices))]
    for axis, others in ((3, (0, 1, 2)), (2, (0, 1, 3))):
        slices = [part - warps.spread(0.5 * part.sum(axis), others) for part in slices]
    return slices


def _mixed(slices: Slices, index: int, stride: int, matrix: NDArray[np.float64]) -> jax.Array:
    """One output of a stage of butterflies."""
    row = index // stride % len(matrix)
    members = slices[index - row * stride :: stride]
    terms = (part * factor for part, factor in zip(members, matrix[row].tolist(), strict=False))
    return functools.reduce(operator.add, terms)


def _hartley(size: int) -> NDArray[np.float64]:
    """An orthogonal matrix of any size whose entries are all small. Of size 2, it is Hadamard's."""
    angles = 2 * np.pi * np.outer(range(size), range(size)) / size
    return (np.cos(angles) + np.sin(angles)) / size**0.5


def _factors(number: int) -> list[int]:
    least = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [least, *_factors(number // least)] if least else []
