"""A temperature, and a share of the uniform distribution that stands for wrong labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import expit

from laya_jax.calibration.posterior import (
    GroupedRows,
    Parameter,
    posterior_mode,
    rows_for_each,
    softmax_and_loss,
    training_rows,
)
from laya_jax.logits.column import Indices
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Floats, Resampling

_SCALE_WIDTH = 0.5  # Of the prior on log T, around the temperature that does best alone.
_SHARE_CENTRE, _SHARE_WIDTH = -3.5, 2.0  # Of that on the share's log odds.


def fit_mixtures(
    logits: Logits,
    groups: Mapping[str, Indices],
    resampling: Resampling,
    temperatures: Mapping[str, Floats],
    clamp: tuple[float, float],
) -> list[dict[str, tuple[float, float]]]:
    """Each option bucket's temperature and uniform share, in each resample."""
    found: list[dict[str, tuple[float, float]]] = [{} for _ in resampling.weights]
    most = rows_for_each([logits.values.shape[1]])
    for bucket, rows in groups.items():
        resamples = training_rows(logits, {bucket: rows}, resampling, most)
        for fitted, own, start in zip(found, resamples, temperatures[bucket].tolist(), strict=True):
            fitted[bucket] = _fit(own, start, clamp)
    return found


def _fit(rows: GroupedRows, start: float, clamp: tuple[float, float]) -> tuple[float, float]:
    z, labelled = np.maximum(rows.logits / start, -1e9), np.nonzero(rows.targets)
    weights, row = rows.targets[labelled].astype(float), labelled[1]
    uniform, z_label = 1 / np.isfinite(rows.logits).sum(0)[row], z[labelled]

    def terms(scale: Floats, odds: Floats) -> tuple[float, Floats]:
        """The loss, and each label's gradients."""
        inverse, share = float(np.exp(scale)), float(expit(_SHARE_CENTRE + odds))
        p = softmax_and_loss(z * inverse, rows.targets)[0]
        own = (1 - share) * p[labelled].astype(float)
        mixed, mean = own + share * uniform, np.einsum("kn,kn->n", p, z)[row]
        trust = own / mixed
        gradients = [trust * inverse * (mean - z_label), trust - (1 - share)]
        return -(weights * np.log(mixed)).sum(), weights * gradients

    def loss(scale: Floats, odds: Floats) -> tuple[float, Any]:
        value, gradients = terms(scale, odds)
        return value, gradients.sum(1)

    curvatures = np.square(terms(*np.zeros(2))[1]).sum(1)
    limits = np.log(start / clamp[1]), np.log(start / clamp[0])
    scale, odds = posterior_mode(
        loss, Parameter(_SCALE_WIDTH, curvatures[0], limits), Parameter(_SHARE_WIDTH, curvatures[1])
    )
    temperature = float(np.clip(np.round(start / np.exp(scale), 4), *clamp))
    return temperature, round(float(expit(_SHARE_CENTRE + odds)), 6)
