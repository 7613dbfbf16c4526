"""Top-k selection: the int8 prefilter bounds every pre-activation, and float32 computes those that could be selected.

Bounds are short sort keys (see `sort_keys`), in the layout of `prefilter.compute_upper_bounds`.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from sae.codes import Codes
from sae.kernels.cpu import float32_selection, prefilter
from sae.kernels.cpu.int8_kernels import GROUP_SIZE
from sae.kernels.cpu.jit import F32, Array, jit_function, parallel_kernel
from sae.kernels.cpu.key_selection import ROWS_PER_BLOCK, append_set_bits, find_kth_largest, merge_topk
from sae.kernels.cpu.simd import load_vector, store_vector
from sae.kernels.cpu.sort_keys import MAX_SHORT_KEY, MIN_SHORT_KEY, SHORT_KEY_SHIFT, to_sort_key
from sae.kernels.cpu.vector_ops import dot_rows

BOUNDS_PER_CHUNK = 2**25
"""A bound takes two bytes, so this is 64 MiB."""
MIN_CHUNK_SIZE = 256

MAX_K_FRACTION = 0.03
"""For a larger `k / latents`, gathering the weight rows of all candidates is slower than a float32 matmul."""


def select_topk(x: Tensor, weight: Tensor, bias: Tensor, k: int) -> Codes:
    """Select the `k` largest pre-activations of each row. See `reference.select_topk`."""
    row_count, width = x.shape
    latent_count = len(weight)
    int8_kernel = prefilter.get_int8_kernel()
    if (
        int8_kernel is None
        or k > MAX_K_FRACTION * latent_count
        or not prefilter.is_prefilter_faster(row_count, width, latent_count)
    ):
        return float32_selection.select_topk(x, weight, bias, k)

    indices = x.new_empty(row_count, k, dtype=torch.int64)
    values = x.new_empty(row_count, k)
    chunk_size = max(MIN_CHUNK_SIZE, BOUNDS_PER_CHUNK // latent_count)
    x_chunks = x.split(chunk_size)
    chunk_bounds = prefilter.compute_upper_bounds(x_chunks, weight, bias, int8_kernel)
    chunks = zip(chunk_bounds, x_chunks, indices.split(chunk_size), values.split(chunk_size), strict=True)
    for (group_maxima, bounds), x_chunk, index_chunk, value_chunk in chunks:
        _rescore_topk_kernel(group_maxima, bounds, x_chunk, weight, bias, index_chunk, value_chunk)
    return Codes.from_fixed_k(indices, values, latent_count)


@parallel_kernel
def _rescore_topk_kernel(
    group_maxima: Array, bounds: Array, x: Array, weight: Array, bias: Array, indices: Array, values: Array
) -> None:
    """Find each row's `k` largest entries of `x @ weight.T + bias`, given an upper bound on every entry.

    Reads   group_maxima [padded rows, groups]: int32; bounds [groups, padded rows, GROUP_SIZE]: int16
            x [rows, width], weight [latents, width], bias [latents]: float32
    Writes  indices [rows, k]: int64, ascending; values [rows, k]: float32

    Pass 1 computes the slightly more than `k` entries with the highest bounds. Their k-th largest value is a lower
    bound on that of the row, so pass 2 computes only the remaining entries whose upper bound reaches it.

    The row of `x`, its group maxima and its candidates stay in L1 cache. The bounds of a group are read only if the
    group's maximum is high enough.
    """
    latent_count = len(weight)
    k = indices.shape[1]
    for block in prange((len(x) + ROWS_PER_BLOCK - 1) // ROWS_PER_BLOCK):
        candidates = np.empty(latent_count, np.int64)
        exact_values = np.empty(latent_count, F32)
        keys = np.empty(len(bounds) * GROUP_SIZE, np.int32)
        for row in range(block * ROWS_PER_BLOCK, min(len(x), (block + 1) * ROWS_PER_BLOCK)):
            maxima = group_maxima[row]

            # Pass 1 fills `candidates[:split]`.
            cutoff = _find_first_pass_cutoff(k, maxima, bounds, row, keys)
            split = _collect_candidates(cutoff, MAX_SHORT_KEY, maxima, bounds, row, latent_count, candidates)
            if split < k:
                # A row near overflow can give the padding latents NaN bounds, which raise the cutoff.
                cutoff = MIN_SHORT_KEY
                split = _collect_candidates(cutoff, MAX_SHORT_KEY, maxima, bounds, row, latent_count, candidates)
            _rescore_candidates(candidates[:split], exact_values[:split], keys[:split], x[row], weight, bias)

            # Pass 2 fills `candidates[split:end]`.
            kth_key = find_kth_largest(keys[:split], k) >> SHORT_KEY_SHIFT
            added = _collect_candidates(kth_key, cutoff - 1, maxima, bounds, row, latent_count, candidates[split:])
            end = split + added
            _rescore_candidates(candidates[split:end], exact_values[split:end], keys[split:end], x[row], weight, bias)

            merge_topk(candidates[:end], exact_values, keys[:end], split, indices[row], values[row])


@jit_function
def _find_first_pass_cutoff(k: int, group_maxima: Array, bounds: Array, row: int, scratch_keys: Array) -> int:
    """Return a short key that at least `k` bounds of `row` reach, and few more. `group_maxima` is that row's."""
    group_count = len(group_maxima)
    if 2 * k <= group_count:
        # The top k seldom share a group, so the k-th largest group maximum is close to the k-th largest bound.
        return find_kth_largest(group_maxima, k)

    for group in range(group_count):
        store_vector(scratch_keys, group * GROUP_SIZE, load_vector(bounds, (group, row, 0)))
    return find_kth_largest(scratch_keys, k)


@jit_function
def _collect_candidates(
    min_bound: int, max_bound: int, group_maxima: Array, bounds: Array, row: int, latent_count: int, out: Array
) -> int:
    """Write to `out` the latents of `row` with `min_bound <= bound <= max_bound`, ascending. Return their count."""
    if min_bound > max_bound:
        return 0
    count = 0
    for group in range(len(group_maxima)):
        if group_maxima[group] >= min_bound:
            group_bounds = load_vector(bounds, (group, row, 0))
            unpadded_size = min(GROUP_SIZE, latent_count - group * GROUP_SIZE)
            word = (group_bounds >= min_bound) & (group_bounds <= max_bound) & np.uint32((1 << unpadded_size) - 1)
            count = append_set_bits(np.uint32(word), group * GROUP_SIZE, out, count)
    return count


@jit_function
def _rescore_candidates(candidates: Array, values: Array, keys: Array, x: Array, weight: Array, bias: Array) -> None:
    """Write `weight[candidates] @ x + bias[candidates]` to `values`, and their sort keys to `keys`. `x` is one row."""
    dot_rows(values, weight, candidates, x)
    for i in range(len(candidates)):
        values[i] += bias[candidates[i]]
        keys[i] = to_sort_key(values[i])
