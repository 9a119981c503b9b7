"""The ops that a GPU trains with, and LoRA's products: their gradients against the reference's."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from laya_jax import Backend
from laya_jax.kernels.attention.mask import AttentionMask
from laya_jax.kernels.lora import Adapted
from laya_jax.kernels.residual import Residual
from laya_jax.kernels.rope import Rotation
from laya_jax.kernels.weights import Affine
from tests.kernels.test_attention import BATCHES
from tests.support.arrays import TOLERANCE, f64, linear, normal
from tests.support.backends import running


@pytest.fixture(params=["pallas-bfloat16", "cudnn-bfloat16"])
def backend(request):
    with running(request.param) as chosen:
        yield dataclasses.replace(chosen, trains=True)


def assert_same_gradients(backend, function, *operands):
    """Of `function(ops, *operands)`, against the reference's in float32."""

    def gradients(ops, operands):
        out, backward = jax.vjp(lambda *it: function(ops, *it), *operands)
        return out, backward(normal(*out.shape, dtype="bfloat16", seed=9).astype(out.dtype))

    wide = jax.tree.map(lambda it: it.astype("float32"), operands)
    actual = jax.jit(lambda it: gradients(backend.ops, it))(operands)
    expected = jax.jit(lambda it: gradients(Backend().ops, it))(wide)
    for found, exact in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert np.linalg.norm(f64(found) - f64(exact)) < TOLERANCE["bfloat16"] * np.linalg.norm(
            exact
        )


@pytest.mark.parametrize(
    ("name", "window"), [("one-block", None), ("packed", None), ("packed", 64), ("parallel", 64)]
)
def test_attention(backend, name, window):
    segments, positions, options = np.stack(BATCHES[name], axis=1)
    mask = AttentionMask.of(segments, positions, options if options.any() else None, window)
    assert_same_gradients(
        backend,
        lambda ops, qkv: ops.attention(qkv, ops.plan_attention(mask), heads=2),
        normal(*segments.shape, 3 * 128, dtype=backend.dtype),
    )


def test_projections(backend):
    x, weights = normal(1, 64, 128, dtype=backend.dtype), linear(384, 128, backend.dtype)
    rotation, stream = Rotation.at(jnp.arange(64)[None], 64, 10_000), normal(1, 64, 384)
    assert_same_gradients(backend, lambda ops, *it: ops.project_rope(*it, rotation), x, weights)
    assert_same_gradients(backend, lambda ops, *it: ops.project_geglu(*it), x, weights)

    def added_and_normed(ops, stream, norm, *operands):
        stream, first = ops.read_normed(Residual(stream), norm._replace(bias=None), epsilon=0.1)
        stream, second = ops.read_normed(ops.project_add(stream, *operands), norm, epsilon=0.1)
        return stream.total() + first + second

    norm = Affine(1 + normal(384, scale=0.1), normal(384))
    assert_same_gradients(backend, added_and_normed, stream, norm, x, weights)


def test_an_adapted_weight_has_the_merged_ones_gradients_and_computes_none_of_its_size():
    x, frozen = normal(1, 64, 96), linear(320, 96, "float32").weight
    factors = normal(4, 96, scale=0.1), normal(320, 4, scale=0.1)
    merged, geglu = frozen + factors[1] @ factors[0], Backend().ops.project_geglu

    def adapted(x, down, up):
        return jnp.square(geglu(x, Affine(Adapted(merged, down, up)))).sum()

    def plain(x, down, up):
        return jnp.square(geglu(x, Affine(frozen + up @ down))).sum()

    ours, theirs = (jax.jit(jax.value_and_grad(it, (0, 1, 2))) for it in (adapted, plain))
    with jax.default_matmul_precision("highest"):
        results = [jax.tree.leaves(it(x, *factors)) for it in (ours, theirs)]
    for found, exact in zip(*results, strict=True):
        np.testing.assert_allclose(found, exact, atol=1e-5 * np.abs(exact).max())

    def large_products(function):
        lines = function.lower(x, *factors).as_text().splitlines()
        results = [line.split("-> ")[-1] for line in lines if "dot_general" in line]
        return [it for it in results if "320x96x" in it or "96x320x" in it]

    assert large_products(theirs)
    assert not large_products(ours)
