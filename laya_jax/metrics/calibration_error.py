"""The expected calibration error of the top answer, in three forms, and of each class."""

import functools

import numpy as np

from laya_jax.logits.column import Indices
from laya_jax.metrics.bootstrap import (
    Estimate,
    Floats,
    Resampling,
    clipped,
    estimate,
    padded,
    ratio,
)

BINS = 15
_CELLS = 256  # The grid on which the smooth form is computed.
_MAX_CLASS_CELLS, _STATES_TO_A_CLASS = 8000, 20


def equal_width_bins(confidence: Floats, bins: int = BINS) -> Indices:
    """Closed on the right, as upstream's are."""
    return np.searchsorted(np.linspace(0, 1, bins + 1)[1:-1], confidence)


def equal_mass_edges(confidence: Floats, bins: int) -> Floats:
    """The inner edges. Equal confidences share a bin."""
    return np.quantile(confidence, np.linspace(0, 1, bins + 1)[1:-1])


def equal_width(
    resampling: Resampling, confidence: Floats, correct: Floats, bins: int = BINS
) -> Estimate:
    gaps = _gaps(resampling, confidence - correct, equal_width_bins(confidence, bins), bins)
    return _total(gaps, resampling, shrinkage=1.5)  # Few of these bins hold many rows.


def equal_mass(
    resampling: Resampling, confidence: Floats, correct: Floats, bins: int = BINS
) -> Estimate:
    index = np.searchsorted(equal_mass_edges(confidence[resampling.observed], bins), confidence)
    return _total(_gaps(resampling, confidence - correct, index, bins), resampling)


def classwise(
    resampling: Resampling, probabilities: Floats, targets: np.ndarray, classes: Indices, bins: int
) -> Estimate | None:
    """The error of each class's own probability, averaged. `classes` [N, K] is -1 for padding."""
    rows, options = np.nonzero(classes >= 0)
    p = probabilities[rows, options]
    cells = classes[rows, options] * bins + np.ceil(p * bins - 1e-9).clip(1, bins).astype(int) - 1
    is_used = np.bincount(cells) > 0
    if (size := int(is_used.sum())) > _MAX_CLASS_CELLS:
        return None
    is_thin = (
        len(resampling.weights) > 1
        and resampling.sizes()[1] < _STATES_TO_A_CLASS * classes.shape[1]
    )
    if is_thin:
        resampling = resampling._replace(weights=resampling.weights[:1])
    residuals = (p - targets[rows, options]) / (classes >= 0).sum(1)[rows]
    sums = resampling.take(rows).sums(residuals, (is_used.cumsum() - 1)[cells], size)
    found = _total(ratio(sums, resampling.sums(1)), resampling)
    caveat = f"with under {_STATES_TO_A_CLASS} states to an option, it is mostly noise"
    return found._replace(caveat=caveat) if is_thin else found


def smooth(resampling: Resampling, confidence: Floats, correct: Floats) -> Estimate:
    """Błasiok and Nakkiran's: a reflected Gaussian kernel as wide as the error that it finds."""
    cosines = _cosine_basis()
    spectra = _gaps(resampling, confidence - correct, equal_width_bins(confidence, _CELLS), _CELLS)
    spectra = spectra @ cosines.T

    def smoothed(spectrum: Floats, width: float) -> Floats:
        return (spectrum * np.exp(-0.5 * (np.pi * np.arange(_CELLS) * width) ** 2)) @ cosines

    low, high = 0.0, 1.0
    for _ in range(20):
        width = (low + high) / 2
        is_narrow = np.abs(smoothed(spectra[0], width)).sum() > width
        low, high = (width, high) if is_narrow else (low, width)
    return _total(smoothed(spectra, high), resampling)


def _gaps(resampling: Resampling, residuals: Floats, bins: Indices, size: int) -> Floats:
    return ratio(resampling.sums(residuals, bins, size), resampling.sums(1))


def _total(gaps: Floats, resampling: Resampling, shrinkage: float = 2.0) -> Estimate:
    """The sum of absolute gaps, with bounds on how much of it is noise.

    Noise adds most where the true gap is nil, and the data cannot tell a nil gap from a small one.
    So the largest error is found with each gap moved `shrinkage` standard errors toward zero, and
    the least with the gaps as they are seen.
    """
    draws, noise = np.abs(gaps).sum(1), gaps[1:] - gaps[0]
    if not np.isfinite(noise).any():
        return estimate(draws, *resampling.sizes())
    sign, spread = np.where(gaps[0] < 0, -1, 1), np.nanstd(noise, 0)

    def most(standard_errors: float) -> Floats:
        shrunk = sign * np.maximum(0, np.abs(gaps[0]) - standard_errors * spread)
        return np.abs(shrunk - noise).sum(1) - np.abs(shrunk).sum()

    linear = draws[0] + noise @ sign
    debiased = linear - np.nanmean(draws[1:] - linear)
    # The net gap counts an unseen mistake whichever way the gaps happen to point.
    least = draws[0] - np.maximum(debiased, np.abs(gaps[1:].sum(1)))
    # In a difference, the other run's bound has slack of its own. Alone, this one needs more.
    alone = estimate(draws, *resampling.sizes(), (least, most(2 * shrinkage)))
    return clipped(padded(alone))._replace(errors=(least, most(shrinkage)))


@functools.cache
def _cosine_basis() -> Floats:
    """Orthonormal rows, in which a Gaussian blur reflected at 0 and 1 is a product."""
    waves = np.cos(np.pi * np.outer(np.arange(_CELLS), np.arange(_CELLS) + 0.5) / _CELLS)
    return waves / np.linalg.norm(waves, axis=1, keepdims=True)
