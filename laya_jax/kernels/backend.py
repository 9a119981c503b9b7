"""The table of backends, and the choice of one and of the type that matrix products take."""

import dataclasses
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from laya_jax.errors import ArgumentError, brief, require_choice
from laya_jax.kernels import geglu, int8, lora, norm, project, residual, rope, training
from laya_jax.kernels.attention import cudnn, hopper, splash, xla
from laya_jax.kernels.derivatives import differentiable
from laya_jax.kernels.mosaic import WGMMA_ROWS
from laya_jax.kernels.weights import UNTUNED, Affine, apply_linear, apply_narrow, apply_on_cpu

_OLDEST_PALLAS_JAX = (0, 11, 2)
_AMPERE = 8
_DTYPES = ("float32", "float16", "bfloat16", "int8")
_DEFAULT_DTYPES = {"cpu": "float32", "tpu": "bfloat16", "gpu": "float16"}
_STATIC_ARGUMENTS = {
    "project": "activation",
    "read_normed": "epsilon",
    "read_quantised": "epsilon",
    "attention": "heads",
}


@dataclasses.dataclass(frozen=True)
class Backend:
    """How the model's ops run.

    Attributes:
        kernels: "xla", "cudnn" or "pallas"; for an export, "onnxruntime" or "stablehlo".
        dtype: The type of matrix operands. "int8" applies to the largest products alone.
        cores: The GPU's streaming multiprocessors, which persistent kernels fill exactly once.
        reason: Why these kernels were chosen.
        platform: "cpu", "gpu" or "tpu", which the ops are shaped for. By default, JAX's own.
        trains: Whether the ops are those that `train` uses, which are quicker under `grad` and
            take no forward-mode derivative.
    """

    kernels: str = "xla"
    dtype: str = "float32"
    cores: int = 132
    reason: str = dataclasses.field(default="", compare=False)
    platform: str = dataclasses.field(default_factory=jax.default_backend)
    trains: bool = False

    @property
    def is_pallas(self) -> bool:
        """Whether the Pallas kernels run."""
        return self.kernels == "pallas"

    @property
    def float_dtype(self) -> str:
        """The type of the operands that are not int8, in which the weights are held too."""
        return _float_dtype(self.dtype, self.platform)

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
    project_geglu: Callable[..., int8.Operand]
    project_add: Callable[..., residual.Residual]
    read_normed: Callable[..., tuple[residual.Residual, jax.Array]]
    attention: Callable[..., jax.Array]
    # In int8, the next two make quantised operands. Otherwise they are `read_normed` and nothing.
    read_quantised: Callable[..., tuple[residual.Residual, int8.Operand]]
    quantise: Callable[..., int8.Operand]
    plan_attention: Callable[..., Any] = lambda mask: mask  # What `attention` takes for a mask.
    token_multiple: int = 1  # The ops take only lengths that are multiples of this.
    skips_masked_blocks: bool = False  # Then a long line of short rows costs nothing extra.
    reads_stacked_weights: bool = False  # In place. XLA would copy each layer out of its stack.
    most_kept: float = 0.75  # The last layer drops unread tokens if it keeps at most this share.
    reads_quantised_weights: bool = False  # Others it would quantise again at each step.
    # Roughly what a layer keeps for its gradient: for each value of the stream, and for each score.
    kept_bytes: tuple[int, int] = (80, 10)
    has_mosaic_kernels: bool = False  # They take seconds to lower, and can be compiled apart.
    starts_alone: bool = False  # Whether a step's first run needs the device to itself.
    compiler_options: dict[str, Any] | None = None


class Needs(NamedTuple):
    """What a backend is asked to run."""

    device: Any
    dtype: str  # Of the operands that are not int8.
    head_dims: set[int]
    mlp_width: int


class Implementation(NamedTuple):
    ops: Callable[[Backend], Ops]
    problem: Callable[[Needs], str | None] = lambda _: None  # Why it cannot run, if it cannot.
    platforms: tuple[str, ...] = ()  # By default, any.
    untried: tuple[str, ...] = ()  # Those on which it has never run, so that "auto" passes it over.


