"""Eight-bit products: both operands rotated, then scaled by token and by output channel."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from laya_jax.exports.onnx.graph import Graph, Value
from laya_jax.kernels.hadamard import hartley

Floats = NDArray[np.float32]
_LIMIT = 127
_ZERO = np.uint8(128)  # Processors multiply unsigned tokens by signed weights.
_LEAST_SCALE = 1e-30  # For a row of zeros.


def products(graph: Graph, x: Value, kernels: Sequence[Floats]) -> list[Value]:
    width = kernels[0].shape[1]
    across, within = rotation(width)
    blocks = graph.MatMul(graph.Reshape(x, [-1, len(across), len(within)]), within.T)
    rotated = graph.Reshape(graph.MatMul(across, blocks), graph.Shape(x))
    largest = graph.ReduceMax(graph.Abs(rotated), [-1])
    token_scales = graph.Max(graph.Div(largest, float(_LIMIT)), _LEAST_SCALE)
    tokens = graph.QuantizeLinear(graph.Div(rotated, token_scales), 1.0, _ZERO)

    def product(kernel: Floats) -> Value:
        blocks = (kernel.reshape(-1, len(within)) @ within.T).reshape(len(kernel), len(across), -1)
        values, scales = quantised((across @ blocks).reshape(kernel.shape))
        sums = graph.MatMulInteger(tokens, values.T, _ZERO, np.int8(0))
        return graph.Mul(graph.cast(sums, np.float32), graph.Mul(token_scales, scales))

    return [product(kernel) for kernel in kernels]


def rotation(width: int) -> tuple[Floats, Floats]:
    """Two orthogonal matrices, as near in size as can be, whose Kronecker product mixes all."""
    blocks = max(n for n in range(1, math.isqrt(width) + 1) if width % n == 0)
    return hartley(blocks).astype(np.float32), hartley(width // blocks).astype(np.float32)


def quantised(kernel: Floats) -> tuple[NDArray[np.int8], Floats]:
    """The values, and a scale for each output.

    An x86 processor without VNNI adds each two neighbouring products in 16 bits, and saturates.
    That cannot happen if no two neighbours sum past 128, which costs less than half a bit.
    """
    pairs = np.add.reduceat(kernel, range(0, kernel.shape[1], 2), axis=1)
    largest = np.maximum(np.abs(kernel).max(1), np.abs(pairs).max(1))
    scales = np.maximum(largest / _LIMIT, _LEAST_SCALE)
    return np.rint(kernel / scales[:, None]).astype(np.int8), scales
