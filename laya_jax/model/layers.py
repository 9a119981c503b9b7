"""The two kinds of parameter holder that the network is made of."""

import jax
import jax.numpy as jnp
from flax import nnx

from laya_jax.kernels.backend import Backend
from laya_jax.kernels.int8 import Operand
from laya_jax.kernels.norm import layer_norm
from laya_jax.kernels.residual import Residual
from laya_jax.kernels.weights import Affine, apply_linear

_KERNEL_INIT = nnx.initializers.lecun_normal(in_axis=-1, out_axis=-2)


class Linear(nnx.Module):
    """A projection whose kernel is [out, in], the transpose of `nnx.Linear`'s.

    Checkpoints are stored that way, and the Pallas kernels can then load any range of outputs as
    one contiguous tile.
    """

    def __init__(self, inputs: int, outputs: int, *, use_bias: bool, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(_KERNEL_INIT(rngs.params(), (outputs, inputs), jnp.float32))
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32)) if use_bias else nnx.data(None)

    @property
    def affine(self) -> Affine:
        return _affine(self.kernel, self.bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return apply_linear(x, self.affine)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, *, use_bias: bool, epsilon: float = 1e-5) -> None:
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32)) if use_bias else nnx.data(None)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        return layer_norm(x, _affine(self.scale, self.bias), self.epsilon)

    def read(self, stream: Residual, backend: Backend) -> tuple[Residual, jax.Array]:
        """The stream, and its norm as an operand for the next projection."""
        affine = _affine(self.scale, self.bias)
        return backend.ops.read_normed(stream, affine, epsilon=self.epsilon)

    def read_quantised(self, stream: Residual, backend: Backend) -> tuple[Residual, Operand]:
        """As `read`, for a projection that takes eight bits if the backend does."""
        affine = _affine(self.scale, self.bias)
        return backend.ops.read_quantised(stream, affine, epsilon=self.epsilon)


def _affine(weight: nnx.Param, bias: nnx.Param | None) -> Affine:
    return Affine(weight.get_value(), None if bias is None else bias.get_value())
