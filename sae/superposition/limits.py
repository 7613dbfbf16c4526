"""Bounds on how many features fit in a space, and on their interference. `inf` means that a bound does not apply.

Notation: d is `width`, m is `features`, ε is `tolerance`, p is 1 − `sparsity`. An overlap is an absolute cosine.
"""

import math

import numpy as np

from sae.errors import UserError


def overlap_chance(width: int, tolerance: float) -> float:
    """Return `2 exp(−dε² / 2)`, an upper bound on the probability that two random directions overlap by over ε."""
    return min(1.0, 2 * math.exp(-width * tolerance**2 / 2))


def guaranteed(width: int, tolerance: float, constant: float = 0.25) -> float:
    """Return `exp(c·d·ε²)`, a lower bound on the number of directions with overlaps of at most ε.

    The union bound proves this for `constant` c = 1/4.
    """
    with np.errstate(over="ignore"):
        return float(np.exp(constant * width * tolerance**2))


def welch_overlap(width: int, features: float) -> float:
    """Return the Welch bound `√((m − d) / (d(m − 1)))`, a lower bound on the largest overlap among m directions."""
    if features <= width:
        return 0.0
    return math.sqrt((1 - width / features) / (width * (1 - 1 / features)))


def welch_limit(width: int, tolerance: float) -> float:
    """Return `d(1 − ε²) / (1 − dε²)`, an upper bound on the number of directions with overlaps of at most ε.

    The bound is infinite for ε ≥ 1 / √d.
    """
    denominator = 1 - width * tolerance**2
    return width * (1 - tolerance**2) / denominator if denominator > 1e-12 else math.inf


def interference(active: float, overlap: float, magnitude: float = 1.0) -> float:
    """Return `magnitude · overlap · √active`, the standard deviation of the interference from `active` features.

    For random directions, `overlap` is 1 / √d.
    """
    return magnitude * overlap * math.sqrt(active)


def decoding_ceiling(sparsity: float, overlap: float, snr: float = 1.0) -> float:
    """Return `1 / (snr² · p · overlap²)`, the largest feature count with a signal of `snr` times the interference."""
    return 1 / (snr**2 * _compute_firing_rate(sparsity) * overlap**2)


def sparsity_budget(width: int, sparsity: float) -> float:
    """Return `d / p`, the feature count at which the expected number of active features equals d."""
    return width / _compute_firing_rate(sparsity)


def silencing_bias(features: float, noise: float) -> float:
    """Return `noise · √(2 ln m)`, the magnitude of the negative bias that keeps all inactive features at zero."""
    return noise * math.sqrt(2 * math.log(features))


def one_step_active(width: int, features: float) -> float:
    """Return `d / (2 ln m)`, the largest active count at which a signal exceeds `silencing_bias`.

    The directions are assumed to be random.
    """
    return width / (2 * math.log(features)) if features > 1 else math.inf


def leak(bias: float, noise: float) -> float:
    """Return the probability that Gaussian interference with standard deviation `noise` exceeds `bias`."""
    return math.erfc(bias / (noise * math.sqrt(2))) / 2


def _compute_firing_rate(sparsity: float) -> float:
    if not 0 <= sparsity < 1:
        raise UserError(f"sparsity is {sparsity}.", "Pass a value in [0, 1).")
    return 1 - sparsity
