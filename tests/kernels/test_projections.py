import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from laya_jax.kernels import geglu, residual
from laya_jax.kernels.residual import Residual
from laya_jax.kernels.rope import Rotation
from laya_jax.kernels.tiles import Tiles
from laya_jax.kernels.weights import Affine, Stacked
from tests.support.arrays import assert_close, f64, linear, normal, product


def exact_gelu(x):
    return 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


@pytest.mark.parametrize("activation", [None, "relu"])
def test_project(backend, activation):
    x, weights = normal(2, 64, 128, dtype=backend.dtype), linear(192, 128, backend.dtype, bias=True)
    expected = np.maximum(product(x, weights), 0 if activation else -np.inf)
    assert_close(backend.ops.project(x, weights, activation=activation), expected, backend.dtype)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_rope_turns_queries_and_keys_but_not_values(backend, platform):
    backend = dataclasses.replace(backend, platform=platform)
    x, weights = normal(2, 64, 128, dtype=backend.dtype), linear(384, 128, backend.dtype)
    positions = np.random.default_rng(0).integers(0, 20, (2, 64))
    heads = product(x, weights).reshape(2, 64, 6, 64)
    angles = positions[:, :, None, None] * 10_000.0 ** -(np.arange(32) / 32)
    turned = (heads[:, :, :4, :32] + 1j * heads[:, :, :4, 32:]) * np.exp(1j * angles)
    heads[:, :, :4] = np.concatenate([turned.real, turned.imag], axis=-1)

    actual = backend.ops.project_rope(x, weights, Rotation.at(jnp.asarray(positions), 64, 10_000))
    assert_close(actual, heads.reshape(2, 64, 384), backend.dtype)


@pytest.mark.parametrize("tokens", [64, 256, 512])
def test_geglu(backend, tokens):
    x, weights = normal(1, tokens, 128, dtype=backend.dtype), linear(256, 128, backend.dtype)
    gate, up = np.split(product(x, weights), 2, axis=-1)
    assert_close(backend.ops.project_geglu(x, weights), exact_gelu(gate) * up, backend.dtype)


def test_the_kernels_gelu_is_the_erf_one():
    x = np.concatenate([np.linspace(-9, 9, 20_001), [-6e4, 6e4, 0]]).astype(np.float32)
    np.testing.assert_allclose(geglu.gelu(jnp.asarray(x)), exact_gelu(f64(x)), 1e-7, 1e-6)


@pytest.mark.parametrize(("width", "bias"), [(128, False), (256, True), (192, False)])
def test_the_stream_keeps_float32_precision_past_float16s_range(backend, width, bias):
    total = normal(1, 64, width).at[0, 3, 5].set(1e5)
    x, weights = normal(1, 64, 320, dtype=backend.dtype), linear(width, 320, backend.dtype, bias)
    norm = Affine(1 + normal(width, scale=0.1), normal(width, seed=3) if bias else None)
    expected = f64(total) + product(x, weights)
    centred = expected - expected.mean(-1, keepdims=True)
    normed = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-2) * f64(norm.weight)

    stream = backend.ops.project_add(Residual(total), x, weights)
    summed, actual = backend.ops.read_normed(stream, norm, epsilon=1e-2)
    assert summed.partials is None
    for result in (stream.total(), summed.total()):
        np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-5)
    assert_close(actual, normed + (f64(norm.bias) if bias else 0), backend.dtype)


@pytest.mark.parametrize("lines", [1, 3])
def test_adding_within_the_projection(backend, monkeypatch, lines):
    monkeypatch.setattr(residual, "choose_tiles", lambda *_, **__: Tiles(128, 128, ping_pong=2))
    total, x = normal(lines, 128, 128), normal(lines, 128, 64, dtype=backend.dtype)
    weights = linear(128, 64, backend.dtype, bias=True)
    stream = backend.ops.project_add(Residual(total), x, weights)
    assert stream.partials is None
    assert stream.is_narrow == (backend.is_pallas and backend.dtype == "float16" and lines > 1)
    assert_close(stream.total(), f64(total) + product(x, weights), stream.summed.dtype.name)


@pytest.mark.parametrize(("width", "bias"), [(256, False), (128, True), (192, False)])
def test_a_narrow_stream_reaches_past_float16s_range(backend, width, bias):
    total = normal(1, 8, width).at[0, 3, 5].set(1e6).at[0, 4].multiply(0.1)
    stream = Residual(total).narrowed()
    np.testing.assert_allclose(stream.total(), total, rtol=2**-11, atol=1e-6)

    norm = Affine(1 + normal(width, scale=0.1), normal(width, seed=3) if bias else None)
    centred = f64(stream.total()) - f64(stream.total()).mean(-1, keepdims=True)
    normed = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-2) * f64(norm.weight)
    kept, actual = backend.ops.read_normed(stream, norm, epsilon=1e-2)
    np.testing.assert_array_equal(kept.total(), stream.total())
    assert_close(actual, normed + (f64(norm.bias) if bias else 0), backend.dtype)


def test_stacked_weights_are_read_from_their_layer(backend):
    x, kernels = normal(1, 64, 128, dtype=backend.dtype), normal(3, 64, 128, dtype=backend.dtype)
    stacked = Affine(Stacked(kernels, jnp.array([2], jnp.int32)))
    assert_close(backend.ops.project(x, stacked), product(x, Affine(kernels[2])), backend.dtype)


def test_gradient(backend):
    x, weights = normal(1, 64, 128, dtype=backend.dtype), linear(64, 128, backend.dtype)
    gradient = jax.grad(lambda x: backend.ops.project(x, weights).astype("float32").sum())(x)
    assert_close(gradient, np.broadcast_to(f64(weights.weight).sum(0), x.shape), backend.dtype)
