"""Eight-bit operands: each backend's quantising, and its products of the same integers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from laya_jax import ArgumentError
from laya_jax.kernels import geglu, hadamard, int8, project, residual, rope
from laya_jax.kernels.matmul import matmul
from laya_jax.kernels.residual import Residual
from laya_jax.kernels.rope import Rotation
from laya_jax.kernels.tiles import SHAPES, Tiles
from laya_jax.kernels.weights import Affine, Stacked
from tests.support.arrays import assert_close, f64, linear, normal, product
from tests.support.backends import running
from tests.support.pallas import pallas_running

IN_USE = dict.fromkeys(
    (tiles, halves)
    for table, halves in ((rope.INT8_TILES, 1), (geglu.TILES, 2), (residual.TILES, 1))
    for tiles in (*SHAPES, *table.values())
    if halves == 1 or tiles.columns % 64 == 0
)


@pytest.fixture(params=["xla-int8", "pallas-int8"])
def backend(request):
    with running(request.param) as chosen:
        yield chosen


def restored(quantised):
    """The rotated values that it stands for."""
    return f64(quantised.values) * f64(quantised.scales)[..., None]


def assert_quantises(quantised, exact, rounding=5e-6):
    """Each token's largest value is ±127, and every value is the nearest step."""
    rotated = f64(hadamard.reference(jnp.asarray(exact, jnp.float32)))
    steps = np.abs(rotated).max(-1) / 127
    assert quantised.values.dtype == np.int8
    np.testing.assert_allclose(quantised.scales, steps, rtol=2 * rounding)
    assert (
        np.abs(f64(quantised.values) - rotated / steps[..., None]).max() < 0.5 + 2 * 127 * rounding
    )


@pytest.mark.parametrize("width", [64, 192, 768, 1024, 1152, 2624])
def test_the_rotation_keeps_products_and_spreads_every_channel(width):
    rotation = f64(hadamard.reference(jnp.eye(width)))
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(width), atol=1e-6)
    assert np.abs(rotation).max() <= (0.25 if width < 768 else 0.16)


@pytest.mark.parametrize("width", [192, 768, 2624, 4096])
def test_quantise(backend, width):
    x = normal(1, 8, width, dtype="float16").at[0, 3, 5].set(3000)
    quantised = backend.ops.quantise(x)
    assert quantised.dtype == np.float16
    assert_quantises(quantised, x)


def test_zeros_stay_zero_and_overflow_stays_in_its_token(backend):
    x = normal(1, 4, 128, dtype="float16").at[0, 0].set(0).at[0, 1, 7].set(np.inf)
    quantised = backend.ops.quantise(x.at[0, 2, 99].set(np.nan))
    assert np.isfinite(quantised.scales)[0].tolist() == [True, False, False, True]
    assert not np.any(quantised.values[0, 0])


@pytest.mark.parametrize("form", ["whole", "parts", "narrow"])
@pytest.mark.parametrize("width", [192, 256])
def test_read_quantised(backend, form, width):
    total, parts = normal(2, 4, width).at[0, 3, 5].set(1e5), normal(2, 2, 4, width)
    stream = Residual(total, parts if form == "parts" else None)
    stream = stream.narrowed() if form == "narrow" else stream
    scales = 1 + normal(3, width, scale=0.3)
    centred = f64(stream.total()) - f64(stream.total()).mean(-1, keepdims=True)
    normed = centred / np.sqrt(centred.var(-1, keepdims=True) + 0.1) * f64(scales[2])

    norm = Affine(Stacked(scales, jnp.array([2], jnp.int32)))
    summed, quantised = backend.ops.read_quantised(stream, norm, epsilon=0.1)
    assert summed.partials is None
    np.testing.assert_allclose(summed.total(), stream.total(), rtol=1e-6, atol=1e-6)
    assert_quantises(quantised, normed)


@pytest.mark.parametrize(("tiles", "halves"), IN_USE, ids=str)
def test_every_tiling_in_use(tiles, halves):
    """With more tiles than cores, and a last tile that overhangs."""
    columns = 64 * (tiles.columns // halves // 64 + 1)
    x = int8.reference(normal(2 * tiles.rows * tiles.cluster, 7 * 128, dtype="float16"))
    weights = int8.reference(linear(columns * halves, 7 * 128, "float16").weight)
    expected = restored(x) @ restored(weights).T
    if halves == 2:
        expected = expected[:, :columns] - expected[:, columns:]
    run = functools.partial(
        matmul,
        name="test",
        tiles=tiles,
        cores=tiles.cluster,
        out_dtype="float32",
        halves=halves,
        epilogue=(lambda _: lambda _, first, second: first - second) if halves == 2 else None,
    )
    with pallas_running():
        assert_close(jax.jit(run)(x, Affine(weights)).sum(0), expected, "float32")


def test_each_projection_is_its_float_form_on_the_restored_operands(backend, monkeypatch):
    monkeypatch.setattr(residual, "choose_tiles", lambda *_, **__: Tiles(64, 64, ping_pong=2))
    x = int8.reference(normal(1, 64, 128, dtype="float16"))
    rotation, stream = Rotation.at(jnp.arange(64)[None], 64, 10_000), Residual(normal(1, 64, 384))
    weights = int8.reference(linear(384, 128, "float16").weight)
    floats = jnp.asarray(restored(x), "float32"), Affine(jnp.asarray(restored(weights), "float32"))
    ops, operands = backend.ops, (x, Affine(weights))
    bias = normal(384)
    for actual, expected in (
        (
            ops.project(x, Affine(weights, bias), activation="relu"),
            project.reference(floats[0], floats[1]._replace(bias=bias), activation="relu"),
        ),
        (ops.project_rope(*operands, rotation), rope.reference(*floats, rotation)),
        (ops.project_add(stream, *operands).total(), stream.summed + product(*floats)),
    ):
        assert_close(actual, f64(expected), "float16")


@pytest.mark.parametrize(("tokens", "width"), [(64, 192), (512, 384)])
def test_geglu_gives_a_quantised_result(backend, tokens, width):
    x = int8.reference(normal(1, tokens, 128, dtype="float16"))
    weights = int8.reference(linear(2 * width, 128, "float16").weight)
    floats = jnp.asarray(restored(x), "float32"), Affine(jnp.asarray(restored(weights), "float32"))
    actual = backend.ops.project_geglu(x, Affine(weights))
    assert_quantises(actual, geglu.reference(*floats), rounding=2**-11)  # Through float16.


def test_an_outlier_that_the_weights_ignore_does_little_harm():
    """Unrotated, it would make each step a hundred times the deviation over 127."""
    x, weights = normal(64, 1024).at[:, 379].set(100), linear(64, 1024, "float32")
    weights = Affine(weights.weight.at[:, 379].set(0))
    error = f64(int8.beside(None)(int8.reference(x), weights)) - product(x, weights)
    assert error.std() < 0.2 * (100 / 127 / 12**0.5)


def test_gradients_are_refused(backend):
    def quantised(x):
        return backend.ops.quantise(x).scales.sum()

    def normed(x):
        return backend.ops.read_quantised(Residual(x), Affine(x[0, 0]), epsilon=1.0)[1].scales.sum()

    for function in (quantised, normed):
        with pytest.raises(ArgumentError, match="gradients cannot be taken through int8"):
            jax.grad(function)(normal(1, 4, 128))
