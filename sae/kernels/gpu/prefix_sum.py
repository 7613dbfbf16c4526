"""From counts to CSR or CSC offsets."""

import torch
import triton.language as tl
from torch import Tensor

from sae.kernels.gpu.jit import TritonKernel

TILE = 4096


def consume_counts(counts: Tensor, capacity: int = 0, enabled: Tensor | None = None) -> Tensor:
    """Return the offsets `[0, *cumsum(counts)]` as int64, and set `counts` to zero for their next use.

    Args:
        counts: [n], int32.
        capacity: Used with `enabled`. The largest total that the caller's arrays can hold.
        enabled: A device flag, which is cleared if the total exceeds `capacity`. While it is false, all offsets are 0.
    """
    offsets = counts.new_empty(len(counts) + 1, dtype=torch.int64)
    _prefix_sum_kernel((1,), offsets, counts, enabled, len(counts), capacity, TILE, num_warps=16)
    return offsets


@TritonKernel
def _prefix_sum_kernel(
    offsets: tl.tensor, counts: tl.tensor, enabled: tl.tensor, count: tl.tensor, capacity: tl.tensor, TILE: tl.constexpr
) -> None:
    lanes = tl.arange(0, TILE)
    if enabled is not None:
        lane_totals = tl.zeros([TILE], tl.int64)
        for start in range(0, count, TILE):
            lane_totals += tl.load(counts + start + lanes, start + lanes < count, other=0)
        is_enabled = (tl.load(enabled) != 0) & (tl.sum(lane_totals) <= capacity)
        tl.debug_barrier()  # every warp reads the flag, and one writes it
        tl.store(enabled, is_enabled)

    total = tl.full([], 0, tl.int64)
    tl.store(offsets, total)
    for start in range(0, count, TILE):
        in_bounds = start + lanes < count
        tile_counts = tl.load(counts + start + lanes, in_bounds, other=0).to(tl.int64)
        if enabled is not None:
            tile_counts = tl.where(is_enabled, tile_counts, 0)
        tl.store(offsets + 1 + start + lanes, total + tl.cumsum(tile_counts, 0), in_bounds)
        total += tl.sum(tile_counts)
        tl.debug_barrier()  # a count may be cleared by another thread than the one that read it
        tl.store(counts + start + lanes, 0, in_bounds)
