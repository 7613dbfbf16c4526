"""The weight gradient, the optimizer, renormalization and the bfloat16 copy, in one pass over the weights.

One program updates each latent. A latent that fires on most rows would keep the whole GPU waiting for its program, so
every aligned chunk of the sorted nonzeros that belongs to one latent is summed beforehand, by a separate program.
"""

import math
import sys
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sae.kernels import optimizer as hyperparameters
from sae.kernels.gpu.jit import WARP_SIZE, TritonKernel, get_tile_size
from sae.kernels.gpu.latent_order import LatentOrder
from sae.kernels.gpu.sparse_decode import COLUMN_TILE, gather_rows
from sae.kernels.optimizer import Adam, FactoredGradient, Optimizer

MAX_WARPS = 32
CHUNK_SIZE = tl.constexpr(64)
EPSILON = tl.constexpr(hyperparameters.EPSILON)
ROWWISE_ELEMENTS_PER_WARP = 512
"""The row-wise update holds less state than Adam, so a latent takes fewer warps, and more latents are in flight."""


class _SortedFactor(NamedTuple):
    """`gradient[j] = sum(values[permutation[p]] * source[rows[p]] for p in range(offsets[j], offsets[j + 1]))`."""

    offsets: Tensor
    latents: Tensor
    rows: Tensor
    permutation: Tensor | None
    """None if `values` is already in sorted order."""
    values: Tensor
    source: Tensor


