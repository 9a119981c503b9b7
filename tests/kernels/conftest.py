import pytest

from tests.support.backends import running

BACKENDS = ["xla-float32", "xla-float16", "pallas-float16", "pallas-bfloat16"]
BACKENDS += ["cudnn-float16", "cudnn-bfloat16"]


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Every op's tests run once for each implementation."""
    with running(request.param) as chosen:
        yield chosen


@pytest.fixture(params=[*BACKENDS, "splash-float32", "splash-bfloat16"])
def attending(request):
    """Likewise for attention, the one op that has a kernel for TPUs."""
    with running(request.param) as chosen:
        yield chosen
