"""The nonzeros sorted by latent (CSC order), so that each latent's sum has one writer and one order of addition.

This is a counting sort. Integer atomics put the nonzeros into buckets in an arbitrary order, and each nonzero then
finds its rank by counting the earlier nonzeros of its bucket, which makes the result deterministic.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sae.codes import Codes
from sae.kernels.gpu.jit import TritonKernel
from sae.kernels.gpu.prefix_sum import consume_counts

ROWS_PER_BUCKET = 4096
"""A bucket holds one latent's nonzeros in this many rows. It bounds the cost of ranking, which is quadratic."""
LATENT_TILE = tl.constexpr(8)
NONZERO_TILE = tl.constexpr(128)
"""The shape of the tiles in which kernels sum by latent."""


class LatentOrder(NamedTuple):
    """A permutation of the nonzeros of some `Codes`. Padding sorts last, with index 0 and row 0."""

    offsets: Tensor
    """[latents + 1]. Latent j has the sorted positions `offsets[j]` up to `offsets[j + 1]`."""
    latents: Tensor
    """[nnz], int32. The latent at each sorted position, or the number of latents for padding."""
    permutation: Tensor
    """[nnz], int32. The index in the `Codes` of each sorted position."""
    rows: Tensor
    """[nnz], int32. The row at each sorted position."""


def count_buckets(codes: Codes) -> int:
    return codes.latents * max(1, triton.cdiv(codes.row_count, ROWS_PER_BUCKET))


def sort_by_latent(codes: Codes, bucket_sizes: Tensor) -> LatentOrder:
    """Sort stably by latent. `bucket_sizes` is scratch memory: `count_buckets(codes)` int32 zeros, left as zeros."""
    length = len(codes.indices)
    buckets_per_latent = len(bucket_sizes) // codes.latents
    arrivals, unsorted_rows, bucketed, latents, permutation, rows = (
        torch.empty_like(codes.indices, dtype=torch.int32) for _ in range(6)
    )
    shape = (codes.latents, buckets_per_latent, ROWS_PER_BUCKET)

    outputs = (bucket_sizes, arrivals, unsorted_rows)
    _count_buckets_kernel((codes.row_count,), codes.offsets, codes.indices, *outputs, *shape[1:], 64, num_warps=2)
    bucket_offsets = consume_counts(bucket_sizes)
    inputs = (bucket_offsets, codes.indices, unsorted_rows)
    _fill_buckets_kernel((triton.cdiv(length, 256),), *inputs, arrivals, bucketed, *shape, 256)
    _rank_kernel((triton.cdiv(length, 128),), *inputs, bucketed, latents, permutation, rows, length, *shape, 128, 16)
    return LatentOrder(bucket_offsets[::buckets_per_latent], latents, permutation, rows)


def sum_by_latent(order: LatentOrder, values: Tensor) -> Tensor:
    """Return the sum of `values` [nnz] over each latent's nonzeros, [latents]."""
    latent_count = len(order.offsets) - 1
    sums = values.new_empty(latent_count)
    grid = (triton.cdiv(latent_count, LATENT_TILE.value),)
    _sum_by_latent_kernel(grid, order.offsets, order.permutation, values, sums, latent_count)
    return sums


@triton.jit
def load_latent_values(
    permutation: tl.tensor, values: tl.tensor, starts: tl.tensor, ends: tl.tensor, shift: tl.tensor
) -> tl.tensor:
    """Return a tile of the values at the sorted positions from `starts + shift`, with zeros from `ends` on."""
    positions = starts[:, None] + shift + tl.arange(0, NONZERO_TILE)[None, :]
    in_bounds = positions < ends[:, None]
    return tl.load(values + tl.load(permutation + positions, in_bounds, other=0), in_bounds, other=0)


@triton.jit
def _get_buckets(
    latents: tl.tensor, rows: tl.tensor, BUCKETS_PER_LATENT: tl.constexpr, ROWS_PER_BUCKET: tl.constexpr
) -> tl.tensor:
    return latents * BUCKETS_PER_LATENT + rows // ROWS_PER_BUCKET


