from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import laya_jax
from laya_jax import ArgumentError
from laya_jax.kernels.backend import BACKENDS, Implementation, choose_backend
from tests.support.requests import NOUL

H100 = SimpleNamespace(platform="gpu", compute_capability="9.0", device_kind="H100", core_count=114)
A100 = SimpleNamespace(platform="gpu", compute_capability="8.0", device_kind="A100")
TPU = SimpleNamespace(platform="tpu", device_kind="TPU v5")
CPU = SimpleNamespace(platform="cpu", device_kind="cpu")


@pytest.fixture(autouse=True)
def recent_jax(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))


def choose(device, kernels="auto", dtype="auto", head_dim=64):
    return choose_backend(kernels, dtype, device, head_dims={head_dim}, mlp_width=2624)


def test_pallas_is_the_default_on_hopper():
    backend = choose(H100)
    assert (backend.kernels, backend.dtype, backend.cores) == ("pallas", "float16", 114)
    assert choose(H100, dtype=jnp.bfloat16).dtype == "bfloat16"
    assert choose(H100, "xla").kernels == "xla"


@pytest.mark.parametrize(
    ("device", "options", "dtype", "reason"),
    [
        (CPU, {}, "float32", "Hopper"),
        (A100, {}, "float16", "A100"),
        (TPU, {}, "bfloat16", "TPU v5"),
        (H100, {"dtype": "float32"}, "float32", "float16 or bfloat16"),
        (H100, {"head_dim": 32}, "float16", "heads of width 64"),
    ],
)
def test_auto_says_why_it_took_xla_and_a_request_for_pallas_raises(device, options, dtype, reason):
    backend = choose(device, **options)
    assert (backend.kernels, backend.dtype) == ("xla", dtype)
    assert reason in backend.reason
    with pytest.raises(ArgumentError, match=reason):
        choose(device, "pallas", **options)


def test_older_jax_takes_xla(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "0.11.2" in choose(H100).reason


@pytest.mark.parametrize("options", [{"kernels": "triton"}, {"dtype": "int8"}, {"dtype": "fp16"}])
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
