"""The weight gradient, the row-wise update, renormalization and requantization, in one pass over the active rows."""

import numpy as np
import torch
from numba import prange

from sae.kernels.cpu import quantized_weights
from sae.kernels.cpu.avx_matmul import MAX_WEIGHT_MAGNITUDE
from sae.kernels.cpu.fused_adam import MIN_MOMENT
from sae.kernels.cpu.jit import F32, Array, jit_function, parallel_kernel
from sae.kernels.cpu.quantization import QuantizedMatrix, get_dithers, quantize_row
from sae.kernels.cpu.sorted_gradient import LATENTS_PER_BLOCK, SortedGradient
from sae.kernels.cpu.vector_ops import add_scaled_rows, dot
from sae.kernels.optimizer import EPSILON, RowwiseRMSprop

_NO_QUANTIZED_COPY = QuantizedMatrix(torch.empty(0, 0, dtype=torch.int8), *torch.empty(3, 0, dtype=torch.float32))


def update_matrix(optimizer: RowwiseRMSprop, gradient: SortedGradient, lr: float, unit_norm: bool) -> None:
    """Take one row-wise step on a `[latents, width]` weight, and update its cached int8 copy if it has one."""
    weight = optimizer.weight
    quantized = quantized_weights.get_cached_copy(weight) or _NO_QUANTIZED_COPY
    _fused_rowwise_kernel(
        *gradient,
        weight,
        optimizer.exp_avg_sq,
        optimizer.step_counts,
        quantized.integers,
        quantized.scales,
        quantized.scaled_norms,
        quantized.dither_terms,
        get_dithers(weight.shape[1]),
        lr,
        optimizer.beta2,
        unit_norm,
    )


@parallel_kernel
def _fused_rowwise_kernel(
    latent_offsets: Array,
    source_rows: Array,
    sorted_values: Array,
    sources: Array,
    dense_gradient: Array,
    weight: Array,
    exp_avg_sq: Array,
    step_counts: Array,
    integers: Array,
    scales: Array,
    scaled_norms: Array,
    dither_terms: Array,
    dithers: Array,
    lr: float,
    beta2: float,
    unit_norm: bool,
) -> None:
    """For each latent, compute its row of the gradient and apply `RowwiseRMSprop.step` to its row of the weight.

    Reads   the five arrays of a `SortedGradient`; dithers [2, width]: float32
    Updates weight [latents, width], exp_avg_sq, step_counts [latents]: float32
            the four arrays of the weight's `QuantizedMatrix`, unless they are empty

    A latent without a gradient costs only the update of its two scalars. The gradient row and the weight row of any
    other stay in L1 cache throughout. One thread owns each latent, so the thread count cannot change the result.
    """
    latent_count, width = weight.shape
    for block in prange((latent_count + LATENTS_PER_BLOCK - 1) // LATENTS_PER_BLOCK):
        gradient = np.zeros(width, F32)
        for latent in range(block * LATENTS_PER_BLOCK, min(latent_count, (block + 1) * LATENTS_PER_BLOCK)):
            step_counts[latent] += 1
            decayed_moment = F32(beta2) * exp_avg_sq[latent]
            exp_avg_sq[latent] = F32(0) if decayed_moment < MIN_MOMENT else decayed_moment
            start = latent_offsets[latent]
            end = latent_offsets[latent + 1]
            if len(dense_gradient):
                gradient[:] = dense_gradient[latent]
            elif start == end:
                continue

            row = weight[latent]
            add_scaled_rows(gradient, sources, source_rows[start:end], sorted_values[start:end])
            if unit_norm:
                _remove_parallel_component(gradient, row)
            mean_square = dot(gradient, gradient) / F32(width)
            if mean_square == 0:
                gradient[:] = 0
                continue

            exp_avg_sq[latent] += F32(1 - beta2) * mean_square
            bias_correction2 = np.sqrt(1 - beta2 ** np.float64(step_counts[latent]))
            step_size = lr * bias_correction2 / (np.sqrt(exp_avg_sq[latent]) + EPSILON * bias_correction2)
            _update_row(row, gradient, F32(step_size), unit_norm)
            if len(integers):
                row_terms = quantize_row(row, MAX_WEIGHT_MAGNITUDE, dithers[1], dithers[0], integers[latent])
                scales[latent], scaled_norms[latent], dither_terms[latent] = row_terms


@jit_function
def _remove_parallel_component(gradient: Array, unit_row: Array) -> None:
    parallel_component = dot(gradient, unit_row)
    for i in range(len(gradient)):
        gradient[i] -= parallel_component * unit_row[i]


@jit_function
def _update_row(row: Array, gradient: Array, step_size: F32, unit_norm: bool) -> None:
    """Subtract `step_size * gradient` from `row`, renormalize it if `unit_norm`, and zero `gradient`."""
    for i in range(len(row)):
        row[i] -= step_size * gradient[i]
        gradient[i] = 0
    if unit_norm:
        inverse_norm = F32(1) / np.sqrt(dot(row, row))
        for i in range(len(row)):
            row[i] *= inverse_norm
