"""The training state on the device, and the two things done with it: updating and validating."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from laya_jax._util.jax_defaults import jax_defaults
from laya_jax.checkpoints.checkpoint import Checkpoint
from laya_jax.checkpoints.tensors import build_model
from laya_jax.model.batch import Batch
from laya_jax.runtime.devices import Placement
from laya_jax.training import features, parameters, step
from laya_jax.training.batches import Batches, MicroBatch
from laya_jax.training.config import OPTIMISER_SETTINGS, TrainConfig
from laya_jax.training.custom import UserOptimizer, traced_loss, traced_optimizer
from laya_jax.training.losses import LOSSES, noise_scale
from laya_jax.training.validation import Validation
from laya_jax.training.weighting import row_weights

_CPU_TOKENS, _MAX_TOKENS = 1024, 16_384


@dataclasses.dataclass
class Trainer:
    """Making one checks the loss, optimiser and class weights. `begin` first uses the device."""

    checkpoint: Checkpoint
    batches: Batches
    validation: Validation | None
    config: TrainConfig
    placement: Placement
    optimizer: UserOptimizer | None = None

    def __post_init__(self) -> None:
        config, model, updates = self.config, self.checkpoint.config, self.batches.updates
        usual = "float32" if self.placement.devices[0].platform == "cpu" else "bfloat16"
        dtype = usual if config.dtype == "auto" else config.dtype
        function = LOSSES[config.loss] if isinstance(config.loss, str) else config.loss
        loss = traced_loss(function, self.batches.logits_shape)
        self._objective = step.Objective(model, dtype, loss, config.dropout, config.remat)
        # Of the user's own code. Ours is known by its settings, in every release.
        self.digests = {} if isinstance(config.loss, str) else {"loss": loss.digest}

        custom = None
        if self.optimizer is not None:
            tensors = dict(self.checkpoint.weights.tensors)
            shapes = jax.eval_shape(lambda it: parameters.partition(it, config)[0], tensors)
            custom = traced_optimizer(self.optimizer, shapes, updates)
            self.digests["optimizer"] = custom.digest
        # Settings that the optimiser does not read would only cause it to compile again.
        settings = TrainConfig(**{name: getattr(config, name) for name in OPTIMISER_SETTINGS})
        self._optimiser = step.Optimiser(settings, updates, custom)

        self._weights = row_weights(self.batches.items, config.class_weights)
        held_out = self.validation.batches if self.validation else None
        self.plan = features.plan_features(self.batches, held_out, model.width, config)

    def begin(self) -> None:
        """Put the state of a new run on the device, and choose the shape of its micro-batches."""
        trained, self.frozen = parameters.partition(self.checkpoint.weights.tensors, self.config)
        needed, self._encoder = self.frozen, None
        if self.config.tune == "head":
            # The encoder has a step of its own, and is cast for it once.
            needed = {name: it for name, it in needed.items() if not parameters.is_encoder(name)}
            model, tensors = self.checkpoint.config, self.checkpoint.weights.tensors
            backend = self._objective.backend
            self._encoder = build_model(model, tensors, backend, self.placement.weights).encoder
        self._frozen, params = jax.device_put((needed, trained), self.placement.weights)
        with jax_defaults():
            begun = step.begin(self._optimiser, params)
        self.state, self._sums = jax.device_put(begun, self.placement.weights)

        budget, devices = self._token_budget(), len(self.placement.devices)
        self._bucket = self.batches.choose_bucket(budget, devices)
        self._prepare = self._preparer(self.batches, self.plan.keeps_training)
        if self.validation:
            held_out = self.validation.batches
            # In the training's shape, a frozen encoder compiles once for both.
            fits = held_out.length <= self._bucket.length
            bucket = self._bucket if fits else held_out.choose_bucket(budget, devices)
            self._held_out = self.validation.micro_batches(bucket)
            self._prepare_held_out = self._preparer(held_out, self.plan.keeps_validation)

    def resume(self, saved: step.TrainState) -> None:
        del self.state  # Or the device would hold both.
        self.state = jax.device_put(saved, self.placement.weights)

    def recall_features(self, done: int) -> None:
        """A row's last bits depend on its place in a line, so it takes that of the first epoch."""
        for number in range(min(done, self.batches.per_epoch) if self.plan.keeps_training else 0):
            for micro in self.batches.micro_batches(number, self._bucket):
                self._prepare(micro)

    @jax_defaults()
    def update(self, number: int) -> step.Figures:
        """Start an update. Its figures stay on the device, so that the host need not wait."""
        sigma, rows = noise_scale(number // self.batches.per_epoch, self.config.epochs), 0
        for index, micro in enumerate(self.batches.micro_batches(number, self._bucket)):
            rows += int((micro.items >= 0).sum())
            micro = self._prepare(micro._replace(weights=self._weights[micro.items]))
            position = self.config.seed % 2**31, number, index
            inputs = self.state.params, self._frozen, micro, sigma, position
            self._sums = step.accumulate(self._objective, self._sums, *inputs)
        self.state, self._sums, figures = step.apply(
            self._optimiser, self.state, self._sums, rows, number
        )
        return figures

    @jax_defaults()
    def validate(self) -> dict[str, float]:
        assert self.validation
        # Without what only training reads, so that runs which differ there share an executable.
        plain = step.Objective(self._objective.model, self._objective.dtype)
        logits = [
            np.asarray(step.predict(plain, self.state.params, self._frozen, micro))
            for micro in map(self._prepare_held_out, self._held_out)
        ]
        return self.validation.measure(self._held_out, logits)

    def _preparer(self, batches: Batches, keeps: bool) -> Callable[[MicroBatch], MicroBatch]:
        """What makes a micro-batch of these rows ready for the device."""
        # Nothing here refers to the trainer, whose memory must be freed as soon as it is dropped.
        encoder, backend = self._encoder, self._objective.backend
        spread = functools.partial(_spread, self.placement)

        def encode(batch: Batch) -> jax.Array:
            return features.encode(encoder, spread(batch), backend)

        store = None if encoder is None else features.Features(encode, batches, keeps)

        def prepare(micro: MicroBatch) -> MicroBatch:
            micro = store.attach(micro) if store else micro
            return micro._replace(batch=spread(micro.batch), encoded=spread(micro.encoded))

        return prepare

    def _token_budget(self) -> int:
        """For one micro-batch on one device: what its memory should hold, by a rough estimate."""
        limit = (self.placement.devices[0].memory_stats() or {}).get("bytes_limit")
        if self.config.token_budget or not limit:
            return self.config.token_budget or _CPU_TOKENS
        model = self.checkpoint.config
        kept_layers = model.head_layers + (3 if self.config.remat else len(model.global_layers))
        per_token = kept_layers * (80 * model.width + 10 * model.heads * self.batches.length)
        held = jax.tree.leaves((self.state, self._frozen, self._encoder))
        return min(_MAX_TOKENS, max(1, (limit - 2 * sum(it.nbytes for it in held)) // per_token))


def _spread(placement: Placement, lines: Any) -> Any:
    return jax.device_put(lines, placement.lines) if len(placement.devices) > 1 else lines
