"""Training a Flax module as a calibration, on all the rows and without each fold, in one call.

The descent is full-batch, needs no tuning, and stops before it overfits.
"""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from laya_jax._util.jax_defaults import jax_defaults
from laya_jax.calibration.calibration import Calibration, FunctionCalibration, LogitsLike
from laya_jax.calibration.rules import Floats, softmax
from laya_jax.errors import (
    ArgumentError,
    DataError,
    InputTypeError,
    NonFiniteError,
    argument,
    gist,
    require_choice,
    require_count,
)
from laya_jax.fitting.losses import LOSSES, Loss, name_of, rlcd
from laya_jax.kernels.weights import UNTUNED
from laya_jax.logits.labels import Targets
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Resampling
from laya_jax.prompt.questions import NO_OPTION

Params = Any  # A pytree of arrays.
SummedLoss = Callable[[Params, jax.Array], jax.Array]  # Over the rows of a mask [N].

_FIRST_STEP, _GROWTH, _SHRINKAGE = 0.01, 1.3, 0.5
# A run has converged when so many steps together lower the mean loss by less than this.
_PATIENCE, _NEGLIGIBLE = 12, 1e-4
_OVERSHOOT = 0.01  # A step that raises it by more was too long to say anything about that.
# The rise in a probe's summed loss that shows overfitting: so much, and this share of it besides.
_LEAST_RISE, _LEAST_SHARE = 4.0, 0.05

# For a GPU, Triton would take ten times as long over a softmax of a million short rows.
_QUICK_TO_COMPILE = UNTUNED | {"xla_disable_hlo_passes": "triton-softmax-rewriter"}

_STEPS = 1000
_CHECKED_FOLDS = 5  # One of these tells when to stop.


class _RpropState(NamedTuple):
    sizes: Params
    signs: Params  # Of the last gradient, or zero after a turn.
    params: Params  # The last that were not undone.
    loss: jax.Array


def rprop() -> optax.GradientTransformationExtraArgs:
    """Rprop (Riedmiller and Braun, 1993), with any step that raises the loss undone.

    Each parameter finds its own step size, whatever its scale. Optax's Rprop undoes nothing, so a
    temperature can jump past zero, and its L-BFGS takes three times as long to compile.
    """

    def init(params: Params) -> _RpropState:
        sizes, signs = optax.tree.full_like(params, _FIRST_STEP), optax.tree.zeros_like(params)
        return _RpropState(sizes, signs, params, jnp.array(jnp.inf, jnp.float32))

    def update(
        grads: Params, state: _RpropState, params: Params, *, value: jax.Array, **_: Any
    ) -> tuple[Params, _RpropState]:
        def resized(size: jax.Array, agreement: jax.Array) -> jax.Array:
            return size * jnp.where(agreement > 0, _GROWTH, jnp.where(agreement < 0, _SHRINKAGE, 1))

        agreements = jax.tree.map(jnp.multiply, grads, state.signs)
        sizes = jax.tree.map(resized, state.sizes, agreements)
        signs = jax.tree.map(lambda grad, same: jnp.sign(grad) * (same >= 0), grads, agreements)
        step = jax.tree.map(lambda size, sign: -size * sign, sizes, signs)
        onward = step, _RpropState(sizes, signs, params, value)
        halved, zeros = optax.tree.scale(_SHRINKAGE, state.sizes), optax.tree.zeros_like(params)
        # The loss is forgotten, since rounding may keep the way back from reaching it.
        undone = _RpropState(halved, zeros, state.params, jnp.full_like(value, jnp.inf))
        back = optax.tree.sub(state.params, params), undone
        return _choose(value <= state.loss, onward, back)

    return optax.GradientTransformationExtraArgs(init, update)


class Descent(NamedTuple):
    """Where a descent ended."""

    params: Params
    is_stopped: jax.Array  # Whether it went back to an earlier step because it overfitted.
    has_converged: jax.Array
    loss: jax.Array  # Not finite if it never was.


class _Run(NamedTuple):
    params: Params
    optimizer_state: Any
    best: Params  # With the lowest loss so far.
    lowest: jax.Array
    milestone: jax.Array  # The loss when it last fell by more than is negligible.
    idle: jax.Array  # Steps since then.


