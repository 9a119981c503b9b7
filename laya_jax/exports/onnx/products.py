"""The layers' matrix products in floating point. All else in the graph is float32."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from laya_jax.exports.onnx.graph import Graph, Value

Kernel = NDArray[np.float32]  # [out, in]
# One input [B, N, in] times each of several kernels.
Products = Callable[[Graph, Value, Sequence[Kernel]], list[Value]]
# What a pretrained layer adds to the stream passes 28,000, and float16 ends at 65,504.
_FLOAT16_UNIT = 16.0


def in_float32(graph: Graph, x: Value, kernels: Sequence[Kernel]) -> list[Value]:
    return [graph.MatMul(x, kernel.T) for kernel in kernels]


def in_float16(graph: Graph, x: Value, kernels: Sequence[Kernel]) -> list[Value]:
    narrow = graph.cast(graph.Div(x, _FLOAT16_UNIT), np.float16)
    products = (graph.MatMul(narrow, kernel.T.astype(np.float16)) for kernel in kernels)
    return [graph.Mul(graph.cast(it, np.float32), _FLOAT16_UNIT) for it in products]
