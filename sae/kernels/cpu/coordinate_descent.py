"""The two kernels of pursuit: candidate selection and coordinate descent."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from sae.kernels.cpu.jit import F32, Array, parallel_kernel
from sae.kernels.cpu.sort_keys import to_sort_key
from sae.kernels.cpu.threshold_selection import select_threshold
from sae.kernels.cpu.vector_ops import dot
from sae.kernels.reference import DESCENT_SWEEPS


def select_pursuit_candidates(x: Tensor, weight: Tensor, k: int) -> Tensor:
    """Return up to `k` latents per row whose dot product exceeds 1. See `reference.select_pursuit_candidates`."""
    # Few dot products exceed 1, so thresholding and sorting those is faster than a top-k over all latents.
    codes = select_threshold(x, weight, bias=x.new_zeros(len(weight)), threshold=x.new_ones(len(weight)))
    candidates = x.new_full((len(x), k), -1, dtype=torch.int64)
    _sort_candidates_kernel(codes.offsets, codes.indices, codes.values, candidates)
    return candidates


def run_coordinate_descent(
    indices: Tensor, values: Tensor, weight: Tensor, residual: Tensor, threshold: Tensor
) -> None:
    """Refit `values` and update `residual` in place. See `reference.run_coordinate_descent`."""
    _coordinate_descent_kernel(indices, values, weight, residual, F32(threshold.item()))


@parallel_kernel
def _sort_candidates_kernel(offsets: Array, indices: Array, values: Array, candidates: Array) -> None:
    """List the latents of each row's `k` largest entries in descending order of value, by insertion sort.

    Reads   offsets [rows + 1], indices [nnz]: int64; values [nnz]: float32
    Writes  candidates [rows, k]: int64; a row with fewer than k entries leaves its last slots unchanged

    The `k` keys and candidates of a row stay in L1 cache.
    """
    k = candidates.shape[1]
    keys = np.empty(candidates.shape, np.int32)
    for row in prange(len(candidates)):
        for entry in range(offsets[row], offsets[row + 1]):
            key = to_sort_key(values[entry])
            slot = min(entry - offsets[row], k)
            while slot > 0 and keys[row, slot - 1] < key:
                if slot < k:
                    keys[row, slot] = keys[row, slot - 1]
                    candidates[row, slot] = candidates[row, slot - 1]
                slot -= 1
            if slot < k:
                keys[row, slot] = key
                candidates[row, slot] = indices[entry]


@parallel_kernel
def _coordinate_descent_kernel(indices: Array, values: Array, weight: Array, residual: Array, threshold: F32) -> None:
    """For each slot in turn, set `value += weight[latent] @ residual`, threshold it, and update the residual.

    Reads   indices [rows, slots]: int64, -1 in unused slots; weight [latents, width]: float32, unit-norm rows
    Updates values [rows, slots], residual [rows, width]: float32

    All sweeps of a row run before the next row, so its residual stays in L1 cache and its weight rows in L2.
    """
    for row in prange(len(residual)):
        row_latents = indices[row]
        row_values = values[row]
        row_residual = residual[row]
        for sweep in range(DESCENT_SWEEPS):
            for slot in range(len(row_latents)):
                old_value = row_values[slot]
                if row_latents[slot] < 0 or (sweep > 0 and old_value == 0):
                    continue
                direction = weight[row_latents[slot]]
                new_value = old_value + dot(direction, row_residual)
                if new_value <= threshold:
                    new_value = F32(0)
                elif old_value == 0:
                    # A latent can be active in only one slot.
                    for other_slot in range(len(row_latents)):
                        if row_latents[other_slot] == row_latents[slot] and row_values[other_slot] != 0:
                            new_value = F32(0)
                if new_value != old_value:
                    decrease = old_value - new_value
                    row_values[slot] = new_value
                    for i in range(len(row_residual)):
                        row_residual[i] += decrease * direction[i]
