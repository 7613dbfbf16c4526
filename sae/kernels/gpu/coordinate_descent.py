"""Coordinate descent for the pursuit encoder. `reference.run_coordinate_descent` defines it."""

import triton
import triton.language as tl
from torch import Tensor

from sae.kernels.gpu.jit import TritonKernel
from sae.kernels.reference import DESCENT_SWEEPS


def run_coordinate_descent(
    indices: Tensor, values: Tensor, weight: Tensor, residual: Tensor, threshold: Tensor
) -> None:
    """Update `values` [batch, slots] and `residual` [batch, width] in place."""
    row_count, slot_count = indices.shape
    width = weight.shape[1]
    tiles = (triton.next_power_of_2(width), triton.next_power_of_2(slot_count))
    num_warps = min(16, max(1, max(tiles) // 512))
    tensors = (indices, values, weight, residual, threshold)
    _coordinate_descent_kernel((row_count,), *tensors, slot_count, width, *tiles, DESCENT_SWEEPS, num_warps=num_warps)


@TritonKernel
def _coordinate_descent_kernel(
    indices: tl.tensor,
    values: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    threshold: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    SLOT_TILE: tl.constexpr,
    SWEEPS: tl.constexpr,
) -> None:
    """One program solves one row, and keeps its residual and its `count` slots in registers."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMN_TILE)
    slots = tl.arange(0, SLOT_TILE)
    row_residual = tl.load(residual + row * WIDTH + columns, columns < WIDTH, other=0)
    row_latents = tl.load(indices + row * count + slots, slots < count, other=-1)
    row_values = tl.load(values + row * count + slots, slots < count, other=0)
    min_value = tl.load(threshold).to(tl.float32)
    for sweep in range(SWEEPS):
        for slot in range(count):
            old_value = tl.sum(tl.where(slots == slot, row_values, 0))
            latent = tl.load(indices + row * count + slot)
            if (latent >= 0) & ((sweep == 0) | (old_value != 0)):
                direction = tl.load(weight + latent * WIDTH + columns, columns < WIDTH, other=0).to(tl.float32)
                new_value = old_value + tl.sum(direction * row_residual)
                is_duplicate = tl.sum(((row_latents == latent) & (row_values != 0)).to(tl.int32)) > 0
                new_value = tl.where((new_value <= min_value) | ((old_value == 0) & is_duplicate), 0, new_value)
                row_residual += (old_value - new_value) * direction
                row_values = tl.where(slots == slot, new_value, row_values)
    tl.store(residual + row * WIDTH + columns, row_residual, columns < WIDTH)
    tl.store(values + row * count + slots, row_values, slots < count)
