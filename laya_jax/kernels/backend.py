"""The table of backends, and the choice of one and of the type that matrix products take."""

import dataclasses
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from laya_jax.errors import ArgumentError, brief, require_choice
from laya_jax.kernels import attention, geglu, project, residual, rope
from laya_jax.kernels.mosaic import WGMMA_ROWS, differentiable

_OLDEST_PALLAS_JAX = (0, 11, 2)
_DTYPES = ("float32", "float16", "bfloat16")
_DEFAULT_DTYPES = {"cpu": "float32", "tpu": "bfloat16", "gpu": "float16"}
_STATIC_ARGUMENTS = {"project": "activation", "read_normed": "epsilon", "attention": "heads"}


@dataclasses.dataclass(frozen=True)
class Backend:
    """How the model's ops run.

    Attributes:
        kernels: "xla" or "pallas".
        dtype: The type of matrix operands. Everything else stays float32.
        cores: The GPU's streaming multiprocessors, which persistent kernels fill exactly once.
        reason: Why these kernels were chosen.
    """

    kernels: str = "xla"
    dtype: str = "float32"
    cores: int = 132
    reason: str = dataclasses.field(default="", compare=False)

    @property
    def is_pallas(self) -> bool:
        """Whether the Pallas kernels run."""
        return self.kernels == "pallas"

    @property
    def ops(self) -> "Ops":
        """The functions that the layers call. Their names and arguments may change."""
        return _jitted_ops(self)

    def __str__(self) -> str:
        return f"{self.kernels} kernels in {self.dtype} ({self.reason or 'set by hand'})"


class Ops(NamedTuple):
    """A backend's ops, each called as its reference is, and all else that callers need to know."""

    project: Callable[..., jax.Array]
    project_rope: Callable[..., jax.Array]
    project_geglu: Callable[..., jax.Array]
    project_add: Callable[..., residual.Residual]
    read_normed: Callable[..., tuple[residual.Residual, jax.Array]]
    attention: Callable[..., jax.Array]
    plan_attention: Callable[..., Any]
    token_multiple: int = 1  # The ops take only lengths that are multiples of this.
    skips_masked_blocks: bool = False  # Then a long line of short rows costs nothing extra.
    reads_stacked_weights: bool = False  # In place. XLA would copy each layer out of its stack.
    compiler_options: dict[str, Any] | None = None


class Needs(NamedTuple):
    """What a backend is asked to run."""

    device: Any
    dtype: str
    head_dims: set[int]
    mlp_width: int


class Implementation(NamedTuple):
    ops: Callable[[Backend], Ops]
    problem: Callable[[Needs], str | None] = lambda _: None  # Why it cannot run, if it cannot.
    merit: str = ""  # Why "auto" takes it, said of the device.


def _xla_ops(backend: Backend) -> Ops:
    return Ops(
        project.reference,
        rope.reference,
        geglu.reference,
        residual.add_reference,
        partial(residual.norm_reference, dtype=backend.dtype),
        attention.reference,
        attention.plan_reference,
    )


def _pallas_ops(backend: Backend) -> Ops:
    xla, cores = _xla_ops(backend), backend.cores
    return Ops(
        differentiable(partial(project.pallas, cores=cores), xla.project),
        differentiable(partial(rope.pallas, cores=cores), xla.project_rope),
        differentiable(partial(geglu.pallas, cores=cores), xla.project_geglu),
        partial(residual.add_pallas, cores=cores),
        differentiable(partial(residual.norm_pallas, dtype=backend.dtype), xla.read_normed),
        differentiable(attention.pallas, xla.attention),
        attention.plan_pallas,
        token_multiple=WGMMA_ROWS,
        skips_masked_blocks=True,
        reads_stacked_weights=True,
        # Beside these kernels XLA has only tiny products left, not worth seconds of tuning.
        compiler_options={"xla_gpu_autotune_level": 0},
    )


def _pallas_problem(needs: Needs) -> str | None:
    if not is_hopper(needs.device):
        return f"the Pallas kernels need a Hopper GPU, and the device is {needs.device.device_kind}"
    if jax.__version_info__ < _OLDEST_PALLAS_JAX:
        return f"the Pallas kernels need JAX 0.11.2 or newer, and this is {jax.__version__}"
    if needs.dtype == "float32":
        return "the Pallas kernels need float16 or bfloat16"
    if needs.head_dims != {attention.HEAD_DIM} or needs.mlp_width % 64:
        return "the Pallas kernels need heads of width 64 and an MLP width divisible by 64"
    return None


# "auto" takes the first that can run.
BACKENDS = {
    "pallas": Implementation(_pallas_ops, _pallas_problem, "is a Hopper GPU"),
    "xla": Implementation(_xla_ops),
}


def choose_backend(
    kernels: str, dtype: DTypeLike, device: Any, *, head_dims: set[int], mlp_width: int
) -> Backend:
    """Resolve "auto" for this device and model. Kernels asked for by name run or raise."""
    require_choice("kernels", kernels, ["auto", *BACKENDS])
    needs = Needs(device, _dtype_name(dtype, device.platform), head_dims, mlp_width)
    problem = None
    for name in BACKENDS if kernels == "auto" else [kernels]:
        passed_over, problem, merit = problem, BACKENDS[name].problem(needs), BACKENDS[name].merit
        if not problem:
            reason = passed_over or (f"{device.device_kind} {merit}" if merit else "as requested")
            return Backend(name, needs.dtype, getattr(device, "core_count", Backend.cores), reason)
    raise ArgumentError(f"the {kernels!r} kernels cannot run: {problem}; choose 'auto'")


def is_hopper(device: Any) -> bool:
    return device.platform == "gpu" and getattr(device, "compute_capability", None) == "9.0"


@cache
def _jitted_ops(backend: Backend) -> Ops:
    """Each is traced once for each shape, however many layers call it."""
    ops = BACKENDS[require_choice("kernels", backend.kernels, BACKENDS)].ops(backend)
    jitted: dict[str, Any] = {
        name: jax.jit(op, static_argnames=_STATIC_ARGUMENTS.get(name, ()))
        for name, op in ops._asdict().items()
        if callable(op) and name != "plan_attention"
    }
    return ops._replace(**jitted)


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
