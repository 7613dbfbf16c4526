"""Sparse-dense and sampled dense-dense matmuls (SpMM and SDDMM), separately and fused. All accumulate in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sae.codes import Codes
from sae.kernels.gpu.jit import TritonKernel, get_tile_size
from sae.kernels.reconstruction import ReconstructionError

COLUMN_TILE = 256
"""Columns that a warp reads at once: 16 bytes per thread in bfloat16. Usual widths are multiples of it."""
DECODE_TILE = tl.constexpr(8)
SAMPLE_TILE = tl.constexpr(4)
"""The weight rows that a warp has in flight in the SpMM and in the SDDMM."""


def decode(codes: Codes, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `codes @ weight + bias`, [batch, width]."""
    width = weight.shape[1]
    output = bias.new_empty(codes.row_count, width)
    column_tile = get_tile_size(width, COLUMN_TILE)
    grid = (codes.row_count, triton.cdiv(width, column_tile))
    csr = (codes.offsets, codes.indices, codes.values)
    _decode_kernel(grid, *csr, weight, bias, output, width, column_tile, num_warps=1)
    return output


def sampled_matmul(codes: Codes, source: Tensor, weight: Tensor) -> Tensor:
    """Return `source @ weight.T` at the nonzeros of `codes`, [nnz], with zeros in the padding."""
    products = torch.zeros_like(codes.values)
    width = weight.shape[1]
    sizes = (width, get_tile_size(width, COLUMN_TILE))
    grid = (codes.row_count,)
    _sampled_matmul_kernel(grid, codes.offsets, codes.indices, source, weight, products, *sizes, num_warps=1)
    return products


def compute_residual(codes: Codes, weight: Tensor, bias: Tensor, target: Tensor) -> ReconstructionError:
    """Decode and differentiate in one launch. The gradients of padding are zero."""
    width = weight.shape[1]
    result = ReconstructionError(
        residual=bias.new_empty(codes.row_count, width),
        squared_errors=bias.new_empty(codes.row_count),
        output_gradient=weight.new_empty(codes.row_count, width),
        value_gradients=torch.empty_like(codes.values),
    )
    csr = (codes.offsets, codes.indices, codes.values)
    sizes = (codes.row_count, len(codes.indices), width, get_tile_size(width, COLUMN_TILE))
    _residual_kernel((codes.row_count,), *csr, weight, bias, target, *result, *sizes, num_warps=1)
    return result


@triton.jit
def gather_rows(
    table: tl.tensor, row_indices: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return `table[row_indices][:, columns]` in float32, with zeros where `row_mask` is false."""
    pointers = table + row_indices.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    return tl.load(pointers, row_mask[:, None] & (columns < WIDTH)[None, :], other=0).to(tl.float32)


@triton.jit
def _decode_columns(
    start: tl.tensor,
    end: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return `values[start:end] @ weight[indices[start:end]] + bias` at `columns`."""
    total = tl.zeros(columns.shape, tl.float32)
    for first in range(start, end, DECODE_TILE):
        nonzero = first + tl.arange(0, DECODE_TILE).to(tl.int64)
        value = tl.load(values + nonzero, nonzero < end, other=0).to(tl.float32)
        latent = tl.load(indices + nonzero, nonzero < end, other=0)
        total += tl.sum(value[:, None] * gather_rows(weight, latent, value != 0, columns, WIDTH), 0)
    return total + tl.load(bias + columns, columns < WIDTH, other=0).to(tl.float32)


@triton.jit
def _store_products(
    start: tl.tensor,
    end: tl.tensor,
    indices: tl.tensor,
    vector: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    products: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
) -> None:
    """Set `products[start:end] = scale * weight[indices[start:end]] @ vector`."""
    for first in range(start, end, SAMPLE_TILE):
        nonzero = first + tl.arange(0, SAMPLE_TILE).to(tl.int64)
        latent = tl.load(indices + nonzero, nonzero < end, other=0)
        total = tl.zeros([SAMPLE_TILE, COLUMN_TILE], tl.float32)
        for first_column in range(0, WIDTH, COLUMN_TILE):
            columns = first_column + tl.arange(0, COLUMN_TILE)
            elements = tl.load(vector + columns[None, :], columns[None, :] < WIDTH, other=0)
            total += elements.to(tl.float32) * gather_rows(weight, latent, nonzero < end, columns, WIDTH)
        tl.store(products + nonzero, scale * tl.sum(total, 1), nonzero < end)


@TritonKernel
def _decode_kernel(
    offsets: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
) -> None:
    """One warp computes one column tile of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMN_TILE + tl.arange(0, COLUMN_TILE)
    start = tl.load(offsets + row)
    end = tl.load(offsets + row + 1)
    total = _decode_columns(start, end, indices, values, weight, bias, columns, WIDTH)
    tl.store(output + row * WIDTH + columns, total, columns < WIDTH)


@TritonKernel
def _sampled_matmul_kernel(
    offsets: tl.tensor,
    indices: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    products: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
) -> None:
    """One warp computes the products of one row."""
    row = tl.program_id(0).to(tl.int64)
    start = tl.load(offsets + row)
    end = tl.load(offsets + row + 1)
    _store_products(start, end, indices, source + row * WIDTH, weight, 1.0, products, WIDTH, COLUMN_TILE)


@TritonKernel
def _residual_kernel(
    offsets: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    residuals: tl.tensor,
    squared_errors: tl.tensor,
    output_gradients: tl.tensor,
    value_gradients: tl.tensor,
    row_count: tl.tensor,
    capacity: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
) -> None:
    """One warp decodes one row and then differentiates it, while its decoder rows are still in the L2 cache."""
    row = tl.program_id(0).to(tl.int64)
    start = tl.load(offsets + row)
    end = tl.load(offsets + row + 1)
    scale = 2.0 / row_count
    squares = tl.zeros([COLUMN_TILE], tl.float32)
    for first_column in range(0, WIDTH, COLUMN_TILE):
        columns = first_column + tl.arange(0, COLUMN_TILE)
        residual = _decode_columns(start, end, indices, values, weight, bias, columns, WIDTH)
        residual -= tl.load(target + row * WIDTH + columns, columns < WIDTH, other=0).to(tl.float32)
        tl.store(residuals + row * WIDTH + columns, residual, columns < WIDTH)
        tl.store(output_gradients + row * WIDTH + columns, scale * residual, columns < WIDTH)
        squares += residual * residual
    tl.store(squared_errors + row, tl.sum(squares))

    tl.debug_barrier()  # other threads wrote the residual
    _store_products(start, end, indices, residuals + row * WIDTH, weight, scale, value_gradients, WIDTH, COLUMN_TILE)

    # The programs share the padding.
    for first in range(tl.load(offsets + row_count) + row * 32, capacity, row_count * 32):
        padding = first + tl.arange(0, 32).to(tl.int64)
        tl.store(value_gradients + padding, 0.0, padding < capacity)
