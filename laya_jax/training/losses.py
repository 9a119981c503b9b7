"""The table of training losses. Each takes logits [N, K] and targets, and gives N values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from laya_jax.prompt.questions import NO_OPTION

NOISE_SAMPLES = 4
_LOG_FLOOR = -9.21
_SPHERICAL_WEIGHT = 0.75


class Targets(NamedTuple):
    """What a training loss is given beside the logits, for N rows of up to K options.

    Options are in the order that the model was shown. Rows that only fill the shape up have no
    options, and whatever a loss makes of them is ignored.

    Attributes:
        shares: [N, K], each row's target as a distribution, after any label smoothing.
        used: bool [N, K], whether the row has that option. Elsewhere the logit is -1e4.
        is_score: bool [N], whether the row's options are a score's ordered levels.
        noise: [4, N, K], fresh standard normal draws, for a loss that explores.
        sigma: How far to explore, which falls from 0.4 in the first epoch to 0.1 in the last.
    """

    shares: Any
    used: Any
    is_score: Any
    noise: Any = None
    sigma: Any = None

    @property
    def labels(self) -> jax.Array:
        """[N], the index of each row's likeliest option."""
        return jnp.argmax(self.shares, axis=-1)


Loss = Callable[[jax.Array, Targets], jax.Array]


def cross_entropy(logits: jax.Array, targets: Targets) -> jax.Array:
    """The training loss "soft-ce": the cross-entropy from each row's target to its answer.

    Args:
        logits: [N, K], in the order shown.
        targets: The rows' targets.

    Returns:
        [N], a loss for each row.

    Example:
        >>> def focal(logits, targets):
        ...     loss = laya_jax.cross_entropy(logits, targets)
        ...     return (1 - jax.numpy.exp(-loss)) ** 2 * loss
    """
    log_p = jax.nn.log_softmax(jnp.where(targets.used, logits, NO_OPTION))
    return -(targets.shares * log_p).sum(-1)


def reward(q: jax.Array, targets: Targets) -> jax.Array:
    """Proper scores of forecasts `q` [..., N, K]: log, spherical, and for scores, ranked."""
    shares, used, is_score, *_ = targets
    log = (shares * jnp.maximum(jnp.log(q), _LOG_FLOOR)).sum(-1)
    spherical = (shares * q).sum(-1) / jnp.linalg.norm(q, axis=-1)
    gaps = jnp.square(jnp.cumsum(q - shares, axis=-1))
    ranked = (gaps * used).sum(-1) / jnp.maximum(used.sum(-1) - 1, 1)
    return log + _SPHERICAL_WEIGHT * spherical - ranked * is_score


def policy_term(logits: jax.Array, targets: Targets) -> jax.Array:
    """What RLCD adds to the cross-entropy: a pull toward perturbed logits that scored better."""
    noise, sigma = targets.noise, targets.sigma
    used, is_row = targets.used, targets.used.any(-1)
    shifts = sigma * noise * used
    shifts -= shifts.sum(-1, keepdims=True) / jnp.maximum(used.sum(-1, keepdims=True), 1)
    sampled = jax.lax.stop_gradient(logits) + shifts
    rewards = reward(jax.nn.softmax(jnp.where(used, sampled, NO_OPTION)), targets)
    advantage = (rewards - rewards.mean(0)) * is_row
    spread = jnp.sqrt(jnp.square(advantage).sum() / (len(noise) * is_row.sum() - 1))
    distance = (jnp.square(sampled - logits) * used).sum(-1) / (2 * sigma**2)
    return (advantage / (spread + 1e-6) * distance).mean(0)


def rlcd(logits: jax.Array, targets: Targets) -> jax.Array:
    """The training loss "rlcd": the cross-entropy plus upstream's policy term.

    Args:
        logits: [N, K], in the order shown.
        targets: The rows' targets, with `noise` and `sigma`.

    Returns:
        [N], a loss for each row. The policy term's gradient has a meaning, and its value has none.
    """
    return cross_entropy(logits, targets) + policy_term(logits, targets)


LOSSES: dict[str, Loss] = {
    "rlcd": rlcd,
    "soft-ce": cross_entropy,
}


def name_of(loss: Loss) -> str:
    function = getattr(loss, "func", loss)  # Of a `functools.partial`.
    return getattr(function, "__name__", type(function).__name__)


def noise_scale(epoch: int, epochs: int) -> float:
    """Sigma falls from 0.4 to 0.1 over the run."""
    return 0.4 - 0.3 * epoch / max(1, epochs - 1)
