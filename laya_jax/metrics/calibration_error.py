"""The expected calibration error of the top answer, in three forms."""

import functools

import numpy as np

from laya_jax.logits.column import Rows
from laya_jax.metrics.bootstrap import TAIL, Array, Estimate, Resampling, ratio

BINS = 15
_CELLS = 256  # The grid on which the smooth form is computed.
_CLEAR_SIGN = 2.5  # Standard errors.


def equal_width_bins(confidence: Array, bins: int = BINS) -> Rows:
    """Closed on the right, as upstream's are."""
    return np.searchsorted(np.linspace(0, 1, bins + 1)[1:-1], confidence)


def equal_mass_edges(confidence: Array, bins: int) -> Array:
    """The inner edges. Equal confidences share a bin."""
    return np.quantile(confidence, np.linspace(0, 1, bins + 1)[1:-1])


def equal_width(sample: Resampling, confidence: Array, correct: Array) -> Estimate:
    gaps = _gaps(sample, confidence - correct, equal_width_bins(confidence), BINS)
    return _total(gaps, len(correct))


def equal_mass(sample: Resampling, confidence: Array, correct: Array) -> Estimate:
    bins = np.searchsorted(equal_mass_edges(confidence, BINS), confidence)
    gaps = _gaps(sample, confidence - correct, bins, BINS)
    return _total(gaps, len(correct))


def smooth(sample: Resampling, confidence: Array, correct: Array) -> Estimate:
    """Błasiok and Nakkiran's: a reflected Gaussian kernel as wide as the error that it finds."""
    cosines = _cosine_basis()
    spectra = _gaps(sample, confidence - correct, equal_width_bins(confidence, _CELLS), _CELLS)
    spectra = spectra @ cosines.T

    def smoothed(spectrum: Array, width: float) -> Array:
        return (spectrum * np.exp(-0.5 * (np.pi * np.arange(_CELLS) * width) ** 2)) @ cosines

    low, high = 0.0, 1.0
    for _ in range(20):
        width = (low + high) / 2
        is_narrow = np.abs(smoothed(spectra[0], width)).sum() > width
        low, high = (width, high) if is_narrow else (low, width)
    return _total(smoothed(spectra, high), len(correct))


def _gaps(sample: Resampling, residuals: Array, bins: Rows, size: int) -> Array:
    return ratio(sample.sums(residuals, bins, size), sample.sums(1))


def _total(gaps: Array, n: int) -> Estimate:
    """The sum of absolute gaps.

    Noise only ever adds to it, so percentiles of the draws would miss a small true error. The
    bounds come from the noise itself, which counts in full wherever a gap's sign is in doubt.
    """
    draws = np.abs(gaps).sum(1)
    noise = (gaps[1:] - gaps[0])[np.isfinite(draws[1:])]
    if n < 2 or not len(noise):
        return Estimate(draws, n, None)
    outward = noise * np.sign(gaps[0])
    is_clear = np.abs(gaps[0]) > _CLEAR_SIGN * noise.std(0)
    excess = np.quantile(np.where(is_clear, outward, np.abs(noise)).sum(1), 1 - TAIL)
    shortfall = np.quantile(-outward.sum(1), 1 - TAIL)
    low, high = draws[0] - max(excess, 0), draws[0] + max(shortfall, 0)
    return Estimate(draws, n, (max(0.0, float(low)), min(1.0, float(high))))


@functools.cache
def _cosine_basis() -> Array:
    """Orthonormal rows, in which a Gaussian blur reflected at 0 and 1 is a product."""
    waves = np.cos(np.pi * np.outer(np.arange(_CELLS), np.arange(_CELLS) + 0.5) / _CELLS)
    return waves / np.linalg.norm(waves, axis=1, keepdims=True)
