"""Running the Pallas kernels: on a Hopper GPU if there is one, and otherwise interpreted."""

import contextlib

import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

ON_HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
CAN_LOWER = jax.__version_info__ >= (0, 11, 2)
needs_hopper = pytest.mark.skipif(not (ON_HOPPER and CAN_LOWER), reason="needs a Hopper GPU")


def pallas_running():
    if ON_HOPPER and CAN_LOWER:
        return contextlib.nullcontext()
    if jax.__version_info__ < (0, 12, 1):
        pytest.skip("needs a Hopper GPU, or JAX 0.12.1 to interpret the kernels")
    return plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