def _xla_ops(backend: Backend) -> Ops:
    on_cpu = backend.platform == "cpu"
    product = lora.beside(int8.beside(apply_on_cpu if on_cpu else apply_linear))
    return Ops(
        partial(project.reference, product=product),
        partial(rope.on_cpu if on_cpu else rope.reference, product=product),
        partial(geglu.reference, product=product),
        partial(residual.add_reference, product=product),
        partial(norm.reference, dtype=backend.float_dtype),
        partial(xla.reference, platform=backend.platform),
        partial(norm.quantised_reference, dtype=backend.float_dtype),
        int8.reference,
        compiler_options=UNTUNED if backend.platform == "gpu" else None,
    )


def _cudnn_ops(backend: Backend) -> Ops:
    plain = _xla_ops(backend)
    if backend.trains:
        return plain._replace(**training.with_cudnn(backend.dtype))
    # What is added to the stream stays float32, since it can pass the end of float16's range.
    ops = plain._replace(
        project=partial(project.reference, product=int8.beside(apply_narrow)),
        attention=differentiable(cudnn.attention, plain.attention),
        starts_alone=True,
    )
    if backend.dtype == "int8":
        return ops
    narrow_geglu = differentiable(geglu.narrow, plain.project_geglu)

    def project_rope(x: jax.Array, qkv: Affine, rotation: rope.Rotation) -> jax.Array:
        return (plain.project_rope if cudnn.is_short(x) else rope.narrow)(x, qkv, rotation)

    return ops._replace(project_rope=project_rope, project_geglu=narrow_geglu)


def _pallas_ops(backend: Backend) -> Ops:
    plain, cores = _xla_ops(backend), backend.cores
    if backend.platform == "tpu":
        return plain._replace(attention=differentiable(splash.attention, plain.attention))
    if backend.trains:
        return plain._replace(**training.with_pallas(backend.dtype, cores))

    def plain_attention(qkv: jax.Array, plan: hopper.AttentionPlan, *, heads: int) -> jax.Array:
        return plain.attention(qkv, plan.mask, heads=heads)

    return Ops(
        differentiable(partial(project.pallas, cores=cores), plain.project),
        differentiable(partial(rope.pallas, cores=cores), plain.project_rope),
        differentiable(partial(geglu.pallas, cores=cores), plain.project_geglu),
        partial(residual.add_pallas, cores=cores),
        differentiable(partial(norm.pallas, dtype=backend.float_dtype), plain.read_normed),
        differentiable(hopper.attention, plain_attention),
        partial(norm.quantised_pallas, dtype=backend.float_dtype),
        int8.pallas,
        hopper.plan_blocks,
        token_multiple=WGMMA_ROWS,
        skips_masked_blocks=True,
        reads_stacked_weights=True,
        has_mosaic_kernels=True,
        most_kept=0.5,  # Fewer tokens take kernels of their own, so they must save a good share.
        # Beside these kernels XLA has only tiny products left, not worth seconds of tuning.
        compiler_options={"xla_gpu_autotune_level": 0},
    )


def _pallas_problem(needs: Needs) -> str | None:
    if needs.device.platform == "tpu":
        return "splash attention needs bfloat16 or float32" if needs.dtype == "float16" else None
    if not is_hopper(needs.device):
        return f"the Pallas kernels need a Hopper GPU, and the device is {needs.device.device_kind}"
    if jax.__version_info__ < _OLDEST_PALLAS_JAX:
        return f"the Pallas kernels need JAX 0.11.2 or newer, and this is {jax.__version__}"
    if needs.dtype == "float32":
        return "the Pallas kernels need float16 or bfloat16"
    if needs.head_dims != {hopper.HEAD_DIM} or needs.mlp_width % 64:
        return "the Pallas kernels need heads of width 64 and an MLP width divisible by 64"
    return None


def _cudnn_problem(needs: Needs) -> str | None:
    device = needs.device
    if (_nvidia_generation(device) or 0) < _AMPERE:
        return f"cuDNN needs an NVIDIA GPU from Ampere on, and the device is {device.device_kind}"
    if needs.dtype == "float32":
        return "cuDNN needs float16 or bfloat16"
    if any(width % 8 or width > cudnn.WIDEST_HEAD for width in needs.head_dims):
        return f"cuDNN needs heads whose width is a multiple of 8, up to {cudnn.WIDEST_HEAD}"
    faults = (cudnn.fault(device, needs.dtype, width) for width in sorted(needs.head_dims))
    return next(filter(None, faults), None)


