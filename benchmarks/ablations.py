"""What each main optimisation is worth: the runtime with that one taken out."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import laya_jax
from benchmarks.contenders import Contender, ours
from laya_jax.runtime import program, runner, staging
from laya_jax.runtime.buckets import Bucket


def for_requests(model: Path) -> list[Contender]:
    with mock.patch.object(program, "with_stacked_layers", lambda model: model):
        unrolled = laya_jax.load(model)

    uploading, forgetful = laya_jax.load(model), laya_jax.load(model)
    forgetful._builder._prompts.capacity = 0

    def plain_buffer(bucket: Any) -> staging.Buffer:
        host = np.empty(bucket.buffer_shape, np.int32)
        return staging.Buffer(host, host)

    mock.patch.object(uploading._runner._staging, "take", plain_buffer).start()
    return [
        ours(laya_jax.load(model, kernels="xla"), "XLA in place of Pallas"),
        ours(unrolled, "layers unrolled, weights not stacked"),
        ours(uploading, "ids uploaded from NumPy"),
        ours(forgetful, "no question cache"),
    ]


def for_batches(model: Path) -> list[Contender]:
    agent = laya_jax.load(model)

    def one_row_to_512_tokens(self: Bucket, tokens: int, options: int) -> int:
        return max(512, tokens)

    return [
        ours(laya_jax.load(model, kernels="xla"), "XLA in place of Pallas"),
        _patched(
            agent, "rows padded to 512, not packed", Bucket, "footprint", one_row_to_512_tokens
        ),
        _patched(agent, "host and device take turns", runner.Runner, "_launch", _launch_and_wait()),
    ]


def _launch_and_wait() -> Callable[..., Any]:
    launch = runner.Runner._launch

    def waiting(*arguments: Any) -> Any:
        flight = launch(*arguments)
        flight.output.block_until_ready()
        return flight

    return waiting


def _patched(agent: laya_jax.Agent, name: str, owner: Any, attribute: str, value: Any) -> Contender:
    contender = ours(agent, name)
    return dataclasses.replace(
        contender, many=mock.patch.object(owner, attribute, value)(contender.many)
    )
