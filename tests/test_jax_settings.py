"""Settings that researchers often change in JAX make no difference here."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import laya_jax
from laya_jax.jax_defaults import jax_defaults
from tests.support.requests import NOUL
from tests.support.standins import FIXTURES, ROOT


@pytest.fixture
def unusual():
    settings = {
        "jax_enable_x64": True,
        "jax_numpy_rank_promotion": "raise",
        "jax_numpy_dtype_promotion": "strict",
    }
    usual = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    yield
    for name, value in usual.items():
        jax.config.update(name, value)


def test_64_bit_types_and_strict_promotion(small_folder, empty_cache, unusual):
    def results():
        agent = laya_jax.load(small_folder, dtype="float32")
        fit = laya_jax.calibrate(FIXTURES / "formats/logits_v1.npz", "bias", folds=2)
        return agent.logits(["a"], NOUL).values, agent.embed(["a"]), fit.after.nll

    found = results()
    assert jax.numpy.ones(1).dtype == "float64"
    with jax_defaults():
        for actual, expected in zip(found, results(), strict=True):
            np.testing.assert_array_equal(actual, expected)


def test_jaxs_own_cache_does_not_spoil_ours(small_folder, tmp_path):
    program = f"""
import jax, laya_jax
from laya_jax.runtime import executables
for cache_dir in (None, {str(tmp_path / "ours")!r}, {str(tmp_path / "ours")!r}):
    jax.clear_caches()
    executables.SHARED = laya_jax.lru.LRU(1)
    print(laya_jax.load({str(small_folder)!r}, cache_dir=cache_dir).predict("a", {NOUL!r}))
"""
    theirs = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "theirs"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-c", program]
    lines = subprocess.check_output(command, cwd=ROOT, env=os.environ | theirs).splitlines()
    assert lines == lines[:1] * 3
