"""The step that is compiled for each bucket: one buffer of ids in, one of logits out."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from laya_jax._util.jax_defaults import jax_defaults
from laya_jax.kernels.backend import Backend
from laya_jax.model import batch
from laya_jax.model.network import DecisionModel
from laya_jax.model.quantising import with_int8_weights
from laya_jax.model.stacking import with_stacked_layers
from laya_jax.runtime.buckets import Bucket
from laya_jax.runtime.devices import LINES, Placement
from laya_jax.runtime.transfers import transfers_for

# A flat tuple dispatches about ten times sooner than a module does.
FlatWeights = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A model's structure without its weights. Models of one architecture share one `Program`."""

    structure: Any
    weight_types: tuple[jax.ShapeDtypeStruct, ...]
    placement: Placement
    backend: Backend

    def is_like(self, other: "Program") -> bool:
        """Equality, which is too slow for the keys of a cache that every step reads."""
        return vars(self) == vars(other)

    def step(self, bucket: Bucket, weights: FlatWeights, buffer: jax.Array) -> jax.Array:
        """Each line's option logits, followed by the action logits of each of its rows."""
        model = jax.tree.unflatten(self.structure, weights)
        output = model(batch.view(buffer, bucket.length, bucket.option_slots))
        return jnp.concatenate([output.logits, output.action_logits.reshape(len(buffer), -1)], 1)

    def _trace(self, bucket: Bucket) -> jax.stages.Traced:
        placement = self.placement
        step: Any = functools.partial(self.step, bucket)
        if len(placement.devices) > 1:
            # XLA cannot partition a Pallas kernel, so each device is given its lines explicitly.
            lines = PartitionSpec(LINES)
            step = jax.shard_map(
                step,
                mesh=placement.mesh,
                in_specs=(PartitionSpec(), lines),
                out_specs=lines,
                check_vma=False,
            )
        transfers = transfers_for(placement)
        jitted = jax.jit(transfers.wrap(step, bucket), out_shardings=transfers.sharding)
        return jitted.trace(self.weight_types, transfers.input_type(bucket))

    @jax_defaults()
    def compile(self, bucket: Bucket, between_stages: Callable[[], None]) -> jax.stages.Compiled:
        traced = self._trace(bucket)
        between_stages()
        lowered = traced.lower()
        between_stages()
        return lowered.compile(self.backend.ops.compiler_options)


def program_of(model: DecisionModel, placement: Placement) -> Program:
    """The model's weights may be shapes alone."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(served, model))
    types = (jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=placement.weights) for w in leaves)
    return _shared_program(structure, tuple(types), placement, model.backend)


def on_backend(program: Program, backend: Backend) -> Program:
    """A program that takes the same weights, and runs other kernels."""
    model = jax.tree.unflatten(program.structure, program.weight_types)
    model.backend = backend
    structure = jax.tree.structure(model)
    return _shared_program(structure, program.weight_types, program.placement, backend)


def weights_of(model: DecisionModel, placement: Placement) -> FlatWeights:
    """The weights as the steps of the model's program take them."""
    return tuple(jax.device_put(jax.tree.leaves(served(model)), placement.weights))


@jax_defaults()
def served(model: DecisionModel) -> DecisionModel:
    """A model with the same logits, whose weights are in the form that its ops read best."""
    ops = model.backend.ops
    model = with_int8_weights(model) if ops.reads_quantised_weights else model
    return with_stacked_layers(model) if ops.reads_stacked_weights else model


_shared_program = functools.lru_cache(maxsize=64)(Program)
