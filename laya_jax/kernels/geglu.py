"""The encoder MLP's gate and up projections, fused with the GeGLU that joins them."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from laya_jax.kernels import hadamard, int8
from laya_jax.kernels.int8 import Operand, Quantised
from laya_jax.kernels.matmul import Finish, matmul
from laya_jax.kernels.tiles import Tiles, choose_tiles
from laya_jax.kernels.weights import Affine, Product, apply_linear, apply_narrow

TILES = {
    0: Tiles(128, 128, ping_pong=2, cluster=2),
    4096: Tiles(128, 192, ping_pong=2, cluster=2),
}
# A minimax fit of log2(Φ(-t)) on [0, 6], highest power first.
_LOG2_TAIL = (-0.00049162999, 0.00722398982, -0.0522096631, -0.459531636, -1.15102278, -1.0)


def reference(x: Operand, gate_up: Affine, *, product: Product = apply_linear) -> Operand:
    """`gelu(gate) * up` in x's form, where gate and up are the halves of x's projection."""
    y = activated(product(x, gate_up))
    return int8.reference(y, dtype=x.dtype) if isinstance(x, Quantised) else y.astype(x.dtype)


def activated(projection: jax.Array) -> jax.Array:
    gate, up = jnp.split(projection, 2, axis=-1)
    # `jax.nn.gelu` goes through erfc, which takes several times as long as erf.
    return 0.5 * gate * (1 + jax.lax.erf(gate * math.sqrt(0.5))) * up


def narrow(x: jax.Array, gate_up: Affine) -> jax.Array:
    gate, up = jnp.split(apply_narrow(x, gate_up), 2, axis=-1)
    return (gelu(gate) * up).astype(x.dtype)


def pallas(x: Operand, gate_up: Affine, *, cores: int) -> Operand:
    def projected(finish: Finish) -> jax.Array:
        tiles = choose_tiles(x, gate_up, cores, TILES, unit=64)
        options: Any = {"name": "project_geglu", "tiles": tiles, "cores": cores, "halves": 2}
        return matmul(x, gate_up, epilogue=lambda _: finish, **options)[0]

    if not isinstance(x, Quantised):
        return projected(lambda _, gate, up: gelu(gate) * up)
    # A token's scale depends on all its tiles, so the epilogue can only begin the quantising.
    begun = projected(lambda _, gate, up: hadamard.begin_in_tile(gelu(gate) * up))
    return int8.pallas(begun, is_begun=True)


def gelu(x: jax.Array) -> jax.Array:
    """The erf form of GELU to within 1e-6, in a third of erf's instructions."""
    t = jnp.minimum(jnp.abs(x), 6.0)
    exponent = t * _LOG2_TAIL[0] + _LOG2_TAIL[1]
    for coefficient in _LOG2_TAIL[2:]:
        exponent = exponent * t + coefficient
    return jnp.maximum(x, 0.0) - t * jnp.exp2(exponent)
