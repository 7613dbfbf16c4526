"""The encoder matmul for 16-bit operands, with the first pass of selection in its epilogue.

A program computes one tile of `x @ weight.T + bias`. While the tile is in registers, it reduces each group of 32
latents to one number: a word of bits for threshold selection, or the maximum for top-k selection. No later kernel reads
all pre-activations, and threshold selection writes only the few groups that contain a selected value.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sae.kernels.gpu.jit import TritonKernel, get_tile_size

GROUP_SIZE = tl.constexpr(32)
MAX_TILE_SIZE = 128
MAX_WIDTH_TILE = 64
"""Three pipeline stages of the largest tiles take 96 KiB of shared memory, which every supported GPU has."""
ROW_TILES_PER_BAND = tl.constexpr(32)
"""Consecutive programs cover this many row tiles of one latent tile, so that both operands stay in the L2 cache."""


class ThresholdMask(NamedTuple):
    words: Tensor
    """[batch, groups], int32. Bit b of word g says whether latent 32 g + b is selected."""
    pre_activations: Tensor | None
    """[batch, 32 groups]. Uninitialized in every group whose word is zero."""


def encode_to_mask(x: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor, row_counts: Tensor) -> ThresholdMask:
    """Mark the pre-activations that are NaN or exceed `threshold[latent]`, after rounding to the type of `weight`.

    Args:
        x: [batch, width].
        weight: [latents, width].
        bias: [latents].
        threshold: [latents].
        row_counts: [batch], int32. Each row's number of marks is added to it.
    """
    words, pre_activations = _allocate_outputs(x, weight, torch.int32)
    _launch(x, weight, bias, threshold, None, 0.0, pre_activations, words, row_counts)
    return ThresholdMask(words, pre_activations)


def encode_to_candidate_mask(
    x: Tensor, weight: Tensor, threshold: Tensor, row_scale: Tensor, margin: float, row_counts: Tensor
) -> ThresholdMask:
    """Like `encode_to_mask`, for `x @ weight.T > threshold[latent] * row_scale[row] - margin`. No value is kept."""
    words = x.new_empty(len(x), triton.cdiv(len(weight), GROUP_SIZE.value), dtype=torch.int32)
    # The bound of every entry needs registers too, which four warps would spill.
    _launch(x, weight, None, threshold, row_scale, margin, None, words, row_counts, warp_count=8)
    return ThresholdMask(words, None)


def encode_with_group_maxima(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pre-activations and the maximum of each group of 32, in which NaN counts as infinity.

    Returns:
        pre_activations: [batch, 32 groups], padded with negative infinity.
        maxima: [batch, groups].
    """
    maxima, pre_activations = _allocate_outputs(x, weight, weight.dtype)
    _launch(x, weight, bias, None, None, 0.0, pre_activations, maxima, None)
    return pre_activations, maxima


