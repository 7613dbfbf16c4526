"""Threshold and top-k selection from a float32 matmul, for shapes and processors where the int8 prefilter is slower."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from sae.codes import Codes
from sae.kernels import reference
from sae.kernels.cpu.jit import F32, Array, jit_function, parallel_kernel
from sae.kernels.cpu.key_selection import ROWS_PER_BLOCK, append_set_bits, find_kth_largest, merge_topk
from sae.kernels.cpu.simd import LANE_COUNT, compute_maximum, count_set_bits, load_vector, store_vector
from sae.kernels.cpu.sort_keys import MIN_KEY, to_sort_key
from sae.kernels.cpu.vector_ops import dot_rows
from sae.utils.chunking import get_chunk_size

MIN_BLAS_ROWS = 12
"""With fewer rows a matmul is bound by reading the weight, and BLAS does that on a single thread."""

LATENTS_PER_BLOCK = 16

CHUNK_ELEMENTS = 2**18
"""The pre-activations of one chunk take 1 MiB, so that selection reads them from cache."""
MIN_CHUNK_SIZE = 256
"""A matmul with fewer rows spends much of its time on reading the weight."""


def select_threshold(x: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor) -> Codes:
    """Select the pre-activations that exceed their latent's threshold. See `reference.select_threshold`."""

    def select_in_chunk(products: Tensor, remaining_bias: Tensor) -> Codes:
        offsets, indices, values = map(torch.from_numpy, _threshold_kernel(products, remaining_bias, threshold))
        return Codes(offsets, indices, values, (len(products), len(weight)))

    # Small inputs also have a dense forward pass, and must round like it.
    if reference.is_small_matmul(len(x), weight):
        return select_in_chunk(reference.compute_pre_activations(x, weight, bias), torch.zeros_like(bias))
    x_chunks = x.split(_get_chunk_size(weight))
    return Codes.concatenate([select_in_chunk(_compute_products(x_chunk, weight), bias) for x_chunk in x_chunks])


def select_topk(x: Tensor, weight: Tensor, bias: Tensor, k: int) -> Codes:
    """Select the `k` largest pre-activations of each row. See `reference.select_topk`."""
    # The dense forward pass of small inputs also breaks ties in its own way.
    if reference.is_small_matmul(len(x), weight):
        return reference.select_topk(x, weight, bias, k)
    indices = x.new_empty(len(x), k, dtype=torch.int64)
    values = x.new_empty(len(x), k)
    chunk_size = _get_chunk_size(weight)
    for start in range(0, len(x), chunk_size):
        rows = slice(start, start + chunk_size)
        _topk_kernel(_compute_products(x[rows], weight), bias, indices[rows], values[rows])
    return Codes.from_fixed_k(indices, values, len(weight))