# "auto" takes the first that can run.
BACKENDS = {
    "pallas": Implementation(_pallas_ops, _pallas_problem, ("gpu", "tpu"), untried=("tpu",)),
    "cudnn": Implementation(_cudnn_ops, _cudnn_problem, ("gpu",)),
    "xla": Implementation(_xla_ops),
}


def choose_backend(
    kernels: str, dtype: DTypeLike, device: Any, *, head_dims: set[int], mlp_width: int
) -> Backend:
    """Resolve "auto" for this device and model. Kernels asked for by name run or raise."""
    require_choice("kernels", kernels, ["auto", *BACKENDS])
    precision = dtype_name(dtype, device.platform)
    needs = Needs(device, _float_dtype(precision, device.platform), head_dims, mlp_width)
    name, reason = _first_that_runs(needs) if kernels == "auto" else _as_requested(kernels, needs)
    cores = getattr(device, "core_count", Backend.cores)
    return Backend(name, precision, cores, reason, device.platform)


def _first_that_runs(needs: Needs) -> tuple[str, str]:
    platform, passed_over = needs.device.platform, []
    for name, implementation in BACKENDS.items():
        if implementation.platforms and platform not in implementation.platforms:
            continue
        if platform in implementation.untried:
            passed_over.append(f"the {name!r} kernels have never run on a {platform.upper()}")
        elif problem := implementation.problem(needs):
            passed_over.append(problem)
        else:
            return name, "; ".join(passed_over) or f"the first choice on {needs.device.device_kind}"
    raise ArgumentError(f"no kernels can run: {'; '.join(passed_over)}")


def _as_requested(name: str, needs: Needs) -> tuple[str, str]:
    platforms, device = BACKENDS[name].platforms, needs.device
    if platforms and device.platform not in platforms:
        wanted = " or ".join(map(str.upper, platforms))
        problem = f"they need a {wanted}, and the device is {device.device_kind}"
    elif not (problem := BACKENDS[name].problem(needs) or ""):
        return name, "as requested"
    raise ArgumentError(f"the {name!r} kernels cannot run: {problem}; choose 'auto'")


def has_bfloat16(device: Any) -> bool:
    """Whether it is an accelerator that multiplies in bfloat16. A T4 or a V100 does not."""
    return device.platform != "cpu" and (_nvidia_generation(device) or _AMPERE) >= _AMPERE


def _nvidia_generation(device: Any) -> int | None:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]  # AMD's is a name.
    return int(major) if major.isdigit() else None


def is_hopper(device: Any) -> bool:
    return device.platform == "gpu" and getattr(device, "compute_capability", None) == "9.0"


@cache
def _jitted_ops(backend: Backend) -> Ops:
    """Each is traced once for each shape, however many layers call it."""
    ops = BACKENDS[require_choice("kernels", backend.kernels, BACKENDS)].ops(backend)
    if backend.dtype == "int8":
        ops = ops._replace(reads_quantised_weights=True)
    else:
        ops = ops._replace(read_quantised=ops.read_normed, quantise=lambda x: x)
    jitted: dict[str, Any] = {
        name: jax.jit(op, static_argnames=_STATIC_ARGUMENTS.get(name, ()))
        for name, op in ops._asdict().items()
        if callable(op) and name != "plan_attention"
    }
    return ops._replace(**jitted)


def _float_dtype(dtype: str, platform: str) -> str:
    if dtype != "int8":
        return dtype
    return "bfloat16" if platform == "tpu" else "float16"  # On a CPU too, to answer as a GPU does.


def dtype_name(dtype: DTypeLike, platform: str) -> str:
    if isinstance(dtype, str) and dtype == "auto":
        return _DEFAULT_DTYPES.get(platform, "float32")
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = ""
    if name not in _DTYPES:
        raise ArgumentError(f"dtype must be 'auto' or one of {_DTYPES}, not {brief(dtype)}")
    return name
