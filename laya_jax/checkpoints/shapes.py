"""The config that describes a model as it now is, if any does."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from flax import nnx

from laya_jax.checkpoints.tensors import abstract_model
from laya_jax.errors import ArgumentError
from laya_jax.model.config import ModelConfig
from laya_jax.model.network import DecisionModel

_NAMED_PROBLEMS = 5
_NOT_STRUCTURE = ("config", "backend")


def config_of(model: DecisionModel) -> ModelConfig:
    """It follows the number, kinds and MLP width of the layers. Other reshaping is refused."""
    encoder = model.encoder
    config, layers = encoder.config, list(encoder.layers)
    if not layers:
        raise ArgumentError("a checkpoint cannot hold this model: its encoder has no layers")
    kernel = getattr(getattr(layers[0], "down", None), "kernel", None)
    config = dataclasses.replace(
        config,
        global_layers=tuple(bool(getattr(layer, "is_global", True)) for layer in layers),
        mlp_width=config.mlp_width if kernel is None else kernel.shape[-1],
        norm_epsilon=getattr(encoder.final_norm, "epsilon", config.norm_epsilon),
        head_layers=len(model.head),
    )
    if problems := list(_differences(model, abstract_model(config, model.backend), "model")):
        more = len(problems) - _NAMED_PROBLEMS
        listed = "; ".join(problems[:_NAMED_PROBLEMS]) + f"; and {more} more" * (more > 0)
        raise ArgumentError(f"a checkpoint cannot hold this model: {listed}")
    return config


def _differences(found: Any, wanted: Any, path: str) -> Iterator[str]:
    if _described(found) != _described(wanted):
        yield f"{path} is {_described(found)}, where the format has {_described(wanted)}"
    elif isinstance(wanted, nnx.List | nnx.Module) and not isinstance(wanted, nnx.Embed):
        own, expected = _members(found), _members(wanted)
        for name in own | expected:
            yield from _differences(own.get(name), expected.get(name), f"{path}.{name}")
    elif isinstance(wanted, nnx.Embed):  # Its other members are Flax's, and say how it was made.
        yield from _differences(found.embedding, wanted.embedding, f"{path}.embedding")


def _members(node: Any) -> dict[Any, Any]:
    if isinstance(node, nnx.List):
        return dict(enumerate(node))
    return {
        name: member
        for name, member in vars(node).items()
        if not name.startswith("_pytree") and name not in _NOT_STRUCTURE
    }


def _described(node: Any) -> object:
    if isinstance(node, nnx.Param):
        return f"a weight of shape {list(node.shape)}"
    if node is None:
        return "nothing"
    return node if isinstance(node, int | float | str) else f"of type {type(node).__name__}"
