"""The weight gradient, the Adam update and row renormalization, fused into one pass over the weight."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from sae.kernels.cpu.jit import F32, Array, jit_function, parallel_kernel, serial_kernel
from sae.kernels.cpu.sorted_gradient import LATENTS_PER_BLOCK, SortedGradient
from sae.kernels.cpu.vector_ops import add_scaled_rows, dot
from sae.kernels.optimizer import EPSILON, Adam, LearningRate

Betas = tuple[float, float]

MIN_MOMENT = F32(1e-30)
"""Smaller moments are flushed to zero. Those of an inactive latent would otherwise decay into subnormal numbers, which
are about 100 times slower on many processors."""


def update_matrix(optimizer: Adam, gradient: SortedGradient, lr: float, unit_norm: bool) -> None:
    """Take one Adam step on a `[latents, width]` weight."""
    state = (optimizer.weight, optimizer.exp_avg, optimizer.exp_avg_sq, optimizer.step_counts)
    _fused_adam_kernel(*gradient, *state, lr, (optimizer.beta1, optimizer.beta2), unit_norm)
    # Torch does not see a kernel's writes, and `quantized_weights` relies on the version counter.
    torch.autograd.graph.increment_version(optimizer.weight)


def apply_dense_gradient(optimizer: Adam, gradient: Tensor, lr: LearningRate) -> None:
    """Take one Adam step with a `gradient` that has the shape of the parameter."""
    if gradient.ndim > 1:
        optimizer.step(gradient, lr)
    else:
        _vector_adam_kernel(
            gradient,
            optimizer.weight,
            optimizer.exp_avg,
            optimizer.exp_avg_sq,
            optimizer.step_counts,
            optimizer.lr_scale * float(lr),
            (optimizer.beta1, optimizer.beta2),
        )


@parallel_kernel
def _fused_adam_kernel(
    latent_offsets: Array,
    source_rows: Array,
    sorted_values: Array,
    sources: Array,
    dense_gradient: Array,
    weight: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    step_counts: Array,
    lr: float,
    betas: Betas,
    unit_norm: bool,
) -> None:
    """For each latent, compute its row of the gradient and apply Adam to its row of the weight.

    Reads   the five arrays of a `SortedGradient`
    Updates weight, exp_avg, exp_avg_sq [latents, width], step_counts [latents]: float32

    A gradient row stays in L1 cache from its accumulation to its use, so the weight and the moments are read and
    written once. One thread owns each latent and adds its entries in row order, so the thread count cannot change
    the result.
    """
    latent_count, width = weight.shape
    for block in prange((latent_count + LATENTS_PER_BLOCK - 1) // LATENTS_PER_BLOCK):
        gradient = np.zeros(width, F32)
        cached_step_count = F32(0)
        step_size = F32(0)
        epsilon = F32(0)
        for latent in range(block * LATENTS_PER_BLOCK, min(latent_count, (block + 1) * LATENTS_PER_BLOCK)):
            if len(dense_gradient):
                gradient[:] = dense_gradient[latent]
            start = latent_offsets[latent]
            end = latent_offsets[latent + 1]
            add_scaled_rows(gradient, sources, source_rows[start:end], sorted_values[start:end])

            step_counts[latent] += 1
            # Adjacent latents usually have the same step count, and the powers are expensive.
            if step_counts[latent] != cached_step_count:
                cached_step_count = step_counts[latent]
                step_size, epsilon = _compute_step_coefficients(cached_step_count, lr, betas)
            _update_row(
                weight[latent], exp_avg[latent], exp_avg_sq[latent], gradient, step_size, epsilon, betas, unit_norm
            )


@serial_kernel
def _vector_adam_kernel(
    gradient: Array, weight: Array, exp_avg: Array, exp_avg_sq: Array, step_counts: Array, lr: float, betas: Betas
) -> None:
    """Apply Adam (see `Adam.step`) to a vector in one pass. Each element has its own step count.

    Reads   gradient [n]: float32
    Updates weight, exp_avg, exp_avg_sq, step_counts [n]: float32
    """
    step_size = F32(0)
    epsilon = F32(0)
    for i in range(len(weight)):
        step_counts[i] += 1
        if i == 0 or step_counts[i] != step_counts[i - 1]:
            step_size, epsilon = _compute_step_coefficients(step_counts[i], lr, betas)
        _update_element(weight, exp_avg, exp_avg_sq, i, gradient[i], step_size, epsilon, betas)


@jit_function
def _compute_step_coefficients(step_count: F32, lr: float, betas: Betas) -> tuple[F32, F32]:
    """Return the `step_size` and `epsilon` of `Adam.step`, computed in float64."""
    bias_correction2_sqrt = np.sqrt(1 - betas[1] ** np.float64(step_count))
    step_size = F32(lr * bias_correction2_sqrt / (1 - betas[0] ** np.float64(step_count)))
    return step_size, F32(EPSILON * bias_correction2_sqrt)


@jit_function
def _update_row(
    weight: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    gradient: Array,
    step_size: F32,
    epsilon: F32,
    betas: Betas,
    unit_norm: bool,
) -> None:
    """Apply Adam to one row, and zero `gradient` for the next row. All arrays are `[width]`.

    With `unit_norm`, remove the gradient's component along `weight` first, and renormalize `weight` afterwards.
    """
    parallel_component = dot(gradient, weight) if unit_norm else F32(0)
    for i in range(len(weight)):
        projected_gradient = gradient[i] - parallel_component * weight[i]
        _update_element(weight, exp_avg, exp_avg_sq, i, projected_gradient, step_size, epsilon, betas)
        gradient[i] = 0
    if unit_norm:
        inverse_norm = F32(1) / np.sqrt(dot(weight, weight))
        for i in range(len(weight)):
            weight[i] *= inverse_norm


@jit_function
def _update_element(
    weight: Array, exp_avg: Array, exp_avg_sq: Array, i: int, gradient: F32, step_size: F32, epsilon: F32, betas: Betas
) -> None:
    """Apply Adam to element `i` of `weight` and of its moments."""
    first_moment = F32(betas[0]) * exp_avg[i] + F32(1 - betas[0]) * gradient
    second_moment = F32(betas[1]) * exp_avg_sq[i] + F32(1 - betas[1]) * gradient * gradient
    exp_avg[i] = F32(0) if abs(first_moment) < MIN_MOMENT else first_moment
    exp_avg_sq[i] = F32(0) if second_moment < MIN_MOMENT else second_moment
    weight[i] -= step_size * first_moment / (np.sqrt(second_moment) + epsilon)
