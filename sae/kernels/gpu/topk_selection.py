"""Each row's k largest pre-activations.

They lie within the k groups of 32 whose maxima are largest. So two small selections suffice: among the groups, then
among their members. Both are exact whatever the ties, and need no scratch memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sae.codes import Codes
from sae.kernels.gpu.encoder import GROUP_SIZE, encode_with_group_maxima
from sae.kernels.gpu.jit import TritonKernel, get_tile_size

MIN_KEY = tl.constexpr(-(2**31))
"""A sort key below that of any float."""


def select_topk(x: Tensor, weight: Tensor, bias: Tensor, k: int) -> Codes:
    """Return the k largest elements in each row of `x @ weight.T + bias`, for a 16-bit `weight`."""
    pre_activations, maxima = encode_with_group_maxima(x, weight, bias)
    offsets = x.new_empty(len(x) + 1, dtype=torch.int64) if len(x) else x.new_zeros(1, dtype=torch.int64)
    values = bias.new_empty(len(x) * k)
    indices = _select_in_top_groups(pre_activations, maxima, k, values, offsets)
    return Codes(offsets, indices.flatten(), values, (len(x), len(weight)))


def get_topk_indices(pre_activations: Tensor, k: int) -> Tensor:
    """Return ascending indices, [batch, k]. Ties go to the lower index, and NaN ranks as infinity."""
    row_count, latent_count = pre_activations.shape
    group_count = triton.cdiv(latent_count, GROUP_SIZE.value)
    maxima = pre_activations.new_empty(row_count, group_count)
    grid = (row_count * triton.cdiv(group_count, 256),)
    _group_maxima_kernel(grid, pre_activations, maxima, latent_count, group_count, 256)
    return _select_in_top_groups(pre_activations, maxima, k)


def _select_in_top_groups(
    pre_activations: Tensor, maxima: Tensor, k: int, values: Tensor | None = None, offsets: Tensor | None = None
) -> Tensor:
    """Return the indices of the top k. Also write their `values` and their CSR `offsets`, if those are passed."""
    top_groups = _select_by_bisection(maxima, None, k) if maxima.shape[1] > k else None
    return _select_by_bisection(pre_activations, top_groups, k, values, offsets)


def _select_by_bisection(
    values: Tensor, groups: Tensor | None, k: int, top_values: Tensor | None = None, offsets: Tensor | None = None
) -> Tensor:
    row_count, length = values.shape
    candidate_count = length if groups is None else k * GROUP_SIZE.value
    indices = values.new_empty(row_count, k, dtype=torch.int64)
    tile = get_tile_size(candidate_count, 2048)
    unused_bits = 16 if values.dtype == torch.bfloat16 else 0
    sizes = (candidate_count, k, length, unused_bits, tile)
    _bisection_kernel((row_count,), values, groups, indices, top_values, offsets, *sizes, num_warps=max(1, tile // 512))
    return indices


@triton.jit
def _load_nan_as_infinity(pointers: tl.tensor, in_bounds: tl.tensor) -> tl.tensor:
    value = tl.load(pointers, in_bounds, other=float("-inf")).to(tl.float32)
    return tl.where(value == value, value, float("inf"))


@TritonKernel
def _group_maxima_kernel(
    values: tl.tensor, maxima: tl.tensor, LATENTS: tl.constexpr, GROUP_COUNT: tl.constexpr, TILE: tl.constexpr
) -> None:
    tiles_per_row = (GROUP_COUNT + TILE - 1) // TILE
    row = (tl.program_id(0) // tiles_per_row).to(tl.int64)
    groups = tl.program_id(0) % tiles_per_row * TILE + tl.arange(0, TILE)
    latents = groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    value = _load_nan_as_infinity(values + row * LATENTS + latents, latents < LATENTS)
    tl.store(maxima + row * GROUP_COUNT + groups, tl.max(value, 1), groups < GROUP_COUNT)


@triton.jit
def _load_sort_keys(
    values: tl.tensor,
    groups: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    LENGTH: tl.constexpr,
    UNUSED_BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return integers that sort as the candidates at `index` do, and the candidates' indices in the row."""
    in_bounds = index < count
    if groups is not None:
        group = tl.load(groups + index // GROUP_SIZE, in_bounds, other=0).to(tl.int32)
        index = group * GROUP_SIZE + index % GROUP_SIZE
        in_bounds &= index < LENGTH
    bits = _load_nan_as_infinity(values + index, in_bounds).to(tl.int32, bitcast=True)
    key = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) >> UNUSED_BITS << UNUSED_BITS
    return tl.where(in_bounds, key, MIN_KEY), index


@TritonKernel
def _bisection_kernel(
    values: tl.tensor,
    groups: tl.tensor,
    indices: tl.tensor,
    top_values: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    LENGTH: tl.constexpr,
    UNUSED_BITS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Find the k-th largest key bit by bit, then write the larger ones and as many ties as are needed.

    The `count` candidates are a row's values, or the members of its k `groups`. The first tile of them, which is
    usually all, stays in registers.
    """
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, TILE)
    values += row * LENGTH
    if groups is not None:
        groups += row * k
    first_keys = _load_sort_keys(values, groups, lanes, count, LENGTH, UNUSED_BITS)[0]
    kth_key = tl.full([], MIN_KEY, tl.int64)
    stride = tl.full([], 2**31, tl.int64)
    larger_count = tl.full([], 0, tl.int32)
    for _ in range(32 - UNUSED_BITS):
        pivot = (kth_key + stride).to(tl.int32)
        lane_counts = (first_keys >= pivot).to(tl.int32)
        for start in range(TILE, count, TILE):
            later_keys = _load_sort_keys(values, groups, start + lanes, count, LENGTH, UNUSED_BITS)[0]
            lane_counts += (later_keys >= pivot).to(tl.int32)
        pivot_count = tl.sum(lane_counts)
        kth_key += tl.where(pivot_count >= k, stride, 0)
        # The last pivot that is too large is the key just above the k-th.
        larger_count = tl.where(pivot_count >= k, larger_count, pivot_count)
        stride >>= 1

    remaining_ties = k - larger_count
    slot = row * k
    for start in range(0, count, TILE):
        keys, index = _load_sort_keys(values, groups, start + lanes, count, LENGTH, UNUSED_BITS)
        is_tie = (keys == kth_key.to(tl.int32)).to(tl.int32)
        is_larger = (keys > kth_key.to(tl.int32)).to(tl.int32)
        is_selected = tl.where(tl.cumsum(is_tie, 0) <= remaining_ties, is_tie, 0) | is_larger
        slots = slot + tl.cumsum(is_selected, 0) - 1
        tl.store(indices + slots, index, is_selected != 0)
        if top_values is not None:
            tl.store(top_values + slots, tl.load(values + index, is_selected != 0), is_selected != 0)
        remaining_ties -= tl.sum(is_tie)
        slot += tl.sum(is_selected)

    if offsets is not None:
        tl.store(offsets + row + 1, (row + 1) * k)
        tl.store(offsets + row, 0, row == 0)
