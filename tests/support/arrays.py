"""Random operands, and comparisons with float64."""

import jax.numpy as jnp
import numpy as np

from laya_jax.kernels.weights import Affine

# Of the largest expected value: a rounding or two of the type, or float32's summation error.
TOLERANCE = {"float32": 3e-6, "float16": 1e-3, "bfloat16": 8e-3}


def normal(*shape, dtype="float32", scale=1.0, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) * scale
    return jnp.asarray(values.astype(jnp.dtype(dtype)))


def linear(outputs, inputs, dtype, bias=False):
    kernel = normal(outputs, inputs, dtype=dtype, scale=inputs**-0.5, seed=1)
    return Affine(kernel, normal(outputs, seed=2) if bias else None)


def f64(array):
    return np.asarray(array).astype(np.float64)


def product(x, affine):
    return f64(x) @ f64(affine.weight).T + (0 if affine.bias is None else f64(affine.bias))


def assert_close(actual, expected, dtype):
    assert actual.shape == expected.shape
    bound = TOLERANCE[dtype] * np.abs(expected).max()
    np.testing.assert_allclose(f64(actual), expected, rtol=0, atol=bound, equal_nan=False)