def _compute_products(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T`, `[rows, latents]`. The kernels add the bias, which saves a pass over the result."""
    if len(x) >= MIN_BLAS_ROWS:
        return x @ weight.T
    products = x.new_empty(len(x), len(weight))
    _products_kernel(x, weight, products)
    return products


def _get_chunk_size(weight: Tensor) -> int:
    return min(get_chunk_size(weight), max(MIN_CHUNK_SIZE, CHUNK_ELEMENTS // len(weight)))


@parallel_kernel
def _products_kernel(x: Array, weight: Array, out: Array) -> None:
    """Compute `out = x @ weight.T` for a few rows, in parallel over latents.

    Reads   x [rows, width], weight [latents, width]: float32
    Writes  out [rows, latents]: float32

    A block of weight rows (48 KiB at width 768) stays in cache for all rows of `x`, so the weight is read once.
    """
    latent_indices = np.arange(len(weight))
    for block in prange((len(weight) + LATENTS_PER_BLOCK - 1) // LATENTS_PER_BLOCK):
        start = block * LATENTS_PER_BLOCK
        end = min(len(weight), (block + 1) * LATENTS_PER_BLOCK)
        for row in range(len(x)):
            dot_rows(out[row, start:end], weight, latent_indices[start:end], x[row])


@parallel_kernel
def _threshold_kernel(products: Array, bias: Array, threshold: Array) -> tuple[Array, Array, Array]:
    """List the elements of `products + bias` that exceed their latent's threshold or are NaN.

    Reads   products [rows, latents], bias [latents], threshold [latents]: float32
    Returns offsets [rows + 1], indices [nnz]: int64; values [nnz]: float32

    A vectorized pass over `products` builds a bit mask and sizes the outputs. The second pass reads the mask.
    """
    row_count, latent_count = products.shape
    mask = np.empty((row_count, (latent_count + LANE_COUNT - 1) // LANE_COUNT), np.uint32)
    offsets = np.empty(row_count + 1, np.int64)
    for row in prange(row_count):
        offsets[row + 1] = _mark_above_threshold(products[row], bias, threshold, mask[row])
    offsets[0] = 0
    for row in range(row_count):
        offsets[row + 1] += offsets[row]

    indices = np.empty(offsets[-1], np.int64)
    values = np.empty(offsets[-1], F32)
    for row in prange(row_count):
        end = offsets[row]
        for group in range(mask.shape[1]):
            end = append_set_bits(mask[row, group], group * LANE_COUNT, indices, end)
        for entry in range(offsets[row], end):
            values[entry] = products[row, indices[entry]] + bias[indices[entry]]
    return offsets, indices, values


@jit_function
def _mark_above_threshold(products: Array, bias: Array, threshold: Array, words: Array) -> int:
    """Set bit `i` of `words[g]` if latent `g * LANE_COUNT + i` of one row is selected. Return the bit count."""
    count = 0
    for group in range(len(words)):
        start = group * LANE_COUNT
        if start + LANE_COUNT <= len(products):
            pre_activations = load_vector(products, start) + load_vector(bias, start)
            word = np.uint32(~(pre_activations <= load_vector(threshold, start)))
        else:
            word = np.uint32(0)
            for latent in range(start, len(products)):
                is_selected = not products[latent] + bias[latent] <= threshold[latent]
                word = np.uint32(word | (np.uint32(is_selected) << (latent - start)))
        words[group] = word
        count += count_set_bits(word)
    return count


@parallel_kernel
def _topk_kernel(products: Array, bias: Array, indices: Array, values: Array) -> None:
    """List each row's `k` largest elements of `products + bias` in latent order. Ties go to the lower latent.

    Reads   products [rows, latents], bias [latents]: float32
    Writes  indices [rows, k]: int64; values [rows, k]: float32

    The latents are dealt into at least `2 k` lanes. The top k seldom share a lane, so few more than `k` elements reach
    the k-th largest lane maximum, and only those are candidates. A row's keys stay in cache for both passes.
    """
    row_count, latent_count = products.shape
    k = indices.shape[1]
    lane_count = (2 * k + LANE_COUNT - 1) // LANE_COUNT * LANE_COUNT
    padded_count = (latent_count + lane_count - 1) // lane_count * lane_count
    for block in prange((row_count + ROWS_PER_BLOCK - 1) // ROWS_PER_BLOCK):
        keys = np.full(padded_count, MIN_KEY, np.int32)  # No float32 has the key of the padding.
        lane_maxima = np.empty(lane_count, np.int32)
        candidates = np.empty(latent_count, np.int64)
        candidate_values = np.empty(latent_count, F32)
        for row in range(block * ROWS_PER_BLOCK, min(row_count, (block + 1) * ROWS_PER_BLOCK)):
            _compute_keys(products[row], bias, keys)
            count = _collect_topk_candidates(keys, k, lane_maxima, candidates)
            for i in range(count):
                candidate_values[i] = products[row, candidates[i]] + bias[candidates[i]]
                keys[i] = keys[candidates[i]]
            merge_topk(candidates[:count], candidate_values, keys[:count], count, indices[row], values[row])


@jit_function
def _compute_keys(products: Array, bias: Array, keys: Array) -> None:
    """Write the sort keys of one row of `products + bias` to the start of `keys`."""
    tail_start = len(products) // LANE_COUNT * LANE_COUNT
    for start in range(0, tail_start, LANE_COUNT):
        store_vector(keys, start, to_sort_key(load_vector(products, start) + load_vector(bias, start)))
    for latent in range(tail_start, len(products)):
        keys[latent] = to_sort_key(products[latent] + bias[latent])


@jit_function
def _collect_topk_candidates(keys: Array, k: int, lane_maxima: Array, candidates: Array) -> int:
    """Write the indices of a superset of the `k` largest `keys` to `candidates`, ascending. Return their count."""
    lane_count = len(lane_maxima)
    for first_lane in range(0, lane_count, LANE_COUNT):
        maxima = load_vector(keys, first_lane)
        for start in range(first_lane + lane_count, len(keys), lane_count):
            maxima = compute_maximum(maxima, load_vector(keys, start))
        store_vector(lane_maxima, first_lane, maxima)
    cutoff = find_kth_largest(lane_maxima, k)

    count = 0
    for start in range(0, len(keys), LANE_COUNT):
        count = append_set_bits(load_vector(keys, start) >= cutoff, start, candidates, count)
    return count
