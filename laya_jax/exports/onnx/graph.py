"""Writing ONNX a node at a time."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import xxhash
from numpy.typing import DTypeLike

from laya_jax._util.version import __version__

Value = ir.Value
OPSET = 18
_IR_VERSION = 8  # The one that came with that opset, so that old runtimes read the file.
_LARGEST_FILE = 2_000_000_000  # Protobuf ends at 2 GiB.


class Graph:
    """`graph.Add(x, 1.0)` appends a node. Arrays, numbers and lists become constants."""

    def __init__(self) -> None:
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="laya")
        self._constants: dict[tuple[Any, ...], Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        def append(*inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
            values = [it if isinstance(it, Value) else self.constant(it) for it in inputs]
            node = ir.node(op_type, values, attributes, num_outputs=outputs, graph=self._graph)
            return node.outputs[0] if outputs == 1 else node.outputs

        return append

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> Value:
        self._graph.inputs.append(value := _declared(Value(), name, dtype, shape))
        return value

    def output(self, value: Value, name: str, shape: Sequence[int | str]) -> None:
        self._graph.outputs.append(_declared(value, name, np.float32, shape))

    def constant(self, given: Any) -> Value:
        """Python's floats become float32. Equal constants are stored once."""
        array = np.asarray(given, np.float32 if isinstance(given, float) else None, order="C")
        digest = xxhash.xxh3_128_digest(array.reshape(-1).view(np.uint8).data)
        key = array.dtype, array.shape, digest
        if key not in self._constants:
            name = f"constant_{len(self._constants)}"
            value = _declared(Value(const_value=ir.tensor(array)), name, array.dtype, array.shape)
            self._graph.register_initializer(value)
            self._constants[key] = value
        return self._constants[key]

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        return self.Cast(value, to=_type(dtype))

    def save(self, file: Path) -> None:
        """The weights go into a file of their own only if they must."""
        model = ir.Model(
            self._graph,
            ir_version=_IR_VERSION,
            producer_name="laya-jax",
            producer_version=__version__,
        )
        size = sum(dtype.itemsize * math.prod(shape) for dtype, shape, _ in self._constants)
        ir.save(model, file, external_data=f"{file.name}.data" if size > _LARGEST_FILE else None)


def _declared(value: Value, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> Value:
    value.name, value.type, value.shape = name, ir.TensorType(_type(dtype)), ir.Shape(shape)
    return value


def _type(dtype: DTypeLike) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))
