"""Which tensors are trained, and LoRA. Everything is keyed by Laya's tensor names."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from laya_jax.checkpoints.tensors import UNUSED, Tensors
from laya_jax.training.config import TrainConfig

Params = dict[str, Any]

_DOWN, _UP = ".lora_down", ".lora_up"
_LORA_SCALE = 2.0  # Alpha over the rank.


def is_encoder(name: str) -> bool:
    return name.startswith("encoder.")


def partition(tensors: Tensors, config: TrainConfig) -> tuple[Params, Params]:
    """The trained tensors in float32, and the frozen ones. No loss reaches the action head."""
    trained, frozen, rng = {}, {}, np.random.default_rng(config.seed)
    for name, tensor in sorted(tensors.items()):
        is_unreached = name == UNUSED or name.startswith("act_head.")
        if is_unreached or (is_encoder(name) and config.tune != "full"):
            frozen[name] = tensor
        else:
            trained[name] = tensor.astype(np.float32)
        if config.tune == "lora" and name.startswith("encoder.layers.") and tensor.ndim == 2:
            outputs, inputs = tensor.shape
            down = rng.uniform(-1, 1, (config.lora_rank, inputs)) / math.sqrt(inputs)
            trained[name + _DOWN] = down.astype(np.float32)
            trained[name + _UP] = np.zeros((outputs, config.lora_rank), np.float32)
    return trained, frozen


def merged(trained: Mapping[str, Any], frozen: Mapping[str, Any]) -> Params:
    """The whole model in float32, with any adapters added in."""
    tensors = {name: tensor.astype(jnp.float32) for name, tensor in frozen.items()}
    for name, tensor in trained.items():
        if name.endswith(_UP):
            base = name.removesuffix(_UP)
            tensors[base] = tensors[base] + _LORA_SCALE * tensor @ trained[base + _DOWN]
        elif not name.endswith(_DOWN):
            tensors[name] = tensor
    return tensors
