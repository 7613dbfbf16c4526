"""`Normalizer.normalize_and_clip`, the outlier count and the cast to bfloat16, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sae.kernels.gpu.jit import TritonKernel, get_tile_size
from sae.kernels.normalization import BatchNormalizer, NormalizedBatch


def normalize_batch(
    batch: Tensor, normalizer: BatchNormalizer, outlier_count: Tensor, enabled: Tensor | None
) -> tuple[NormalizedBatch, Tensor]:
    """Normalize `batch`, [rows, width], and add its number of outliers to the int64 scalar `outlier_count`.

    If the device flag `enabled` is passed, a row that is not finite clears it.

    Returns:
        All rows, normalized, and the mask of those that are finite.
    """
    row_count, width = batch.shape
    normalized = NormalizedBatch(
        x=batch.new_empty(row_count, width, dtype=torch.float32),
        compute_x=batch.new_empty(row_count, width, dtype=torch.bfloat16),
        outlier_mask=batch.new_empty(row_count, dtype=torch.bool),
    )
    finite_mask = batch.new_empty(row_count, dtype=torch.bool)
    inputs = (batch, normalizer.centre, normalizer.scale, normalizer.outlier_norm, normalizer.reference_norm)
    outputs = (*normalized, finite_mask, outlier_count, enabled)
    _normalize_kernel((row_count,), *inputs, *outputs, width, get_tile_size(width, 256), num_warps=1)
    return normalized, finite_mask


@triton.jit
def _load_normalized(
    row_values: tl.tensor, centre: tl.tensor, scale: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    in_bounds = columns < WIDTH
    values = tl.load(row_values + columns, in_bounds, other=0.0).to(tl.float32)
    return (values - tl.load(centre + columns, in_bounds, other=0)) * tl.load(scale + columns, in_bounds, other=0)


@TritonKernel
def _normalize_kernel(
    batch: tl.tensor,
    centre: tl.tensor,
    scale: tl.tensor,
    outlier_norm: tl.tensor,
    reference_norm: tl.tensor,
    normalized: tl.tensor,
    low_precision_normalized: tl.tensor,
    outlier_mask: tl.tensor,
    finite_mask: tl.tensor,
    outlier_count: tl.tensor,
    enabled: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One warp reads its row twice: for the norm, and then, from the cache, to write it."""
    row = tl.program_id(0).to(tl.int64)
    squares = tl.zeros([TILE], tl.float32)
    for start in range(0, WIDTH, TILE):
        values = _load_normalized(batch + row * WIDTH, centre, scale, start + tl.arange(0, TILE), WIDTH)
        squares += values * values
    norm = tl.sqrt(tl.sum(squares))
    is_finite = norm < float("inf")
    is_clipped = norm > tl.load(outlier_norm)
    factor = tl.where(is_clipped, tl.load(reference_norm) / norm, 1.0)

    for start in range(0, WIDTH, TILE):
        columns = start + tl.arange(0, TILE)
        values = factor * _load_normalized(batch + row * WIDTH, centre, scale, columns, WIDTH)
        tl.store(normalized + row * WIDTH + columns, values, columns < WIDTH)
        tl.store(low_precision_normalized + row * WIDTH + columns, values, columns < WIDTH)

    tl.store(finite_mask + row, is_finite)
    tl.store(outlier_mask + row, is_finite & is_clipped)
    if is_finite:
        if is_clipped:
            tl.atomic_add(outlier_count, 1, sem="relaxed")
    elif enabled is not None:
        tl.store(enabled, False)