@TritonKernel
def _count_buckets_kernel(
    offsets: tl.tensor,
    indices: tl.tensor,
    bucket_sizes: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    BUCKETS_PER_LATENT: tl.constexpr,
    ROWS_PER_BUCKET: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Count each bucket's nonzeros. Write each nonzero's row, and how many arrived in its bucket before it."""
    row = tl.program_id(0)
    end = tl.load(offsets + row + 1)
    for start in range(tl.load(offsets + row), end, TILE):
        nonzeros = start + tl.arange(0, TILE).to(tl.int64)
        in_bounds = nonzeros < end
        latents = tl.load(indices + nonzeros, in_bounds, other=0)
        buckets = _get_buckets(latents, row, BUCKETS_PER_LATENT, ROWS_PER_BUCKET)
        earlier_counts = tl.atomic_add(bucket_sizes + buckets, 1, in_bounds, sem="relaxed")
        tl.store(arrivals + nonzeros, earlier_counts, in_bounds)
        tl.store(rows + nonzeros, row, in_bounds)


@TritonKernel
def _fill_buckets_kernel(
    bucket_offsets: tl.tensor,
    indices: tl.tensor,
    rows: tl.tensor,
    arrivals: tl.tensor,
    bucketed: tl.tensor,
    LATENTS: tl.constexpr,
    BUCKETS_PER_LATENT: tl.constexpr,
    ROWS_PER_BUCKET: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    nonzeros = tl.program_id(0) * TILE + tl.arange(0, TILE)
    is_valid = nonzeros < tl.load(bucket_offsets + LATENTS * BUCKETS_PER_LATENT)
    latents = tl.load(indices + nonzeros, is_valid, other=0)
    buckets = _get_buckets(latents, tl.load(rows + nonzeros, is_valid, other=0), BUCKETS_PER_LATENT, ROWS_PER_BUCKET)
    positions = tl.load(bucket_offsets + buckets) + tl.load(arrivals + nonzeros, is_valid, other=0)
    tl.store(bucketed + positions, nonzeros, is_valid)


@TritonKernel
def _rank_kernel(
    bucket_offsets: tl.tensor,
    indices: tl.tensor,
    rows: tl.tensor,
    bucketed: tl.tensor,
    sorted_latents: tl.tensor,
    permutation: tl.tensor,
    sorted_rows: tl.tensor,
    count: tl.tensor,
    LATENTS: tl.constexpr,
    BUCKETS_PER_LATENT: tl.constexpr,
    ROWS_PER_BUCKET: tl.constexpr,
    TILE: tl.constexpr,
    BUCKET_TILE: tl.constexpr,
) -> None:
    """Move each nonzero to the start of its bucket plus the number of smaller indices in that bucket."""
    positions = tl.program_id(0) * TILE + tl.arange(0, TILE)
    is_valid = positions < tl.load(bucket_offsets + LATENTS * BUCKETS_PER_LATENT)
    nonzeros = tl.load(bucketed + positions, is_valid, other=0)
    latents = tl.load(indices + nonzeros, is_valid, other=LATENTS)
    nonzero_rows = tl.load(rows + nonzeros, is_valid, other=0)
    buckets = _get_buckets(latents, nonzero_rows, BUCKETS_PER_LATENT, ROWS_PER_BUCKET)
    starts = tl.load(bucket_offsets + buckets, is_valid, other=0).to(tl.int32)
    ends = tl.load(bucket_offsets + buckets + 1, is_valid, other=0).to(tl.int32)

    smaller_counts = tl.zeros([TILE, BUCKET_TILE], tl.int32)
    for shift in range(0, tl.max(ends - starts), BUCKET_TILE):
        others = starts[:, None] + shift + tl.arange(0, BUCKET_TILE)[None, :]
        other_nonzeros = tl.load(bucketed + others, others < ends[:, None], other=2**31 - 1)
        smaller_counts += (other_nonzeros < nonzeros[:, None]).to(tl.int32)
    sorted_positions = tl.where(is_valid, starts + tl.sum(smaller_counts, 1), positions)
    tl.store(permutation + sorted_positions, nonzeros, positions < count)
    tl.store(sorted_rows + sorted_positions, nonzero_rows, positions < count)
    tl.store(sorted_latents + positions, latents, positions < count)


@TritonKernel
def _sum_by_latent_kernel(
    offsets: tl.tensor, permutation: tl.tensor, values: tl.tensor, sums: tl.tensor, LATENTS: tl.constexpr
) -> None:
    latents = tl.program_id(0) * LATENT_TILE + tl.arange(0, LATENT_TILE)
    starts = tl.load(offsets + latents, latents < LATENTS, other=0)
    ends = tl.load(offsets + latents + 1, latents < LATENTS, other=0)
    totals = tl.zeros([LATENT_TILE, NONZERO_TILE], tl.float32)
    for shift in range(0, tl.max(ends - starts), NONZERO_TILE):
        totals += load_latent_values(permutation, values, starts, ends, shift)
    tl.store(sums + latents, tl.sum(totals, 1), latents < LATENTS)
