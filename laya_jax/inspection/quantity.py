"""The number that is explained: a question's served answer, as a function of its logits.

Calibration runs on the host. This is its differentiable twin, in arrays of one form for every kind
of question and rule, so that neither costs a compile.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from laya_jax.calibration.rules import Rule
from laya_jax.calibration.transforms import MatrixScaling, OneVsRest
from laya_jax.kernels.weights import multiply
from laya_jax.prompt.questions import Question

_NEVER = -1e30  # The logarithm of a probability of 0, with a gradient that stays finite.


class Quantity(NamedTuple):
    """The arrays go by the slots in which options are shown, and are padded with zeros to K."""

    is_option: Any  # bool [K]
    matrix: Any  # [K, K]. A temperature or a scale is its diagonal.
    bias: Any  # [K]
    is_one_vs_rest: Any
    uniform_share: Any
    log_prior: Any  # [K]
    is_expectation: Any  # Then it is the mean of `weights`; otherwise the log-odds of those at 1.
    weights: Any  # [K]

    @classmethod
    def of(cls, question: Question, rule: Rule, option: int | None, slots: int) -> "Quantity":
        """The log-odds of an option, by its declared index; or for None, the expected level."""
        count, scaling = len(question.order), rule.scaling
        if isinstance(scaling, MatrixScaling):
            matrix = np.array(scaling.matrix)
        else:
            matrix = np.diag(scaling[0] if scaling else [1 / rule.temperature] * count)

        def shown(declared: Any) -> np.ndarray:
            values = np.asarray(declared, np.float32)
            return np.pad(values[np.ix_(*[question.order] * values.ndim)], (0, slots - count))

        return cls(
            is_option=np.arange(slots) < count,
            matrix=shown(matrix),
            bias=shown(scaling.bias if scaling else np.zeros(count)),
            is_one_vs_rest=np.bool_(isinstance(scaling, OneVsRest)),
            uniform_share=np.float32(rule.uniform_share),
            log_prior=shown(np.log(rule.prior or np.ones(count))),
            is_expectation=np.bool_(option is None),
            weights=shown(np.arange(count) if option is None else np.arange(count) == option),
        )

    def at(self, logits: jax.Array) -> jax.Array:
        """Its value for one row's logits [K]."""
        log_p = self._log_probabilities(logits)
        is_chosen = self.weights == 1
        chosen, others = (jnp.where(it, log_p, _NEVER) for it in (is_chosen, ~is_chosen))
        log_odds = jax.nn.logsumexp(chosen) - jax.nn.logsumexp(others)
        return jnp.where(self.is_expectation, (jnp.exp(log_p) * self.weights).sum(), log_odds)

    def _log_probabilities(self, logits: jax.Array) -> jax.Array:
        def normalised(scores: jax.Array) -> jax.Array:
            return jax.nn.log_softmax(jnp.where(self.is_option, scores, _NEVER))

        def affine(inputs: jax.Array) -> jax.Array:
            return multiply("ok,k->o", self.matrix, inputs * self.is_option) + self.bias

        one_vs_rest = jax.nn.log_sigmoid(affine(normalised(logits)))
        scaled = affine(logits - logits.mean(where=self.is_option))
        log_p = normalised(jnp.where(self.is_one_vs_rest, one_vs_rest, scaled))
        share = self.uniform_share
        floor = jnp.maximum(jnp.log(share / self.is_option.sum()), _NEVER)
        mixed = jnp.logaddexp(log_p + jnp.maximum(jnp.log1p(-share), _NEVER), floor)
        return normalised(mixed + self.log_prior)