class _Progress(NamedTuple):
    step: jax.Array
    runs: _Run  # The fit and its probe, on a leading axis.
    checked: jax.Array  # The probe's loss on the rows that it leaves out.
    lowest_checked: jax.Array
    fallback: Params  # The fit's parameters when that was lowest.
    overfitted_for: jax.Array  # Steps. The first long ones can do that and then recover.

    @property
    def overfits(self) -> jax.Array:
        return self.checked > _LEAST_RISE + self.lowest_checked + _LEAST_SHARE * abs(
            self.lowest_checked
        )


def descend(
    loss: SummedLoss,
    start: Params,
    optimizer: optax.GradientTransformationExtraArgs,
    steps: int,
    rows: jax.Array,
    checked_rows: jax.Array,
) -> Descent:
    """Minimise the loss over the mask `rows`, with early stopping that costs the fit no row.

    A probe descends beside the fit, without the `checked_rows`. If its loss on those rises clearly
    and stays up, the fit goes back to the step at which that loss was lowest.
    """
    masks = jnp.stack([rows, rows & ~checked_rows])

    def update(run: _Run, mask: jax.Array) -> _Run:
        def mean_loss(params: Params) -> jax.Array:
            return loss(params, mask) / jnp.maximum(mask.sum(), 1)

        value, grads = jax.value_and_grad(mean_loss)(run.params)
        value = jnp.where(jnp.isfinite(optax.tree.norm(grads)), value, jnp.nan)
        changes, state = optimizer.update(
            grads, run.optimizer_state, run.params, value=value, grad=grads, value_fn=mean_loss
        )
        best, lowest = _choose(value < run.lowest, (run.params, value), (run.best, run.lowest))
        has_gained = value < run.milestone - _NEGLIGIBLE
        milestone = jnp.where(has_gained, value, run.milestone)
        idle = jnp.where(has_gained | ~(value < lowest + _OVERSHOOT), 0, run.idle + 1)
        return _Run(optax.apply_updates(run.params, changes), state, best, lowest, milestone, idle)

    def advance(progress: _Progress) -> _Progress:
        runs = jax.vmap(update)(progress.runs, masks)
        checked = loss(_member(runs.best, 1), rows & checked_rows)
        now = checked, _member(runs.best, 0)
        before = progress.lowest_checked, progress.fallback
        lowest, fallback = _choose(checked < progress.lowest_checked, now, before)
        lasted = jnp.where(progress.overfits, progress.overfitted_for + 1, 0)
        return _Progress(progress.step + 1, runs, checked, lowest, fallback, lasted)

    def goes_on(progress: _Progress) -> jax.Array:
        fit = _member(progress.runs, 0)
        is_sound = (progress.step == 0) | jnp.isfinite(fit.lowest)
        is_settled = (fit.idle >= _PATIENCE) | (progress.overfitted_for >= 2 * _PATIENCE)
        return (progress.step < steps) & is_sound & ~is_settled

    zero, unknown = jnp.array(0), jnp.array(jnp.inf, jnp.float32)
    run = _Run(start, optimizer.init(start), start, unknown, unknown, zero)
    pair = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), run)
    end = jax.lax.while_loop(goes_on, advance, _Progress(zero, pair, unknown, unknown, start, zero))
    fit = _member(end.runs, 0)
    params = _choose(end.overfits, end.fallback, fit.best)
    return Descent(params, end.overfits, fit.idle >= _PATIENCE, fit.lowest)


def _member(pair: Any, index: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], pair)


def _choose(condition: jax.Array, first: Any, second: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), first, second)


class Learning(NamedTuple):
    """How a module is trained. None stands for the default."""

    loss: str | Loss | None = None
    optimizer: optax.GradientTransformation | None = None
    steps: int | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ModuleFunction:
    """From logits [N, K], and any features, to log probabilities with -1e4 in the padding."""

    module: nnx.Module

    def __call__(self, values: jax.typing.ArrayLike, features: Any = None) -> jax.Array:
        given = jnp.maximum(jnp.asarray(values, jnp.float32), NO_OPTION)
        rows = jnp.atleast_2d(given)
        features = jnp.zeros((len(rows), 0)) if features is None else features
        scores = _scores(self.module, rows, jnp.reshape(features, (len(rows), -1)))
        return jnp.where(rows > NO_OPTION, jax.nn.log_softmax(scores), NO_OPTION).reshape(
            given.shape
        )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ModuleCalibration(FunctionCalibration):
    """The probabilities of a trained module."""

    module: nnx.Module
    is_stopped: bool  # Early, because it overfitted.
    has_converged: bool

    def as_function(self, logits: LogitsLike) -> Callable[..., jax.Array]:
        if self.priors:
            raise ArgumentError("a module's function cannot hold a correction for a prior")
        return ModuleFunction(nnx.clone(self.module))


