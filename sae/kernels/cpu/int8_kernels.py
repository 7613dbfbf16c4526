"""The int8 encoder matmul, fused with an epilogue that reduces each result to a mask bit or an upper bound.

Latents are processed in groups of `GROUP_SIZE`. Both implementations, `run_avx_kernel` and `run_torch_kernel`, take
the same arguments, which `prefilter` prepares:

    Reads   x [rows, width], weight [latents, width]: int8, padded
            row_terms [rows, 2]: float32; the row factor and the shift
            latent_terms [2 or 3, latents]: float32; the latent factor, the dither term and, for bounds, the bias
    Writes  group_results [rows, groups]: int32
            bounds [groups, rows, GROUP_SIZE]: int16; empty to compute a mask instead

With `product = x @ weight.T`, the two epilogues are:

    mask    bit = product > row_factor * latent_factor + dither_term + shift
            `group_results` holds the bits of each group.
    bounds  bound = short sort key of (product - dither_term - shift) * row_factor * latent_factor + bias
            `group_results` holds the maximum bound of each group.
"""

from collections.abc import Callable

import numpy as np
import torch
from numba import prange
from torch import Tensor

from sae.kernels.cpu.avx_matmul import TILE_LATENTS, TILE_ROWS, UNSIGNED_OFFSET, multiply_tile, pack_weight_tile
from sae.kernels.cpu.jit import Array, jit_function, parallel_kernel
from sae.kernels.cpu.simd import convert_to_float, load_vector, reduce_max, store_vector
from sae.kernels.cpu.sort_keys import SHORT_KEY_SHIFT, to_sort_key
from sae.utils.chunking import get_chunk_size

GROUP_SIZE = TILE_LATENTS
"""Latents per group: one for each lane of a vector, and each bit of a mask word."""

Int8Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], None]


def run_avx_kernel(
    x: Tensor, weight: Tensor, row_terms: Tensor, latent_terms: Tensor, group_results: Tensor, bounds: Tensor
) -> None:
    """Run the matmul on the tile of `avx_matmul`."""
    unsigned_x = x.view(torch.uint8) ^ UNSIGNED_OFFSET  # Flipping the sign bit adds 128.
    _avx_matmul_kernel(unsigned_x, weight, row_terms, latent_terms, group_results, bounds)


def run_torch_kernel(
    x: Tensor, weight: Tensor, row_terms: Tensor, latent_terms: Tensor, group_results: Tensor, bounds: Tensor
) -> None:
    """Run the matmul with `torch._int_mm`, one chunk of rows at a time."""
    chunk_size = get_chunk_size(weight)
    product_buffer = group_results.new_empty(min(chunk_size, len(x)), len(weight))
    for chunk_index, x_chunk in enumerate(x.split(chunk_size)):
        products = torch._int_mm(x_chunk, weight.T, out=product_buffer[: len(x_chunk)])
        _epilogue_kernel(products, chunk_index * chunk_size, row_terms, latent_terms, group_results, bounds)


@parallel_kernel
def _avx_matmul_kernel(
    x: Array, weight: Array, row_terms: Array, latent_terms: Array, group_results: Array, bounds: Array
) -> None:
    """Compute the matmul and the epilogue, with the arrays of the module docstring and `x` offset to uint8.

    One thread owns each group. Its packed weights (24 KiB at width 768) stay in L1 cache while all rows are streamed,
    and so does the `[TILE_ROWS, GROUP_SIZE]` tile of products, which is never written to main memory.
    """
    for group in prange(group_results.shape[1]):
        first_latent = np.int64(group) * GROUP_SIZE
        packed_weight, initial_sums = pack_weight_tile(weight[first_latent : first_latent + GROUP_SIZE])
        products = np.empty((TILE_ROWS, GROUP_SIZE), np.int32)
        for first_row in range(0, len(x), TILE_ROWS):
            multiply_tile(x[first_row:], packed_weight, initial_sums, products)
            _apply_epilogue(products, first_row, np.int64(group), row_terms, latent_terms, group_results, bounds)


@parallel_kernel
def _epilogue_kernel(
    products: Array, first_row: int, row_terms: Array, latent_terms: Array, group_results: Array, bounds: Array
) -> None:
    """Apply the epilogue to int32 `products`, `[chunk rows, latents]`, which start at row `first_row`.

    The other arrays are those of the module docstring. `products` is read once, and `latent_terms` stays in cache.
    """
    for chunk_row in prange(len(products)):
        start = np.int64(chunk_row)
        _apply_epilogue(
            products[start : start + 1], first_row + start, 0, row_terms, latent_terms, group_results, bounds
        )


@jit_function
def _apply_epilogue(
    products: Array,
    first_row: int,
    first_group: int,
    row_terms: Array,
    latent_terms: Array,
    group_results: Array,
    bounds: Array,
) -> None:
    """Apply the epilogue to a block of `products`, which starts at `first_row` and `first_group`."""
    for block_group in range(products.shape[1] // GROUP_SIZE):
        group = first_group + block_group
        latent_factors = load_vector(latent_terms, (0, group * GROUP_SIZE))
        dither_terms = load_vector(latent_terms, (1, group * GROUP_SIZE))
        for block_row in range(len(products)):
            row = np.uint64(first_row + block_row)  # Numba checks the sign of a signed index.
            row_factor = row_terms[row, 0]
            shift = row_terms[row, 1]
            group_products = convert_to_float(load_vector(products, (block_row, block_group * GROUP_SIZE)))
            if len(bounds):
                bias = load_vector(latent_terms, (2, group * GROUP_SIZE))
                upper_bounds = (group_products - dither_terms - shift) * row_factor * latent_factors + bias
                short_keys = to_sort_key(upper_bounds) >> SHORT_KEY_SHIFT
                store_vector(bounds, (group, row, 0), short_keys)
                group_results[row, group] = reduce_max(short_keys)
            else:
                # The complement also sets the bit for NaN, which leaves the decision to the float32 dot product.
                group_results[row, group] = ~(group_products <= latent_factors * row_factor + dither_terms + shift)
