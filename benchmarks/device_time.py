"""Time on the GPU itself, kernel by kernel, read from a profiler trace."""

import collections
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


def kernel_microseconds(call: Callable[[], Any], repeats: int = 10) -> dict[str, float]:
    """The mean time that one call spends in each kernel, slowest first."""
    jax.block_until_ready(call())
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(repeats):
                jax.block_until_ready(call())
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    totals: collections.Counter[str] = collections.Counter()
    for plane in trace.planes:
        for line in plane.lines if plane.name.startswith("/device:GPU") else ():
            for event in line.events if "Stream" in line.name else ():
                totals[event.name.removesuffix("_mosaic_gpu_kernel")[:60]] += int(event.duration_ns)
    return {name: round(total / repeats / 1e3, 2) for name, total in totals.most_common()}
