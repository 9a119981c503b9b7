from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import laya_jax
from laya_jax import ArgumentError
from laya_jax.kernels.attention import cudnn
from laya_jax.kernels.backend import BACKENDS, Implementation, choose_backend
from tests.support.backends import running
from tests.support.requests import NOUL

H100 = SimpleNamespace(platform="gpu", compute_capability="9.0", device_kind="H100", core_count=114)
A100 = SimpleNamespace(platform="gpu", compute_capability="8.0", device_kind="A100")
T4 = SimpleNamespace(platform="gpu", compute_capability="7.5", device_kind="T4")
B200 = SimpleNamespace(platform="gpu", compute_capability="10.0", device_kind="B200")
AMD = SimpleNamespace(platform="gpu", compute_capability="gfx942", device_kind="MI300")
TPU = SimpleNamespace(platform="tpu", device_kind="TPU v5")
CPU = SimpleNamespace(platform="cpu", device_kind="cpu")


@pytest.fixture(autouse=True)
def recent_jax(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))


@pytest.fixture
def sound_cudnn(monkeypatch):
    monkeypatch.setattr(cudnn, "fault", lambda *_: None)


def choose(device, kernels="auto", dtype="auto", head_dim=64):
    return choose_backend(kernels, dtype, device, head_dims={head_dim}, mlp_width=2624)


def test_pallas_is_the_default_on_hopper():
    backend = choose(H100)
    assert (backend.kernels, backend.dtype, backend.cores) == ("pallas", "float16", 114)
    assert choose(H100, dtype=jnp.bfloat16).dtype == "bfloat16"
    assert choose(H100, "xla").kernels == "xla"


@pytest.mark.parametrize(
    ("device", "options", "taken", "refused", "reason"),
    [
        (A100, {}, "cudnn float16", "pallas", "Hopper GPU, and the device is A100"),
        (B200, {"dtype": "bfloat16"}, "cudnn bfloat16", "pallas", "B200"),
        (H100, {"head_dim": 32}, "cudnn float16", "pallas", "heads of width 64"),
        (H100, {"dtype": "float32"}, "xla float32", "pallas", "float16 or bfloat16"),
        (A100, {"dtype": "float32"}, "xla float32", "cudnn", "cuDNN needs float16"),
        (A100, {"head_dim": 20}, "xla float16", "cudnn", "multiple of 8"),
        (T4, {}, "xla float16", "cudnn", "from Ampere on, and the device is T4"),
        (AMD, {}, "xla float16", "cudnn", "MI300"),
        (CPU, {}, "xla float32", "pallas", "cpu"),
        (CPU, {}, "xla float32", "cudnn", "cpu"),
    ],
)
@pytest.mark.usefixtures("sound_cudnn")
def test_auto_says_why_it_passed_kernels_over_and_a_request_for_them_raises(
    device, options, taken, refused, reason
):
    backend = choose(device, **options)
    assert f"{backend.kernels} {backend.dtype}" == taken
    assert reason in backend.reason
    with pytest.raises(ArgumentError, match=reason):
        choose(device, refused, **options)


@pytest.mark.usefixtures("sound_cudnn")
def test_older_jax_takes_cudnn(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert (choose(H100).kernels, "0.11.2" in choose(H100).reason) == ("cudnn", True)


def test_a_tpu_takes_splash_attention_only_on_request():
    assert (
        str(choose(TPU)) == "xla kernels in bfloat16 (the 'pallas' kernels have never run on a TPU)"
    )
    assert (choose(TPU, "pallas").kernels, choose(TPU, "pallas").platform) == ("pallas", "tpu")
    with pytest.raises(ArgumentError, match="bfloat16 or float32"):
        choose(TPU, "pallas", "float16")


def unmasked(q, k, v, attend=jax.nn.dot_product_attention, **_):
    return attend(*(part.astype("float32") for part in (q, k, v))).astype(q.dtype)


def missing(*_, **__):
    raise RuntimeError("cuDNN is not detected.\nMany more lines.")


@pytest.mark.parametrize(
    ("attention", "reason"),
    [
        (unmasked, "relative error was"),
        (lambda q, *_, **__: q * jnp.nan, "nan"),
        (missing, "detected.)"),
    ],
)
def test_a_cudnn_that_fails_its_check_is_not_taken(monkeypatch, attention, reason):
    check = cudnn.fault.__wrapped__
    monkeypatch.setattr(cudnn, "fault", lambda _, *rest: check(jax.devices()[0], *rest))
    monkeypatch.setattr(cudnn, "_attend", lambda heads: attention(*heads[:3]))
    assert (choose(A100).kernels, reason in choose(A100).reason) == ("xla", True)
    with pytest.raises(ArgumentError, match="failed its check"):
        choose(A100, "cudnn")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_sound_cudnn_passes_its_check(dtype):
    with running(f"cudnn-{dtype}"):
        assert cudnn.fault.__wrapped__(jax.devices()[0], dtype, 64) is None


@pytest.mark.parametrize("options", [{"kernels": "triton"}, {"dtype": "int4"}, {"dtype": "fp16"}])
def test_unknown_names_are_refused(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        choose(CPU, **options)


def test_a_new_backend_is_one_entry(monkeypatch, small_folder):
    def ops(backend):
        xla = BACKENDS["xla"].ops(backend)
        return xla._replace(project_geglu=lambda *it: 0 * xla.project_geglu(*it))

    monkeypatch.setitem(BACKENDS, "no-mlp", Implementation(ops))
    plain, changed = (laya_jax.load(small_folder, "cpu", kernels=it) for it in ("auto", "no-mlp"))
    plain.model.encoder.layers[0].down.kernel[...] *= 0
    expected, actual = (it.logits(["a"], NOUL).values for it in (plain, changed))
    assert (changed.backend.kernels, actual) == ("no-mlp", pytest.approx(expected, abs=1e-5))
