"""The copy of the training state that a CUDA graph makes after each valid step."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from sae.kernels.gpu.jit import TritonKernel

INVALID_STEP = tl.constexpr(-1)
TILE = tl.constexpr(512)


def copy_if_enabled(
    enabled: Tensor, sources: Sequence[Tensor], destinations: Sequence[Tensor], entry_count: Tensor
) -> Tensor:
    """Copy each of `sources` to its destination, in one launch, if the device flag `enabled` is true.

    Returns:
        A scalar on the device: `entry_count` if the flag is true, and otherwise `INVALID_STEP`.
    """
    status = entry_count.new_empty(())
    sizes = tuple(tl.constexpr(source.numel()) for source in sources)
    grid = (triton.cdiv(max(source.numel() for source in sources), TILE.value),)
    _copy_if_enabled_kernel(grid, enabled, tuple(sources), tuple(destinations), sizes, entry_count, status)
    return status


@TritonKernel
def _copy_if_enabled_kernel(
    enabled: tl.tensor,
    sources: tl.tuple,
    destinations: tl.tuple,
    sizes: tl.tuple,
    entry_count: tl.tensor,
    status: tl.tensor,
) -> None:
    is_enabled = tl.load(enabled) != 0
    if tl.program_id(0) == 0:
        tl.store(status, tl.where(is_enabled, tl.load(entry_count), INVALID_STEP))
    if is_enabled:
        elements = tl.program_id(0) * TILE + tl.arange(0, TILE)
        for index in tl.static_range(len(sources)):
            in_bounds = elements < sizes[index]
            tl.store(destinations[index] + elements, tl.load(sources[index] + elements, in_bounds), in_bounds)
