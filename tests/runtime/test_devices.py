import os
import subprocess
import sys

import jax
import pytest

from laya_jax import ArgumentError, LayaWarning
from laya_jax.runtime import devices
from laya_jax.runtime.devices import choose_placement
from tests.support.standins import ROOT, write_variant


def on_four_devices(program, *arguments):
    """The number of CPU devices is fixed when JAX starts, so these need a process of their own."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", program, *map(str, arguments)]
    finished = subprocess.run(
        command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=300
    )
    assert finished.returncode == 0, finished.stderr[-3000:]


def test_several_devices_give_one_devices_results(tmp_path):
    program = """
import sys, jax, numpy as np, laya_jax
from laya_jax.runtime.executables import SHARED
from tests.support.requests import QUESTIONS, text_of

states = [text_of(count) for count in range(1, 400, 30)]
expected = laya_jax.load(sys.argv[1], "cpu:3").logits(states, QUESTIONS)
for devices in ("all", jax.devices()[1:]):
    agent = laya_jax.load(sys.argv[1], devices=devices, cache_dir=sys.argv[2])
    actual = agent.logits(states, QUESTIONS)
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-5)
    np.testing.assert_allclose(actual.action, expected.action, atol=1e-5)
    single = agent.logits(states[:1], QUESTIONS)
    np.testing.assert_allclose(single.values, expected.values[:3], atol=1e-5)
    program, bucket = SHARED.held()[-1]
    sharding = SHARED.get((program, bucket)).output_shardings
    assert len(sharding.device_set) == bucket.lines > 2 and not sharding.is_fully_replicated

SHARED._values.clear()
agent = laya_jax.load(sys.argv[1], devices=jax.make_mesh((2, 2), ("x", "y")), cache_dir=sys.argv[2])
np.testing.assert_allclose(agent.logits(states, QUESTIONS).values, expected.values, atol=1e-5)
assert agent.stats.disk_hits and not agent.stats.compiles, agent.stats
"""
    sizes = {"width": 32, "mlp_width": 32, "global_layers": (True, False), "head_layers": 1}
    folder = write_variant(tmp_path / "model", "english-parallel", **sizes)
    on_four_devices(program, folder, tmp_path / "steps")


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="needs JAX 0.12.1's interpreter")
def test_pallas_kernels_are_sharded_too(tmp_path):
    program = """
import sys, itertools, pathlib, numpy as np, laya_jax.inference.engine
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, shared_memory
from jax.experimental.pallas import mosaic_gpu as plgpu
from tests.support.requests import NOUL, text_of
from tests.support.standins import write_variant

# When one device finishes, the interpreter checks that no device holds a barrier. Others still do.
gpu_callbacks.call_assert_no_barriers_allocated = lambda token: token
# It also restarts every device's count of accumulators, so that two live ones may share an id.
ids = itertools.count(-100, -1)
shared_memory.GPUSharedMemory.get_next_wgmma_accumulator_id = lambda *_: next(ids)

sizes = {"global_layers": (True,), "mlp_width": 64, "head_layers": 0}
folder = write_variant(pathlib.Path(sys.argv[1]), **sizes)
states = [text_of(20), text_of(15)]
expected = laya_jax.load(folder).logits(states, NOUL)
laya_jax.inference.engine.choose_backend = lambda *_, **__: laya_jax.Backend("pallas", "float16")
agent = laya_jax.load(folder, devices=2, deterministic=True)  # In the smallest bucket.
plgpu.set_gpu_interpret_mode()  # For every thread, since another compiles.
np.testing.assert_allclose(agent.logits(states, NOUL).values, expected.values, atol=5e-3)
assert agent.backend.is_pallas and agent.stats.padded_tokens == 2 * 64, agent.stats
"""
    on_four_devices(program, tmp_path)


def test_a_missing_accelerator_falls_back_to_the_cpu_with_a_warning():
    with pytest.warns(LayaWarning, match="no device 'cuda:99'"):
        assert choose_placement("cuda:99", None).devices[0].platform == "cpu"


@pytest.mark.parametrize(
    ("device", "devices"),
    [
        ("abacus", None),
        ("cpu", "all"),
        (None, []),
        (None, 0),
        (None, 99),
        (None, "cpu"),
        (None, ["cpu", "cpu"]),
    ],
)
def test_bad_devices(device, devices):
    with pytest.raises(ArgumentError, match="device"):
        choose_placement(device, devices)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_is_told_what_to_do(small_folder):
    program = """
import multiprocessing, sys, pytest, laya_jax
from tests.support.requests import NOUL

agent = laya_jax.load(sys.argv[1])
def ask(text):
    return agent.predict(text, NOUL)
stream = agent.predict_stream(["a"], NOUL)
def draw(_):
    return next(stream)
with multiprocessing.get_context("fork").Pool(1) as pool:
    for work, argument in ((ask, "a"), (draw, 0), (laya_jax.load, sys.argv[1])):
        with pytest.raises(laya_jax.ArgumentError, match="was forked.*spawn"):
            pool.apply_async(work, [argument]).get(20)
"""
    on_four_devices(program, small_folder)


@pytest.mark.skipif(os.name != "posix" or jax.default_backend() != "cpu", reason="needs no GPU")
@pytest.mark.parametrize(("driver", "extra"), [("12.4", "cuda12"), ("13.0", "cuda13")])
def test_a_gpu_that_goes_unused_is_pointed_out(tmp_path, monkeypatch, driver, extra):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '| CUDA Version: {driver} |'")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices._point_out_unused_gpu.cache_clear()
    choose_placement("cpu", None)  # Whoever asks for the CPU is not told.
    with pytest.warns(LayaWarning, match=rf"GPU that JAX does not use.*\[{extra}\]"):
        choose_placement(None, None)