class _Rows(NamedTuple):
    values: Any
    features: Any
    targets: Targets


class Learner:
    """One module with its loss and optimiser. Tables of about one size share a compile."""

    def __init__(self, module: nnx.Module, learning: Learning) -> None:
        self.name = type(module).__name__
        self._reads_features = reads_features(module)
        module = nnx.clone(module)
        module.eval()  # A line search needs the same loss at the same point.
        self._graph = nnx.graphdef(module)
        self._start: Params = nnx.state(module, nnx.Param)
        self._rest = nnx.state(module, nnx.Not(nnx.Param))
        if not jax.tree.leaves(self._start):
            raise ArgumentError(f"{self.name} has no nnx.Param, so there is nothing to fit")
        self._loss, self._optimizer = _loss_of(learning), _optimizer_of(learning)
        self._steps = _STEPS if learning.steps is None else require_count("steps", learning.steps)
        # Made here, so that a later `calibrate` traces the user's code anew.
        jit = functools.partial(jax.jit, compiler_options=_QUICK_TO_COMPILE)
        self._train, self._forward = jit(self._train_all), jit(self._run)

    @jax_defaults()
    def fit(self, logits: Logits, resampling: Resampling) -> list[FunctionCalibration]:
        """Train a copy of the module for each resample of the rows."""
        values, targets = logits.arrays()
        rows = _padded(_Rows(values, self._features_of(logits), targets))
        self._check(rows)
        padding = 0, len(rows.values) - len(logits)
        masks = np.pad(resampling.weights[:, resampling.block] > 0, [(0, 0), padding])
        # From a stream that no seed of the folds can share.
        ranks = np.random.default_rng([0, _CHECKED_FOLDS]).permutation(logits.states.max() + 1)
        checked = np.pad(ranks[logits.states] % _CHECKED_FOLDS == 0, padding)
        ends = jax.device_get(self._train(self._start, self._rest, rows, masks, checked))
        if not np.isfinite(ends.loss).all():
            raise NonFiniteError(
                f"the loss of {self.name} or its gradient is not finite, even before training; a "
                f"row's padding is {NO_OPTION:g}, so take log_softmax and not the log of a softmax"
            )
        widths = rows.values.shape[1], rows.features.shape[1]
        calibrations: list[FunctionCalibration] = []
        for index in range(len(masks)):
            end = jax.tree.map(operator.itemgetter(index), ends)
            params = jax.device_put(end.params)
            calibration = ModuleCalibration(
                function=functools.partial(self._probabilities, params, *widths),
                module=nnx.merge(self._graph, params, self._rest, copy=True),
                is_stopped=bool(end.is_stopped),
                has_converged=bool(end.has_converged),
            )
            calibrations.append(calibration)
        return calibrations

    @jax_defaults()
    def _probabilities(self, params: Params, width: int, features: int, logits: Logits) -> Floats:
        own_features = self._features_of(logits)
        if own_features.shape[1] != features:
            raise DataError(
                f"{self.name} was fitted with {features} features for each row, and these rows "
                f"have {logits.features.shape[1]}; give them theirs with logits.with_features(...)"
            )
        (count, own_width), (values, targets) = logits.values.shape, logits.arrays()
        # A part of a table may be narrower than the whole, on which the module was fitted.
        widened = np.pad(
            values, [(0, 0), (0, max(0, width - own_width))], constant_values=NO_OPTION
        )
        scores = self._forward(params, self._rest, *_padded((widened, own_features)))
        scores = np.asarray(scores, float)[:count, :own_width]
        return softmax(np.where(targets.used, scores, -np.inf))

    def _features_of(self, logits: Logits) -> np.ndarray:
        return logits.features if self._reads_features else logits.features[:, :0]

    def _check(self, rows: _Rows) -> None:
        """Trace the user's code alone, so that an error can say which part of it failed."""
        count, call = rows.features.shape[1], "logits, features" if rows.features.size else "logits"
        try:
            scores = jax.eval_shape(self._run, self._start, self._rest, rows.values, rows.features)
        except TypeError as error:
            raise ArgumentError(
                f"{self.name} cannot be called as module({call}), with {rows.values.shape[1]} "
                f"logits and {count} features for each row ({gist(error)})"
            ) from error
        if (
            getattr(jax.eval_shape(self._loss, scores, rows.targets), "shape", ())
            != scores.shape[:1]
        ):
            raise ArgumentError(
                f"the loss {name_of(self._loss)} must return one float for each row"
            )

    def _run(self, params: Params, rest: Any, values: jax.Array, features: jax.Array) -> jax.Array:
        return _scores(nnx.merge(self._graph, params, rest, copy=True), values, features)

    def _train_all(
        self, start: Params, rest: Any, rows: _Rows, masks: jax.Array, checked: jax.Array
    ) -> Descent:
        def summed_loss(params: Params, mask: jax.Array) -> jax.Array:
            # Other rows' labels are erased, since a loss may compare rows with each other.
            shares, used = rows.targets.shares * mask[:, None], rows.targets.used & mask[:, None]
            scores = self._run(params, rest, rows.values, rows.features)
            scores = jnp.where(mask[:, None], scores, jax.lax.stop_gradient(scores))  # Stops NaN.
            losses = self._loss(scores, rows.targets._replace(shares=shares, used=used))
            return jnp.where(mask, losses, 0).sum()

        def train(mask: jax.Array) -> Descent:
            return descend(summed_loss, start, self._optimizer, self._steps, mask, checked)

        return jax.vmap(train)(masks)


