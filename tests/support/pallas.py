"""Running the Pallas kernels: on a Hopper GPU if there is one, and otherwise interpreted."""

import contextlib
import os

import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

CAN_INTERPRET = jax.__version_info__ >= (0, 12, 1)
if CAN_INTERPRET:
    # Each interpreted warpgroup blocks one of XLA's threads while it waits on a barrier, and a
    # cluster has six. With a thread for each core, a small machine deadlocks.
    os.environ.setdefault("PJRT_NPROC", str(max(8, os.cpu_count() or 0)))

ON_HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
CAN_LOWER = jax.__version_info__ >= (0, 11, 2)
needs_hopper = pytest.mark.skipif(not (ON_HOPPER and CAN_LOWER), reason="needs a Hopper GPU")


def pallas_running():
    if ON_HOPPER and CAN_LOWER:
        return contextlib.nullcontext()
    if not CAN_INTERPRET:
        pytest.skip("needs a Hopper GPU, or JAX 0.12.1 to interpret the kernels")
    return plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