def update_matrix(
    optimizer: Optimizer, order: LatentOrder, gradient: FactoredGradient, lr: Tensor, unit_norm: bool, enabled: Tensor
) -> None:
    """Take one step on a [latents, width] weight. Nothing changes if the device flag `enabled` is false."""
    latent_count, width = optimizer.weight.shape
    factor = _merge_factors(order, gradient)

    chunk_sums = factor.source.new_empty(len(factor.rows) // CHUNK_SIZE.value, width, dtype=torch.float32)
    column_tile = get_tile_size(width, COLUMN_TILE)
    summands = (factor.rows, factor.permutation, factor.values, factor.source, chunk_sums)
    grid = (len(chunk_sums), triton.cdiv(width, column_tile))
    _sum_chunks_kernel(grid, factor.latents, *summands, latent_count, width, column_tile, 8, num_warps=1)

    exp_avg = optimizer.exp_avg if isinstance(optimizer, Adam) else None
    state = (optimizer.weight, optimizer.low_precision_weight, exp_avg, optimizer.exp_avg_sq, optimizer.step_counts)
    padded_width, num_warps = get_row_tiling(width, ROWWISE_ELEMENTS_PER_WARP if exp_avg is None else COLUMN_TILE)
    constants = (*get_betas(optimizer), unit_norm, width, padded_width, 4 if padded_width <= 4096 else 1)
    tensors = (factor.offsets, *summands, gradient.dense, *state, lr, enabled)
    _update_matrix_kernel((latent_count,), *tensors, *constants, num_warps=num_warps)


def update_vector(optimizer: Adam, gradient: Tensor, lr: Tensor) -> None:
    """Take one Adam step on a vector."""
    state = (optimizer.weight, optimizer.exp_avg, optimizer.exp_avg_sq, optimizer.step_counts)
    grid = (triton.cdiv(len(gradient), 512),)
    _update_vector_kernel(grid, gradient, *state, lr, optimizer.lr_scale, len(gradient), *get_betas(optimizer), 512)


def get_row_tiling(width: int, elements_per_warp: int) -> tuple[int, int]:
    """Return the padded width and the number of warps of a program that holds a whole row in registers."""
    padded_width = max(WARP_SIZE, triton.next_power_of_2(width))
    return padded_width, min(MAX_WARPS, max(1, padded_width // elements_per_warp))


def get_betas(optimizer: Optimizer) -> tuple[float, float, float, float]:
    """Return the two betas and their logarithms, which float32 could not compute accurately for a beta near 1."""
    betas = (float(optimizer.beta1), float(optimizer.beta2))
    log_beta1, log_beta2 = (math.log(max(beta, sys.float_info.min)) for beta in betas)
    return *betas, log_beta1, log_beta2


def _merge_factors(order: LatentOrder, gradient: FactoredGradient) -> _SortedFactor:
    """With n factors, each nonzero takes n consecutive positions, and the sources are concatenated."""
    factor_count = len(gradient.factors)
    values, source = gradient.factors[0]
    if factor_count == 1:
        return _SortedFactor(order.offsets, order.latents, order.rows, order.permutation, values, source)
    latents = order.latents[:, None].expand(-1, factor_count).flatten()
    rows = torch.stack([order.rows + index * len(source) for index in range(factor_count)], 1).flatten()
    values = torch.stack([values for values, _ in gradient.factors], 1).index_select(0, order.permutation).flatten()
    source = torch.cat([source for _, source in gradient.factors])
    return _SortedFactor(order.offsets * factor_count, latents, rows, None, values, source)


@triton.jit
def _accumulate_gradient(
    total: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    rows: tl.tensor,
    permutation: tl.tensor,
    values: tl.tensor,
    source: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    NONZERO_TILE: tl.constexpr,
) -> tl.tensor:
    """Return `total` plus the summands of `_SortedFactor` at the positions from `start` to `end`."""
    for first in range(start, end, NONZERO_TILE):
        position = first + tl.arange(0, NONZERO_TILE).to(tl.int64)
        in_bounds = position < end
        row = tl.load(rows + position, in_bounds, other=0)
        if permutation is not None:
            position = tl.load(permutation + position, in_bounds, other=0).to(tl.int64)
        value = tl.load(values + position, in_bounds, other=0)
        total += tl.sum(value[:, None] * gather_rows(source, row, value != 0, columns, WIDTH), 0)
    return total


@triton.jit
def compute_step_size(exp_avg_sq: tl.tensor, step: tl.tensor, lr: tl.tensor, LOG_BETA2: tl.constexpr) -> tl.tensor:
    """Return `lr * c / (sqrt(exp_avg_sq) + EPSILON * c)`, with the bias correction `c = sqrt(1 - beta2^step)`."""
    correction = tl.sqrt(1 - tl.exp(step * LOG_BETA2))
    return lr * correction / (tl.sqrt(exp_avg_sq) + EPSILON * correction)


@triton.jit
def _compute_adam_update(
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    gradient: tl.tensor,
    step: tl.tensor,
    lr: tl.tensor,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    LOG_BETA1: tl.constexpr,
    LOG_BETA2: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the new moments, and the amount to subtract from the weight."""
    exp_avg = BETA1 * exp_avg + (1 - BETA1) * gradient
    exp_avg_sq = BETA2 * exp_avg_sq + (1 - BETA2) * gradient * gradient
    corrected_lr = lr / (1 - tl.exp(step * LOG_BETA1))
    return exp_avg, exp_avg_sq, exp_avg * compute_step_size(exp_avg_sq, step, corrected_lr, LOG_BETA2)


@TritonKernel
def _sum_chunks_kernel(
    latents: tl.tensor,
    rows: tl.tensor,
    permutation: tl.tensor,
    values: tl.tensor,
    source: tl.tensor,
    chunk_sums: tl.tensor,
    LATENTS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    NONZERO_TILE: tl.constexpr,
) -> None:
    """Sum the gradient of each chunk whose nonzeros all belong to one latent."""
    chunk = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMN_TILE + tl.arange(0, COLUMN_TILE)
    start = chunk * CHUNK_SIZE
    latent = tl.load(latents + start).to(tl.int32)
    if (latent < LATENTS) & (latent == tl.load(latents + start + CHUNK_SIZE - 1)):
        total = tl.zeros([COLUMN_TILE], tl.float32)
        end = start + CHUNK_SIZE
        total = _accumulate_gradient(total, start, end, rows, permutation, values, source, columns, WIDTH, NONZERO_TILE)
        tl.store(chunk_sums + chunk * WIDTH + columns, total, columns < WIDTH)


@TritonKernel
def _update_matrix_kernel(
    offsets: tl.tensor,
    rows: tl.tensor,
    permutation: tl.tensor,
    values: tl.tensor,
    source: tl.tensor,
    chunk_sums: tl.tensor,
    dense_gradient: tl.tensor,
    weights: tl.tensor,
    low_precision_weights: tl.tensor,
    exp_avgs: tl.tensor,
    exp_avg_sqs: tl.tensor,
    step_counts: tl.tensor,
    lr: tl.tensor,
    enabled: tl.tensor,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    LOG_BETA1: tl.constexpr,
    LOG_BETA2: tl.constexpr,
    UNIT_NORM: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    NONZERO_TILE: tl.constexpr,
) -> None:
    """Update one latent, with Adam if there are `exp_avgs`, and otherwise row-wise.

    The gradient row stays in registers from its sum to its use. The row-wise update does not read the weights of a
    latent that has no gradient.
    """
    latent = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED_WIDTH)
    elements = latent * WIDTH + columns
    in_bounds = columns < WIDTH
    start = tl.load(offsets + latent)
    end = tl.load(offsets + latent + 1)
    is_read = in_bounds
    if exp_avgs is None and dense_gradient is None:
        is_read &= start < end
    # The state is requested first, so that it arrives while the gradient is summed. It is read once, and must not
    # evict `source` from the cache.
    weight = tl.load(weights + elements, is_read, other=0, eviction_policy="evict_first")
    if exp_avgs is None:
        exp_avg_sq = tl.load(exp_avg_sqs + latent)
    else:
        exp_avg = tl.load(exp_avgs + elements, in_bounds, other=0, eviction_policy="evict_first").to(tl.float32)
        exp_avg_sq = tl.load(exp_avg_sqs + elements, in_bounds, other=0, eviction_policy="evict_first")
    step = tl.load(step_counts + latent) + 1
    is_enabled = tl.load(enabled) != 0

    head_end = tl.minimum((start + CHUNK_SIZE - 1) // CHUNK_SIZE * CHUNK_SIZE, end)
    tail_start = tl.maximum(end // CHUNK_SIZE * CHUNK_SIZE, head_end)
    gradient = tl.zeros([PADDED_WIDTH], tl.float32)
    if dense_gradient is not None:
        gradient += tl.load(dense_gradient + elements, in_bounds, other=0)
    gradient = _accumulate_gradient(
        gradient, start, head_end, rows, permutation, values, source, columns, WIDTH, NONZERO_TILE
    )
    for chunk in range(head_end // CHUNK_SIZE, tail_start // CHUNK_SIZE):
        gradient += tl.load(chunk_sums + chunk * WIDTH + columns, in_bounds, other=0)
    gradient = _accumulate_gradient(
        gradient, tail_start, end, rows, permutation, values, source, columns, WIDTH, NONZERO_TILE
    )

    if UNIT_NORM:
        gradient -= tl.sum(gradient * weight) * weight
    if exp_avgs is None:
        mean_square = tl.sum(gradient * gradient) / WIDTH
        exp_avg_sq = BETA2 * exp_avg_sq + (1 - BETA2) * mean_square
        update = gradient * compute_step_size(exp_avg_sq, step, tl.load(lr), LOG_BETA2)
        is_moved = mean_square != 0
    else:
        exp_avg, exp_avg_sq, update = _compute_adam_update(
            exp_avg, exp_avg_sq, gradient, step, tl.load(lr), BETA1, BETA2, LOG_BETA1, LOG_BETA2
        )
        is_moved = is_enabled
    weight -= update
    if UNIT_NORM:
        weight *= 1 / tl.sqrt(tl.sum(weight * weight))

    tl.debug_barrier()  # every warp reads the latent's scalars, and one writes them
    if is_enabled:
        tl.store(step_counts + latent, step)
        if exp_avgs is None:
            tl.store(exp_avg_sqs + latent, exp_avg_sq)
        else:
            tl.store(exp_avgs + elements, exp_avg, in_bounds)
            tl.store(exp_avg_sqs + elements, exp_avg_sq, in_bounds)
        if is_moved:
            tl.store(weights + elements, weight, in_bounds)
            if low_precision_weights is not None:
                tl.store(low_precision_weights + elements, weight, in_bounds)


@TritonKernel
def _update_vector_kernel(
    gradients: tl.tensor,
    weights: tl.tensor,
    exp_avgs: tl.tensor,
    exp_avg_sqs: tl.tensor,
    step_counts: tl.tensor,
    lr: tl.tensor,
    lr_scale: tl.tensor,
    count: tl.tensor,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    LOG_BETA1: tl.constexpr,
    LOG_BETA2: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    elements = tl.program_id(0) * TILE + tl.arange(0, TILE)
    in_bounds = elements < count
    step = tl.load(step_counts + elements, in_bounds, other=0) + 1
    gradient = tl.load(gradients + elements, in_bounds, other=0)
    exp_avg = tl.load(exp_avgs + elements, in_bounds, other=0)
    exp_avg_sq = tl.load(exp_avg_sqs + elements, in_bounds, other=0)
    exp_avg, exp_avg_sq, update = _compute_adam_update(
        exp_avg, exp_avg_sq, gradient, step, lr_scale * tl.load(lr), BETA1, BETA2, LOG_BETA1, LOG_BETA2
    )
    tl.store(step_counts + elements, step, in_bounds)
    tl.store(exp_avgs + elements, exp_avg, in_bounds)
    tl.store(exp_avg_sqs + elements, exp_avg_sq, in_bounds)
    tl.store(weights + elements, tl.load(weights + elements, in_bounds, other=0) - update, in_bounds)
