"""The validation curve of a run, and what it decides: which weights to keep and when to stop."""

import math
from typing import NamedTuple

import jax
import numpy as np

from laya_jax.metrics.registry import METRICS
from laya_jax.training.config import TrainConfig
from laya_jax.training.parameters import Params

Point = dict[str, float]  # "update", and each metric that is defined there.


class History(NamedTuple):
    """It is replaced whole, so that an interrupt cannot part a curve from its weights."""

    curve: tuple[Point, ...] = ()
    best: Params | None = None  # On the host, and only with `keep_best`.

    @property
    def last_update(self) -> int:
        return int(self.curve[-1]["update"]) if self.curve else 0

    def extended(self, point: Point, params: Params, config: TrainConfig) -> "History":
        longer = self._replace(curve=(*self.curve, point))
        if config.keep_best and longer.best_update(config) == point["update"]:
            # A copy, since the next update reuses the buffers.
            return longer._replace(best=jax.tree.map(np.array, params))
        return longer

    def best_update(self, config: TrainConfig) -> int:
        """The earliest with the best figure, or 0 if the metric has been undefined so far."""
        metric = watched_metric(config)
        sign = -1 if METRICS[metric].best == "high" else 1
        ranked = [(sign * it[metric], int(it["update"])) for it in self.curve if metric in it]
        return min(ranked, default=(math.inf, 0))[1]

    def is_out_of_patience(self, config: TrainConfig) -> bool:
        if config.patience is None:
            return False
        best = self.best_update(config)
        return sum(point["update"] > best for point in self.curve) >= config.patience


def watched_metric(config: TrainConfig) -> str:
    return config.keep_best or "nll"
