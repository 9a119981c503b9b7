"""Lowering finds faults of layout and memory without the hardware."""

import dataclasses
import os
import sys
from types import SimpleNamespace

import jax
import pytest
from flax import nnx
from jax.interpreters import mlir

from laya_jax import Backend, DecisionModel
from laya_jax.checkpoints.tensors import abstract_model
from laya_jax.model.batch import view
from laya_jax.runtime import program
from laya_jax.runtime.buckets import Bucket, default_ladder
from laya_jax.runtime.program import served
from tests.support.pallas import CAN_LOWER
from tests.support.standins import FULL_SIZE, SMALL

LARGE = dataclasses.replace(FULL_SIZE, global_layers=FULL_SIZE.global_layers[:7])
BASE = dataclasses.replace(LARGE, width=768, heads=12, mlp_width=1152, option_layout="parallel")


@pytest.mark.skipif(not CAN_LOWER, reason="the kernels need JAX 0.11.2")
@pytest.mark.parametrize(
    ("config", "dtype", "bucket"),
    [(LARGE, "float16", bucket) for bucket in default_ladder("gpu", True, 512, None, 1).buckets]
    + [(BASE, "float16", bucket) for bucket in (Bucket(1, 64), Bucket(1, 512), Bucket(2, 8192))]
    + [(LARGE, "int8", bucket) for bucket in (Bucket(1, 64), Bucket(1, 512), Bucket(2, 8192))]
    + [(BASE, "int8", Bucket(1, 4096))],
    ids=lambda value: getattr(value, "width", str(value)),
)
def test_every_bucket_lowers_to_pallas_kernels(config, dtype, bucket):
    backend = Backend("pallas", dtype)
    model = nnx.eval_shape(lambda: DecisionModel(config, backend, rngs=nnx.Rngs(0)))

    def step(model, buffer):
        return served(model)(view(buffer, bucket.length, bucket.option_slots))

    with jax.enable_x64(config is BASE):  # Which would widen the kernels' indices.
        traced = jax.jit(step).trace(model, jax.ShapeDtypeStruct(bucket.buffer_shape, "int32"))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") >= 7  # An encoder layer's worth, at the least.


@pytest.mark.skipif(not CAN_LOWER, reason="the kernels need JAX 0.11.2")
def test_another_process_lowers_a_step_and_finds_its_kernels():
    recipe = program.Recipe(abstract_model, (SMALL, Backend("pallas", "float16")))
    exported, kernels = program._lowered_elsewhere(recipe, Bucket(1, 64))
    assert exported.in_avals[-1].shape == Bucket(1, 64).buffer_shape
    assert 7 <= len(kernels) <= exported.mlir_module().count("custom_call @mosaic_gpu")
    with mlir.make_ir_context():
        assert all(mlir.ir.Module.parse(kernel).operation.verify() for kernel in kernels)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a priority is the process's")
def test_kernels_that_compile_in_the_background_give_way_to_the_caller():
    usual, priorities = os.nice(0), []
    client = SimpleNamespace(compile_and_load=lambda *_: priorities.append(os.nice(0)))
    with program._compiling_side_by_side(["a", "b", "c"], SimpleNamespace(id=0, client=client), 3):
        pass
    assert (priorities, os.nice(0)) == ([min(19, usual + 3)] * 3, usual)


@pytest.mark.parametrize("bucket", [Bucket(1, 64), Bucket(32, 512), Bucket(1, 8192)], ids=str)
@pytest.mark.parametrize("config", [LARGE, BASE], ids=lambda config: config.option_layout)
def test_splash_attention_lowers_for_a_tpu(config, bucket):
    backend = Backend(
        "pallas", "bfloat16", cores=0, platform="tpu"
    )  # Not one that was interpreted.
    model = nnx.eval_shape(lambda: DecisionModel(config, backend, rngs=nnx.Rngs(0)))
    step = jax.jit(lambda model, buffer: model(view(buffer, bucket.length, bucket.option_slots)))
    traced = step.trace(model, jax.ShapeDtypeStruct(bucket.buffer_shape, "int32"))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("custom_call @tpu_custom_call") >= 2  # A local layer's and a global one's.
