"""Running each backend: on its own hardware if that is here, and otherwise imitated."""

import contextlib
import functools
from unittest import mock

import jax
from jax.experimental.pallas.ops.tpu import splash_attention

from laya_jax import Backend
from laya_jax.kernels.attention import cudnn
from tests.support.pallas import pallas_running

ON_AMPERE = float(getattr(jax.devices()[0], "compute_capability", 0)) >= 8


@contextlib.contextmanager
def running(name):
    """The backend for a name such as "cudnn-float16", and what it needs in order to run here."""
    kernels, dtype = name.split("-")
    backend, context = Backend(kernels, dtype), contextlib.nullcontext()
    if kernels == "pallas":
        context = pallas_running()
    elif kernels == "cudnn" and not ON_AMPERE:
        context = mock.patch.object(jax.nn, "dot_product_attention", _in_place_of_cudnn)
    elif kernels == "splash":
        backend = Backend("pallas", dtype, platform="tpu")
        if jax.default_backend() != "tpu":
            make = functools.partial(splash_attention.make_splash_mha_single_device, interpret=True)
            context = mock.patch.object(splash_attention, "make_splash_mha_single_device", make)
    with (
        context,
        jax.default_matmul_precision("highest" if kernels == "splash" else None),
        mock.patch.object(cudnn, "_FEW_TOKENS", 64),  # Small inputs then take both of its paths.
    ):
        yield backend


def _in_place_of_cudnn(q, k, v, *, mask, implementation, attend=jax.nn.dot_product_attention):
    return attend(*(part.astype("float32") for part in (q, k, v)), mask=mask).astype(q.dtype)
