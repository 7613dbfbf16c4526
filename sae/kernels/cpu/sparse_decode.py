"""Sparse decoding (SpMM) and sampled matmul (SDDMM), which gather the weight rows of the active latents.

In every kernel, one thread owns each output row, so no atomics are needed and the thread count cannot change the
result. `offsets` and `indices` are the int64 CSR arrays of `Codes`; all other arrays are float32.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from sae.codes import Codes
from sae.kernels.cpu.jit import Array, parallel_kernel
from sae.kernels.cpu.sorted_gradient import sort_gradient
from sae.kernels.cpu.vector_ops import add_scaled_rows, dot_rows
from sae.kernels.optimizer import FactoredGradient
from sae.kernels.reconstruction import ReconstructionError
from sae.utils.tensors import allocate_zeros_like

CACHE_BYTES = 2**23
"""The assumed last-level cache capacity for one column tile of the weight."""
FLOAT32_BYTES = 4
MIN_TILE_WIDTH = 256
TILE_ALIGNMENT = 64
MIN_ROW_REUSE = 2
"""Column tiling is faster only if each weight row is read more than this many times on average."""


def decode(codes: Codes, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `codes @ weight + bias`. See `reference.decode`."""
    out = bias.new_empty(codes.row_count, len(bias)).copy_(bias.detach())
    latent_count, width = weight.shape
    cached_columns = CACHE_BYTES // (FLOAT32_BYTES * latent_count)
    tile_width = max(MIN_TILE_WIDTH, cached_columns // TILE_ALIGNMENT * TILE_ALIGNMENT)
    if tile_width < width and len(codes.indices) > MIN_ROW_REUSE * latent_count:
        _decode_tiled_kernel(codes.offsets, codes.indices, codes.values, weight, out, tile_width)
    else:
        no_dot_products = out.new_empty(0)
        _decode_kernel(codes.offsets, codes.indices, codes.values, weight, out, no_dot_products)
    return out


def compute_residual(codes: Codes, weight: Tensor, bias: Tensor, target: Tensor) -> ReconstructionError:
    """Return the residual and the gradient of each entry in one pass. See `reference.compute_residual`."""
    residual = (bias.detach() - target).contiguous()
    products = torch.empty_like(codes.values)
    _decode_kernel(codes.offsets, codes.indices, codes.values, weight, residual, products)
    return ReconstructionError.from_residual(residual, products, weight.dtype)


def compute_weight_gradient(codes: Codes, source: Tensor) -> Tensor:
    """Return `codes.T @ source`, by decoding the transposed codes. See `reference.compute_weight_gradient`."""
    sorted_gradient = sort_gradient(FactoredGradient(codes, [(codes.values, source)]))
    gradient = allocate_zeros_like(source, codes.latents * source.shape[1]).view(codes.latents, -1)
    csr_arrays = (sorted_gradient.latent_offsets, sorted_gradient.source_rows, sorted_gradient.values)
    _decode_kernel(*csr_arrays, source, gradient, gradient.new_empty(0))
    return gradient


def sampled_matmul(codes: Codes, source: Tensor, weight: Tensor) -> Tensor:
    """Return `source @ weight.T` at the entries of `codes`. See `reference.sampled_matmul`."""
    dot_products = torch.empty_like(codes.values)
    _sampled_matmul_kernel(codes.offsets, codes.indices, source, weight, dot_products)
    return dot_products


@parallel_kernel
def _decode_kernel(
    offsets: Array, indices: Array, values: Array, weight: Array, out: Array, dot_products: Array
) -> None:
    """Compute `out += codes @ weight`, then `out[row] @ weight[latent]` for each entry.

    Reads   offsets [rows + 1], indices [nnz], values [nnz], weight [latents, width]
    Updates out [rows, width]
    Writes  dot_products [nnz]; pass an empty array to skip them

    Both results need the same weight rows: 120 KiB at 40 entries of width 768, which fits in L2 cache. Finishing each
    output row before the next fetches them from memory once.
    """
    for row in prange(len(out)):
        start = offsets[row]
        end = offsets[row + 1]
        if values[start:end].all():
            add_scaled_rows(out[row], weight, indices[start:end], values[start:end])
        else:
            nonzero_entries = np.flatnonzero(values[start:end]) + start
            add_scaled_rows(out[row], weight, indices[nonzero_entries], values[nonzero_entries])
        if len(dot_products):
            dot_rows(dot_products[start:end], weight, indices[start:end], out[row])


@parallel_kernel
def _decode_tiled_kernel(
    offsets: Array, indices: Array, values: Array, weight: Array, out: Array, tile_width: int
) -> None:
    """Compute `out += codes @ weight`, `tile_width` columns at a time.

    Reads   offsets [rows + 1], indices [nnz], values [nnz], weight [latents, width]
    Updates out [rows, width]

    A `[latents, tile_width]` tile stays in the last-level cache while all rows use it, when the full weight would not.
    """
    for first_column in range(0, weight.shape[1], tile_width):
        for row in prange(len(out)):
            entries = slice(offsets[row], offsets[row + 1])
            out_tile = out[row, first_column : first_column + tile_width]
            add_scaled_rows(out_tile, weight, indices[entries], values[entries], first_column)


@parallel_kernel
def _sampled_matmul_kernel(offsets: Array, indices: Array, source: Array, weight: Array, dot_products: Array) -> None:
    """Compute `source[row] @ weight[latent]` for each entry.

    Reads   offsets [rows + 1], indices [nnz], source [rows, width], weight [latents, width]
    Writes  dot_products [nnz]

    One row of `source` stays in L1 cache while its weight rows are streamed.
    """
    for row in prange(len(source)):
        start = offsets[row]
        end = offsets[row + 1]
        dot_rows(dot_products[start:end], weight, indices[start:end], source[row])
