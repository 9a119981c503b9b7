import pytest

from laya_jax import Backend
from tests.support.pallas import pallas_running


@pytest.fixture(
    params=["xla-float32", "xla-float16", "pallas-float16", "pallas-bfloat16"],
)
def backend(request):
    """Every op's tests run once for each implementation."""
    kernels, dtype = request.param.split("-")
    if kernels == "xla":
        yield Backend(kernels, dtype)
        return
    with pallas_running():
        yield Backend(kernels, dtype)
