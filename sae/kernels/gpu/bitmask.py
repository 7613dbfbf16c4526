"""Conversion of a mask of one bit per pre-activation to sparse codes.

The bits of each row are counted before any index is written, so a row can have any number of nonzeros.
"""

import torch
import triton.language as tl
from torch import Tensor

from sae.codes import Codes
from sae.kernels.gpu.encoder import GROUP_SIZE, ThresholdMask, popcount
from sae.kernels.gpu.jit import TritonKernel, get_tile_size

NONZERO_TILE = tl.constexpr(64)


def unpack_mask(
    mask: ThresholdMask, offsets: Tensor, latent_count: int, value_dtype: torch.dtype, capacity: int | None = None
) -> Codes:
    """Return the marked latents, with their pre-activations if `mask` has them.

    Args:
        mask: The marks.
        offsets: [batch + 1]. The CSR offsets of the marks. A row whose range is empty is skipped.
        latent_count: The number of latents.
        value_dtype: The type of the result's values.
        capacity: If set, the codes are padded with zeros to this length, and the host does not wait for the device.
    """
    row_count, group_count = mask.words.shape
    length = int(offsets[-1]) if capacity is None else capacity
    indices = offsets.new_empty(length)
    values = offsets.new_empty(length, dtype=value_dtype)
    valid_mask = None if capacity is None else offsets.new_empty(length, dtype=torch.bool)
    sizes = (row_count, length, group_count, get_tile_size(group_count, 256))
    _unpack_kernel((row_count,), offsets, *mask, indices, values, valid_mask, *sizes, num_warps=1)
    return Codes(offsets, indices, values, (row_count, latent_count), valid_mask)


@TritonKernel
def _unpack_kernel(
    offsets: tl.tensor,
    words: tl.tensor,
    pre_activations: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    valid_mask: tl.tensor,
    row_count: tl.tensor,
    capacity: tl.tensor,
    GROUP_COUNT: tl.constexpr,
    GROUP_TILE: tl.constexpr,
) -> None:
    """Each iteration extracts the lowest set bit of every word in a tile, until all of them are zero."""
    row = tl.program_id(0).to(tl.int64)
    start = tl.load(offsets + row)
    end = tl.load(offsets + row + 1)
    if start < end:
        written_count = tl.full([], 0, tl.int32)
        for first_group in range(0, GROUP_COUNT, GROUP_TILE):
            groups = first_group + tl.arange(0, GROUP_TILE)
            bits = tl.load(words + row * GROUP_COUNT + groups, groups < GROUP_COUNT, other=0)
            bits = bits.to(tl.uint32, bitcast=True)
            bit_counts = popcount(bits)
            slot = written_count + tl.cumsum(bit_counts, 0) - bit_counts
            written_count += tl.sum(bit_counts)
            for _ in range(tl.max(bit_counts)):
                tl.store(indices + start + slot, groups * GROUP_SIZE + popcount(bits ^ (bits - 1)) - 1, bits != 0)
                bits &= bits - 1
                slot += 1

    if pre_activations is not None:
        tl.debug_barrier()  # other threads wrote these indices
        for first_nonzero in range(start, end, NONZERO_TILE):
            nonzero = first_nonzero + tl.arange(0, NONZERO_TILE).to(tl.int64)
            latent = tl.load(indices + nonzero, nonzero < end, other=0)
            value = tl.load(pre_activations + row * (GROUP_COUNT * GROUP_SIZE) + latent, nonzero < end)
            tl.store(values + nonzero, value, nonzero < end)

    if valid_mask is not None:  # the programs share the padding
        nonzero_count = tl.load(offsets + row_count)
        for first_position in range(row * NONZERO_TILE, capacity, row_count * NONZERO_TILE):
            positions = first_position + tl.arange(0, NONZERO_TILE).to(tl.int64)
            is_padding = (positions >= nonzero_count) & (positions < capacity)
            tl.store(valid_mask + positions, positions < nonzero_count, positions < capacity)
            tl.store(indices + positions, 0, is_padding)
            tl.store(values + positions, 0.0, is_padding)
