"""Running the updates, with the host a few steps ahead of the device."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import jax
import numpy as np

from laya_jax._util.atomic import remove_folder
from laya_jax._util.jax_defaults import jax_defaults
from laya_jax._util.waiting import waiting_for
from laya_jax.checkpoints.checkpoint import Checkpoint
from laya_jax.checkpoints.formats import Weights
from laya_jax.errors import DeviceMemoryError, NonFiniteError, argument, brief, warn
from laya_jax.runtime.devices import Placement, when_out_of_memory
from laya_jax.training import parameters, step
from laya_jax.training.batches import Batches, MicroBatch
from laya_jax.training.config import TrainConfig
from laya_jax.training.losses import noise_scale
from laya_jax.training.workspace import RunIdentity, Workspace

Progress = Callable[[int, int, float], None]  # Updates done, their total, and the latest loss.

_UPDATES_IN_FLIGHT = 2
_CHEAP_TO_REDO_SECONDS = 20
_CPU_TOKENS, _MAX_TOKENS = 1024, 16_384


class LoopResult(NamedTuple):
    tensors: dict[str, np.ndarray]  # float32
    losses: list[float]
    resumed_from: int


@dataclasses.dataclass
class Loop:
    checkpoint: Checkpoint
    batches: Batches
    config: TrainConfig
    placement: Placement
    workspace: Workspace
    identity: RunIdentity

    def __post_init__(self) -> None:
        config, device = self.config, self.placement.devices[0]
        usual = "float32" if device.platform == "cpu" else "bfloat16"
        dtype = usual if config.dtype == "auto" else config.dtype
        self._objective = step.Objective(
            self.checkpoint.config, dtype, config.loss, config.dropout, config.remat
        )
        # Settings that the optimiser does not read would only cause it to compile again.
        rates = ("encoder_lr", "head_lr", "warmup", "weight_decay", "grad_clip")
        settings = TrainConfig(**{name: getattr(config, name) for name in rates})
        self._optimiser = step.Optimiser(settings, self.batches.updates)

    def run(self, save_seconds: float, progress: Progress) -> LoopResult:
        trained, frozen = parameters.partition(self.checkpoint.weights.tensors, self.config)
        with when_out_of_memory(_no_memory):
            self._frozen, params = jax.device_put((frozen, trained), self.placement.weights)
            with jax_defaults():
                begun = step.begin(self._optimiser, params)
            self._state, self._sums = jax.device_put(begun, self.placement.weights)
            del params, trained, begun
            if saved := self.workspace.restore(self._state, self.identity):
                del self._state  # Or the device would hold both.
                self._state = jax.device_put(saved, self.placement.weights)
            first = int(self._state.step)
            try:
                self._update_from(first, save_seconds, progress)
            except (KeyboardInterrupt, SystemExit):
                # An interrupt within `apply` leaves no state, and then the last one saved stands.
                if not any(leaf.is_deleted() for leaf in jax.tree.leaves(self._state)):
                    self.workspace.save(self._state, self.identity)
                    warn(f"interrupted; run the same again to resume from {self.workspace.folder}")
                raise
        tensors = parameters.merged(jax.device_get(self._state.params), frozen)
        if (done := int(self._state.step)) < self.batches.updates:
            raise self._halted(done, tensors)
        return LoopResult(tensors, np.asarray(self._state.losses).tolist(), first)

    def _update_from(self, first: int, save_seconds: float, progress: Progress) -> None:
        total = self.batches.updates
        bucket = self.batches.choose_bucket(self._token_budget(), len(self.placement.devices))
        pending: collections.deque[jax.Array] = collections.deque()
        saved, done = time.monotonic(), first
        for number in range(first, total):
            with waiting_for("compiling the training step") if number == first else nullcontext():
                pending.append(self._update(number, self.batches.micro_batches(number, bucket)))
            while len(pending) > (_UPDATES_IN_FLIGHT if number < total - 1 else 0):
                if not math.isfinite(loss := float(pending.popleft())):
                    return
                done += 1
                progress(done, total, loss)
            # Measuring and writing the result can fail too, and should not cost the training.
            patience = save_seconds if done < total else min(save_seconds, _CHEAP_TO_REDO_SECONDS)
            if time.monotonic() - saved >= patience:
                self.workspace.save(self._state, self.identity)
                saved = time.monotonic()

    @jax_defaults()
    def _update(self, number: int, micro_batches: list[MicroBatch]) -> jax.Array:
        sigma = noise_scale(number // self.batches.per_epoch, self.config.epochs)
        for index, micro in enumerate(micro_batches):
            if len(self.placement.devices) > 1:
                micro = micro._replace(batch=jax.device_put(micro.batch, self.placement.lines))
            position = self.config.seed % 2**31, number, index
            inputs = self._state.params, self._frozen, micro, sigma, position
            self._sums = step.accumulate(self._objective, self._sums, *inputs)
        rows = sum(int(micro.targets.used[:, 0].sum()) for micro in micro_batches)
        self._state, self._sums, loss = step.apply(
            self._optimiser, self._state, self._sums, rows, number
        )
        return loss

    def _token_budget(self) -> int:
        """For one micro-batch on one device: what its memory should hold, by a rough estimate."""
        limit = (self.placement.devices[0].memory_stats() or {}).get("bytes_limit")
        if self.config.token_budget or not limit:
            return self.config.token_budget or _CPU_TOKENS
        model = self.checkpoint.config
        kept_layers = model.head_layers + (3 if self.config.remat else len(model.global_layers))
        per_token = kept_layers * (80 * model.width + 10 * model.heads * self.batches.length)
        weights = sum(leaf.nbytes for leaf in jax.tree.leaves((self._state, self._frozen)))
        return min(_MAX_TOKENS, max(1, (limit - 2 * weights) // per_token))

    def _halted(self, number: int, tensors: dict[str, np.ndarray]) -> NonFiniteError:
        self.workspace.save(self._state, self.identity)
        folder = self.workspace.last_good
        remove_folder(folder)
        dataclasses.replace(self.checkpoint, weights=Weights(tensors)).save(folder)
        locations = [item.example.location for item in self.batches.items_of(number)]
        return NonFiniteError(
            f"the loss or its gradient is not finite at update {number + 1} of "
            f"{self.batches.updates}, on {brief(locations)}. The weights from before it are in "
            f"{folder}; try a lower learning rate, or {argument('dtype', 'float32')}"
        )


def _no_memory() -> DeviceMemoryError:
    return DeviceMemoryError(
        f"the device ran out of memory while training; try {argument('remat', True)}, a lower "
        f"{argument('token_budget')} or {argument('max_len')}, or {argument('tune', 'lora')}"
    )