def _allocate_outputs(x: Tensor, weight: Tensor, summary_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    group_count = triton.cdiv(len(weight), GROUP_SIZE.value)
    summaries = weight.new_empty(len(x), group_count, dtype=summary_dtype)
    return summaries, weight.new_empty(len(x), group_count * GROUP_SIZE.value)


def _launch(x: Tensor, weight: Tensor, *arguments: Tensor | float | None, warp_count: int = 4) -> None:
    latent_count, width = weight.shape
    row_tile = MAX_TILE_SIZE if len(x) > MAX_TILE_SIZE // 4 else MAX_TILE_SIZE // 4
    latent_tile = get_tile_size(latent_count, MAX_TILE_SIZE)
    tiles = (row_tile, latent_tile, get_tile_size(width, MAX_WIDTH_TILE))
    grid = (triton.cdiv(len(x), row_tile) * triton.cdiv(latent_count, latent_tile),)
    sizes = (len(x), latent_count, width)
    # With four warps, two programs fit on a multiprocessor, and one's epilogue overlaps the other's matmul.
    _encode_kernel(grid, x.to(weight.dtype), weight, *arguments, *sizes, *tiles, num_warps=warp_count)


@triton.jit
def popcount(bits: tl.tensor) -> tl.tensor:
    """Return the number of set bits in each uint32. Triton's interpreter has no instruction for it."""
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _multiply_tile(
    x: tl.tensor, weight: tl.tensor, rows: tl.tensor, latents: tl.tensor, WIDTH: tl.constexpr, WIDTH_TILE: tl.constexpr
) -> tl.tensor:
    """Return `x[rows] @ weight[latents].T` in float32."""
    columns = tl.arange(0, WIDTH_TILE)[None, :]
    x_pointers = x + rows.to(tl.int64)[:, None] * WIDTH + columns
    weight_pointers = weight + latents.to(tl.int64)[:, None] * WIDTH + columns
    product = tl.zeros([rows.shape[0], latents.shape[0]], tl.float32)
    for start in range(0, WIDTH, WIDTH_TILE):
        if WIDTH % WIDTH_TILE == 0:
            x_tile = tl.load(x_pointers + start)
            weight_tile = tl.load(weight_pointers + start)
        else:
            x_tile = tl.load(x_pointers + start, columns < WIDTH - start, other=0.0)
            weight_tile = tl.load(weight_pointers + start, columns < WIDTH - start, other=0.0)
        product = tl.dot(x_tile, weight_tile.T, product)
    return product


@TritonKernel
def _encode_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    threshold: tl.tensor,
    row_scale: tl.tensor,
    margin: tl.tensor,
    pre_activations: tl.tensor,
    summaries: tl.tensor,
    row_counts: tl.tensor,
    row_count: tl.tensor,
    LATENTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROW_TILE: tl.constexpr,
    LATENT_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
) -> None:
    """`summaries` receives each group's word of bits if there is a `threshold`, and otherwise its maximum."""
    GROUP_COUNT: tl.constexpr = (LATENTS + GROUP_SIZE - 1) // GROUP_SIZE
    GROUP_TILE: tl.constexpr = LATENT_TILE // GROUP_SIZE
    PROGRAMS_PER_BAND: tl.constexpr = (LATENTS + LATENT_TILE - 1) // LATENT_TILE * ROW_TILES_PER_BAND
    first_row_tile = tl.program_id(0) // PROGRAMS_PER_BAND * ROW_TILES_PER_BAND
    band_height = tl.minimum(tl.cdiv(row_count, ROW_TILE) - first_row_tile, ROW_TILES_PER_BAND)
    index_in_band = tl.program_id(0) % PROGRAMS_PER_BAND
    latent_tile = index_in_band // band_height
    rows = (first_row_tile + index_in_band % band_height) * ROW_TILE + tl.arange(0, ROW_TILE)
    latents = latent_tile * LATENT_TILE + tl.arange(0, LATENT_TILE)

    # Clamped indices keep the loads of the inner loop unmasked.
    safe_rows = tl.minimum(rows, row_count - 1)
    safe_latents = tl.minimum(latents, LATENTS - 1)
    values = _multiply_tile(x, weight, safe_rows, safe_latents, WIDTH, WIDTH_TILE)
    if bias is not None:
        values += tl.load(bias + safe_latents).to(tl.float32)[None, :]
    if LATENTS % LATENT_TILE != 0:
        values = tl.where(latents[None, :] < LATENTS, values, float("-inf"))
    if pre_activations is not None:
        rounded_values = values.to(pre_activations.dtype.element_ty)
        values = rounded_values.to(tl.float32)

    groups = latent_tile * GROUP_TILE + tl.arange(0, GROUP_TILE)
    group_indices = rows.to(tl.int64)[:, None] * GROUP_COUNT + groups[None, :]
    is_stored = (rows < row_count)[:, None] & (groups < GROUP_COUNT)[None, :]
    if threshold is None:
        values = tl.where(values == values, values, float("inf"))
        maxima = tl.max(tl.reshape(values, [ROW_TILE, GROUP_TILE, GROUP_SIZE]), 2)
        tl.store(summaries + group_indices, maxima, is_stored)
    else:
        bound = tl.load(threshold + safe_latents).to(tl.float32)[None, :]
        if row_scale is not None:
            bound = bound * tl.load(row_scale + safe_rows)[:, None] - margin
        bit = tl.where(latents < LATENTS, 1 << (tl.arange(0, LATENT_TILE) % GROUP_SIZE), 0)
        bits = tl.where(values <= bound, 0, bit[None, :])
        words = tl.sum(tl.reshape(bits, [ROW_TILE, GROUP_TILE, GROUP_SIZE]), 2)
        tl.store(summaries + group_indices, words, is_stored)
        counts = tl.sum(popcount(words.to(tl.uint32, bitcast=True)), 1)
        tl.atomic_add(row_counts + rows, counts, (rows < row_count) & (counts > 0), sem="relaxed")
        is_stored &= words != 0

    if pre_activations is not None:
        pointers = pre_activations + (group_indices * GROUP_SIZE)[:, :, None] + tl.arange(0, GROUP_SIZE)[None, None, :]
        tl.store(pointers, tl.reshape(rounded_values, [ROW_TILE, GROUP_TILE, GROUP_SIZE]), is_stored[:, :, None])
