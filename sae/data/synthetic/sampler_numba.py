"""The CPU sampler of synthetic rows. `sampler_parameters` defines the distribution and the random numbers."""

import math
from functools import partial
from statistics import NormalDist

import numpy as np
from numpy import uint64

from sae.data.synthetic.sampler_parameters import (
    FACTOR_DRAW,
    FIRING_DRAW,
    MAGNITUDE_DRAW,
    NOISE_DRAW,
    SIBLING_DRAW,
    SPLITMIX_INCREMENT,
    SPLITMIX_MULTIPLIER_1,
    SPLITMIX_MULTIPLIER_2,
    SamplerParameters,
)
from sae.utils.numba_cache import jit_with_cache

QUANTILE_BITS = 10
QUANTILE_COUNT = 2**QUANTILE_BITS
NORMAL_QUANTILES = np.array(
    [-math.inf, *(NormalDist().inv_cdf(index / QUANTILE_COUNT) for index in range(1, QUANTILE_COUNT))], np.float32
)
"""The lower bounds of equally probable bins of N(0, 1). A lookup decides most firing draws without `erfc`."""
FLOAT32_PRECISION_BITS = 24

jit_function = partial(jit_with_cache, nogil=True, fastmath={"contract"}, error_model="numpy")


@jit_function
def _mix_bits(bits: uint64) -> uint64:
    """Apply SplitMix64's output function."""
    bits = (bits ^ (bits >> uint64(30))) * uint64(SPLITMIX_MULTIPLIER_1)
    bits = (bits ^ (bits >> uint64(27))) * uint64(SPLITMIX_MULTIPLIER_2)
    return bits ^ (bits >> uint64(31))


@jit_function
def _get_row_key(key: uint64, row_index: int) -> uint64:
    return _mix_bits(key + _mix_bits(uint64(row_index)))


@jit_function
def _draw_bits(row_key: uint64, draw_type: int, draw_index: int) -> uint64:
    counter = uint64(draw_type) << uint64(32) | uint64(draw_index)
    return _mix_bits(row_key + counter * uint64(SPLITMIX_INCREMENT))


@jit_function
def _draw_normal(row_key: uint64, draw_type: int, draw_index: int) -> float:
    """Draw from N(0, 1) by the Box-Muller transform of the two halves of 64 random bits."""
    bits = _draw_bits(row_key, draw_type, draw_index)
    radial_uniform = (float(bits >> uint64(32)) + 0.5) / 2**32
    angular_uniform = float(bits & uint64(0xFFFFFFFF)) / 2**32
    return math.sqrt(-2 * math.log(radial_uniform)) * math.cos(2 * math.pi * angular_uniform)


@jit_function
def _draw_firing(row_key: uint64, score_index: int, score: float) -> bool:
    """Return True with probability Phi(score)."""
    bits = _draw_bits(row_key, FIRING_DRAW, score_index)
    lower_bound = NORMAL_QUANTILES[bits >> uint64(64 - QUANTILE_BITS)]
    return score > lower_bound and float(bits) / 2.0**64 < math.erfc(-score / 2**0.5) / 2


@jit_function
def _sample_active_features(
    parameters: SamplerParameters,
    row_key: uint64,
    factors: np.ndarray,
    scores: np.ndarray,
    features: np.ndarray,
    values: np.ndarray,
) -> int:
    """Sample one row's active features breadth first, and return their count.

    Args:
        parameters: The distribution.
        row_key: The row's random key.
        factors: Scratch space, [factors].
        scores: Scratch space, [parentless features].
        features: Receives the indices of the active features, parents first, [features].
        values: Receives their values, [features].
    """
    loadings = parameters.loadings
    offsets = parameters.offsets
    parentless_features = parameters.parentless_features

    for i in range(len(scores)):
        scores[i] = offsets[i]
    for factor_index in range(len(factors)):
        factor = np.float32(_draw_normal(row_key, FACTOR_DRAW, factor_index))
        factors[factor_index] = factor
        factor_loadings = loadings[factor_index]
        for i in range(len(scores)):
            scores[i] += factor * factor_loadings[i]

    active_count = 0
    for i in range(len(scores)):
        if _draw_firing(row_key, i, scores[i]):
            features[active_count] = parentless_features[i]
            values[active_count] = 1
            active_count += 1

    # `features` is also the queue. Until an entry is visited, `values` holds the scale inherited from its parent.
    visit_index = 0
    while visit_index < active_count:
        feature = features[visit_index]
        mean = parameters.magnitude_means[feature]
        deviate = _draw_normal(row_key, MAGNITUDE_DRAW, feature)
        values[visit_index] *= max(0, mean + parameters.magnitude_stds[feature] * deviate)
        value = values[visit_index]
        visit_index += 1

        first_child = parameters.first_children[feature]
        if first_child == 0 or value == 0:
            continue
        siblings_start = active_count
        for child in range(first_child, first_child + parameters.branching):
            score_index = parameters.score_indices[child]
            score = offsets[score_index]
            for factor_index in range(len(factors)):
                score += factors[factor_index] * loadings[factor_index, score_index]
            if _draw_firing(row_key, score_index, score):
                features[active_count] = child
                values[active_count] = value / mean if parameters.scaled else 1
                active_count += 1
        sibling_count = active_count - siblings_start
        if parameters.exclusive and sibling_count > 0:
            selected = int(_draw_bits(row_key, SIBLING_DRAW, feature) % uint64(sibling_count))
            features[siblings_start] = features[siblings_start + selected]
            active_count = siblings_start + 1
    return active_count


@jit_function
def sample_rows(
    parameters: SamplerParameters, row_indices: np.ndarray, rows: np.ndarray, strengths: np.ndarray
) -> None:
    """Generate the rows at `row_indices`. An output that has length 0 is skipped.

    Args:
        parameters: The distribution.
        row_indices: int64, [rows].
        rows: Receives the activations, [rows, width].
        strengths: Receives the values of the active features, [rows, features]. It must be zero on entry.
    """
    feature_count = len(parameters.magnitude_means)
    factors = np.empty(len(parameters.loadings), np.float32)
    scores = np.empty(len(parameters.parentless_features), np.float32)
    features = np.empty(feature_count, np.int64)
    values = np.empty(feature_count, np.float32)
    for out_index, row_index in enumerate(row_indices):
        row_key = _get_row_key(parameters.key, row_index)
        active_count = _sample_active_features(parameters, row_key, factors, scores, features, values)
        if len(strengths):
            for entry in range(active_count):
                strengths[out_index, features[entry]] = values[entry]
        if len(rows):
            row = rows[out_index]
            for i in range(len(row)):
                row[i] = parameters.bias[i]
            for entry in range(active_count):
                value = values[entry]
                direction = parameters.directions[features[entry]]
                for i in range(len(row)):
                    row[i] += value * direction[i]
            if parameters.noise_std:
                for i in range(len(row)):
                    row[i] += parameters.noise_std * _draw_normal(row_key, NOISE_DRAW, i)


@jit_function
def sample_uniform(key: uint64, row_indices: np.ndarray, draw_count: int) -> np.ndarray:
    """Return float32 draws from [0, 1), [len(row_indices), draw_count], that depend only on `key` and the indices."""
    draws = np.empty((len(row_indices), draw_count), np.float32)
    for out_index, row_index in enumerate(row_indices):
        row_key = _get_row_key(key, row_index)
        for i in range(draw_count):
            bits = _draw_bits(row_key, FIRING_DRAW, i)
            draws[out_index, i] = (bits >> uint64(64 - FLOAT32_PRECISION_BITS)) / 2**FLOAT32_PRECISION_BITS
    return draws
