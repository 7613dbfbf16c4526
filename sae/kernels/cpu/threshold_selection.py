"""Threshold selection: the int8 prefilter marks candidates, and float32 dot products decide which are selected."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from sae.codes import Codes
from sae.kernels.cpu import float32_selection, prefilter
from sae.kernels.cpu.int8_kernels import GROUP_SIZE
from sae.kernels.cpu.jit import Array, parallel_kernel
from sae.kernels.cpu.key_selection import append_set_bits
from sae.kernels.cpu.vector_ops import dot_rows

MAX_SPARSE_DENSITY = 0.25
"""Above this density, dense matmuls are faster than gathering rows. `scripts/crossover.py` measures it."""


def prefers_dense(codes: Codes, width: int) -> bool:
    """Return whether the dense matmuls of `reference` would be faster than this backend on `codes`."""
    return codes.density > MAX_SPARSE_DENSITY


def select_threshold(x: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor) -> Codes:
    """Select the pre-activations that exceed their latent's threshold. See `reference.select_threshold`."""
    row_count, width = x.shape
    latent_count = len(weight)
    int8_kernel = prefilter.get_int8_kernel()
    if int8_kernel is None or not prefilter.is_prefilter_faster(row_count, width, latent_count):
        return float32_selection.select_threshold(x, weight, bias, threshold)

    mask = prefilter.compute_candidate_mask(x, weight, threshold - bias, int8_kernel).numpy().view(np.uint32)
    candidate_offsets = np.zeros(row_count + 1, np.int64)
    np.cumsum(np.bitwise_count(mask).sum(1, dtype=np.uint32), out=candidate_offsets[1:])
    if candidate_offsets[-1] > MAX_SPARSE_DENSITY * row_count * latent_count:
        return float32_selection.select_threshold(x, weight, bias, threshold)

    csr_arrays = _rescore_candidates_kernel(mask, candidate_offsets, x, weight, bias, threshold)
    offsets, indices, values = map(torch.from_numpy, csr_arrays)
    return Codes(offsets, indices, values, (row_count, latent_count))


@parallel_kernel
def _rescore_candidates_kernel(
    mask: Array, candidate_offsets: Array, x: Array, weight: Array, bias: Array, threshold: Array
) -> tuple[Array, Array, Array]:
    """Compute `x[row] @ weight[latent] + bias[latent]` for each candidate, and keep those above the threshold or NaN.

    Reads   mask [rows, groups]: uint32; candidate_offsets [rows + 1]: int64, the cumulative bit counts of the rows
            x [rows, width], weight [latents, width], bias [latents], threshold [latents]: float32
    Returns offsets [rows + 1], indices [nnz]: int64; values [nnz]: float32

    One row of `x` stays in L1 cache while the weight rows of its candidates are streamed.
    """
    indices = np.empty(candidate_offsets[-1], np.int64)
    values = np.empty(candidate_offsets[-1], np.float32)
    for row in prange(len(x)):
        end = candidate_offsets[row]
        for group in range(mask.shape[1]):
            end = append_set_bits(mask[row, group], group * GROUP_SIZE, indices, end)
        dot_rows(values[candidate_offsets[row] : end], weight, indices[candidate_offsets[row] : end], x[row])

    # Compact in place without branching: always write, and advance only past a selected entry.
    offsets = np.empty_like(candidate_offsets)
    selected_count = 0
    for row in range(len(x)):
        offsets[row] = selected_count
        for candidate in range(candidate_offsets[row], candidate_offsets[row + 1]):
            latent = indices[candidate]
            value = values[candidate] + bias[latent]
            indices[selected_count] = latent
            values[selected_count] = value
            selected_count += int(not value <= threshold[latent])
    offsets[-1] = selected_count
    return offsets, indices[:selected_count], values[:selected_count]
