"""The choice between XLA and Pallas, and of the type that matrix products take."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from laya_jax.errors import ArgumentError, brief

Kernels = Literal["auto", "xla", "pallas"]

PALLAS_HEAD_DIM = 64
_OLDEST_PALLAS_JAX = (0, 11, 2)
_DTYPES = ("float32", "float16", "bfloat16")
_DEFAULT_DTYPES = {"cpu": "float32", "tpu": "bfloat16", "gpu": "float16"}


@dataclasses.dataclass(frozen=True)
class Backend:
    """How the ops run. `dtype` is for matrix operands; everything else stays float32."""

    kernels: Literal["xla", "pallas"] = "xla"
    dtype: str = "float32"
    cores: int = 132  # Streaming multiprocessors, which persistent kernels fill exactly once.
    reason: str = dataclasses.field(default="", compare=False)

    @property
    def is_pallas(self) -> bool:
        return self.kernels == "pallas"

    def __str__(self) -> str:
        return f"{self.kernels} kernels in {self.dtype} ({self.reason or 'set by hand'})"


def choose_backend(
    kernels: str, dtype: DTypeLike, device: Any, *, head_dims: set[int], mlp_width: int
) -> Backend:
    """Resolve "auto" for this device and model. Kernels asked for by name run or raise."""
    if kernels not in ("auto", "xla", "pallas"):
        raise ArgumentError(f"kernels must be 'auto', 'xla' or 'pallas', not {brief(kernels)}")
    name = _dtype_name(dtype, device.platform)
    if kernels == "xla":
        return Backend("xla", name, reason="as requested")
    obstacle = _pallas_problem(name, device, head_dims, mlp_width)
    if obstacle is None:
        return Backend("pallas", name, device.core_count, f"{device.device_kind} is a Hopper GPU")
    if kernels == "pallas":
        raise ArgumentError(f"kernels='pallas' cannot run: {obstacle}; use kernels='auto'")
    return Backend("xla", name, reason=obstacle)


def _dtype_name(dtype: DTypeLike, platform: str) -> str:
    if isinstance(dtype, str) and dtype == "auto":
        return _DEFAULT_DTYPES.get(platform, "float32")
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = ""
    if name not in _DTYPES:
        raise ArgumentError(f"dtype must be 'auto' or one of {_DTYPES}, not {brief(dtype)}")
    return name


def _pallas_problem(dtype: str, device: Any, head_dims: set[int], mlp_width: int) -> str | None:
    if device.platform != "gpu" or getattr(device, "compute_capability", None) != "9.0":
        return f"the Pallas kernels need a Hopper GPU, and the device is {device.device_kind}"
    if jax.__version_info__ < _OLDEST_PALLAS_JAX:
        return f"the Pallas kernels need JAX 0.11.2 or newer, and this is {jax.__version__}"
    if dtype == "float32":
        return "the Pallas kernels need float16 or bfloat16"
    if head_dims != {PALLAS_HEAD_DIM} or mlp_width % 64:
        return "the Pallas kernels need heads of width 64 and an MLP width divisible by 64"
    return None
