"""Compilation and launch of the Triton kernels.

Widths and latent counts are compile-time constants, written in capitals, so that loads vectorize. Every index that is
multiplied by one of them is 64 bits wide, so tensors may exceed 2^31 elements.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

WARP_SIZE = 32
DYNAMIC_PARAMETERS = ["row_count", "count", "k", "capacity"]
"""Kernel parameters that change between calls. Triton would recompile whenever one is 1 or a multiple of 16."""


class TritonKernel:
    """Decorator for a Triton function. Call the result as `kernel(grid, *arguments)`.

    The kernel runs on the device of its first argument. A tensor that it writes must be contiguous.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.jit_function = triton.jit(function, do_not_specialize=DYNAMIC_PARAMETERS)

    def __call__(self, grid: tuple[int, ...], *arguments: Any, num_warps: int = 4) -> None:
        arguments = tuple(value.contiguous() if isinstance(value, Tensor) else value for value in arguments)
        with torch.cuda.device_of(arguments[0]):
            self.jit_function[grid](*arguments, num_warps=num_warps, enable_fp_fusion=True)


def get_tile_size(size: int, max_size: int) -> int:
    """Return the smallest power of two that is at least `size`, clamped to [WARP_SIZE, `max_size`]."""
    return min(max_size, max(WARP_SIZE, triton.next_power_of_2(size)))
