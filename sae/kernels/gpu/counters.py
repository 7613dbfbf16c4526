"""The updates of `sae.kernels.counters`, in one launch each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sae.codes import Codes
from sae.kernels.counters import ControllerParameters, StepCounters
from sae.kernels.gpu.jit import TritonKernel
from sae.kernels.gpu.latent_order import LATENT_TILE, NONZERO_TILE, LatentOrder, load_latent_values


def update_counters(counters: StepCounters, order: LatentOrder, codes: Codes, squared_errors: Tensor) -> Tensor:
    firing_counts = torch.empty_like(counters.firing_counts)
    inputs = (order.offsets, order.permutation, codes.values, squared_errors)
    grid = (triton.cdiv(codes.latents, LATENT_TILE.value),)
    _counters_kernel(grid, *inputs, *counters, firing_counts, codes.row_count, codes.latents)
    return firing_counts


def update_controller(
    error: Tensor, integral: Tensor, firing_counts: Tensor, batch_size: int, parameters: ControllerParameters
) -> None:
    constants = map(float, parameters)
    _controller_kernel((1,), error, integral, firing_counts, batch_size, len(firing_counts), *constants, num_warps=16)


@triton.jit
def _sum_vector(vector: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    totals = tl.zeros([TILE], tl.float32)
    for start in range(0, count, TILE):
        elements = start + tl.arange(0, TILE)
        totals += tl.load(vector + elements, elements < count, other=0)
    return tl.sum(totals)


@TritonKernel
def _counters_kernel(
    offsets: tl.tensor,
    permutation: tl.tensor,
    values: tl.tensor,
    squared_errors: tl.tensor,
    sample_count: tl.tensor,
    squared_error_sum: tl.tensor,
    firing_counts: tl.tensor,
    squared_activation_sums: tl.tensor,
    snapshot_firing_counts: tl.tensor,
    samples_since_fired: tl.tensor,
    fired_since_resampling: tl.tensor,
    batch_firing_counts: tl.tensor,
    row_count: tl.tensor,
    LATENTS: tl.constexpr,
) -> None:
    latents = tl.program_id(0) * LATENT_TILE + tl.arange(0, LATENT_TILE)
    in_bounds = latents < LATENTS
    old_counts = tl.load(firing_counts + latents, in_bounds, other=0)
    old_squares = tl.load(squared_activation_sums + latents, in_bounds, other=0)
    old_snapshot_counts = tl.load(snapshot_firing_counts + latents, in_bounds, other=0)
    old_samples = tl.load(samples_since_fired + latents, in_bounds, other=0)

    starts = tl.load(offsets + latents, in_bounds, other=0)
    ends = tl.load(offsets + latents + 1, in_bounds, other=0)
    lane_counts = tl.zeros([LATENT_TILE, NONZERO_TILE], tl.float32)
    lane_squares = tl.zeros([LATENT_TILE, NONZERO_TILE], tl.float32)
    for shift in range(0, tl.max(ends - starts), NONZERO_TILE):
        activations = load_latent_values(permutation, values, starts, ends, shift)
        lane_counts += (activations != 0).to(tl.float32)
        lane_squares += activations * activations
    counts = tl.sum(lane_counts, 1)
    squares = tl.sum(lane_squares, 1)

    tl.debug_barrier()  # several threads read each counter, and one writes it
    tl.store(batch_firing_counts + latents, counts, in_bounds)
    tl.store(firing_counts + latents, old_counts + counts, in_bounds)
    tl.store(squared_activation_sums + latents, old_squares + squares, in_bounds)
    tl.store(snapshot_firing_counts + latents, old_snapshot_counts + counts, in_bounds)
    tl.store(samples_since_fired + latents, tl.where(counts > 0, 0, old_samples + row_count), in_bounds)
    tl.store(fired_since_resampling + latents, counts > 0, in_bounds & (counts > 0))

    if tl.program_id(0) == 0:
        new_sample_count = tl.load(sample_count) + row_count
        new_error_sum = tl.load(squared_error_sum) + _sum_vector(squared_errors, row_count, 1024)
        tl.debug_barrier()
        tl.store(sample_count, new_sample_count)
        tl.store(squared_error_sum, new_error_sum)


@TritonKernel
def _controller_kernel(
    error: tl.tensor,
    integral: tl.tensor,
    firing_counts: tl.tensor,
    row_count: tl.tensor,
    count: tl.tensor,
    target_l0: tl.tensor,
    error_ema_rate: tl.tensor,
    integral_gain: tl.tensor,
    min_integral: tl.tensor,
    max_integral: tl.tensor,
) -> None:
    old_error = tl.load(error)
    old_integral = tl.load(integral)
    l0 = _sum_vector(firing_counts, count, 4096) / row_count
    log_ratio = tl.minimum(tl.maximum(tl.log(l0 / target_l0), -1.0), 1.0)
    new_error = old_error + error_ema_rate * (log_ratio - old_error)
    new_integral = tl.minimum(tl.maximum(old_integral + integral_gain * new_error, min_integral), max_integral)
    tl.debug_barrier()  # every thread reads the state, and one writes it
    tl.store(error, new_error)
    tl.store(integral, new_integral)