def reads_features(module: Any) -> bool:
    try:
        inspect.signature(module).bind(None, None)
    except TypeError:
        return False
    return True


def training_notes(name: str, fits: Sequence[Calibration]) -> Iterator[str]:
    """Say how many of a module's fits overfitted, and how many did not converge."""
    trained = [fit for fit in fits if isinstance(fit, ModuleCalibration)]
    stopped = sum(fit.is_stopped for fit in trained)
    unfinished = sum(not (fit.is_stopped or fit.has_converged) for fit in trained)
    if stopped:
        yield f"{name} overfits, so {stopped} of its {len(trained)} fits went back to an early step"
    if unfinished:
        yield (
            f"{name} was still improving in {unfinished} of its {len(trained)} fits; raise "
            f"{argument('steps')}, or standardise its features"
        )


def _scores(module: Any, values: jax.Array, features: jax.Array) -> jax.Array:
    """Call the module, and keep the padding as it was."""
    scores = module(values, features) if features.shape[1] else module(values)
    if getattr(scores, "shape", None) != values.shape:
        raise ArgumentError(
            f"{type(module).__name__} must return logits of the shape that it is given, "
            f"{values.shape}, not {getattr(scores, 'shape', type(scores).__name__)}"
        )
    return jnp.where(values > NO_OPTION, scores, NO_OPTION)


def _loss_of(learning: Learning) -> Loss:
    loss = "soft-ce" if learning.loss is None else learning.loss
    function = loss if callable(loss) else LOSSES[require_choice("loss", loss, LOSSES)]
    if function is rlcd:
        raise ArgumentError("the value of the loss 'rlcd' has no meaning, so it is only for train")
    return function


def _optimizer_of(learning: Learning) -> optax.GradientTransformationExtraArgs:
    if learning.optimizer is None:
        return rprop()
    if not isinstance(learning.optimizer, optax.GradientTransformation):
        raise InputTypeError(
            "optimizer must be an Optax transformation, such as optax.adam(0.01), not "
            f"{type(learning.optimizer).__name__}"
        )
    return optax.with_extra_args_support(learning.optimizer)


def _padded(arrays: Any) -> Any:
    """Repeat the last row up to one of a few sizes, so that similar tables share a compile."""
    count = len(jax.tree.leaves(arrays)[0])
    unit = max(64, 2 ** (count.bit_length() - 4))
    return jax.tree.map(
        lambda array: np.concatenate([array, array[-1:].repeat(-count % unit, axis=0)]), arrays
    )
