"""Small tensor utilities."""

import numpy as np
import torch
from torch import Tensor

TRANSPOSE_BLOCK_COLUMNS = 32
MIN_HUGE_PAGE_ELEMENTS = 2**23
"""A smaller float32 tensor usually reuses memory that the allocator has already mapped."""


def allocate_zeros(*shape: int) -> Tensor:
    """Return `torch.zeros(shape)`, allocated by NumPy when the defaults are the CPU and float32.

    NumPy requests huge pages and does not touch them, so the first write to a large array is much faster.
    """
    default_tensor = torch.zeros(())
    if default_tensor.is_cpu and default_tensor.dtype == torch.float32:
        return torch.from_numpy(np.zeros(shape, np.float32))
    return torch.zeros(shape)


def allocate_zeros_like(tensor: Tensor, element_count: int) -> Tensor:
    """Return `tensor.new_zeros(element_count)`. NumPy allocates a large float32 one, as in `allocate_zeros`."""
    is_plain_float32 = tensor.is_cpu and tensor.dtype == torch.float32 and not torch.compiler.is_compiling()
    if is_plain_float32 and element_count >= MIN_HUGE_PAGE_ELEMENTS:
        return torch.from_numpy(np.zeros(element_count, np.float32))
    return tensor.new_zeros(element_count)


def copy_matrix(matrix: Tensor) -> Tensor:
    """Return a contiguous copy of `matrix` in the default dtype, allocated by `allocate_zeros`."""
    result = allocate_zeros(*matrix.shape)
    if matrix.is_contiguous():
        return result.copy_(matrix)
    # torch copies a transposed matrix on one thread if the destination is contiguous, and on all threads otherwise.
    for start in range(0, matrix.shape[1], TRANSPOSE_BLOCK_COLUMNS):
        columns = slice(start, start + TRANSPOSE_BLOCK_COLUMNS)
        result[:, columns] = matrix[:, columns]
    return result


def compute_min_max(tensor: Tensor) -> Tensor:
    """Return `[min, max]` of `tensor`: NaN if it contains a NaN, and zeros if it is empty.

    Calling `isfinite` on this result is much faster than calling it on `tensor`.
    """
    if tensor.numel() == 0:
        return tensor.new_zeros(2)
    if tensor.ndim == 2 and not tensor.is_contiguous():
        tensor = tensor.T  # Reduce a transposed matrix in memory order.
    return torch.stack(tensor.detach().aminmax())


def sum_tensors(tensors: list[Tensor]) -> Tensor:
    """Sum without the kernel launch that the default start value, 0, would cost."""
    return sum(tensors[1:], tensors[0])


def shuffle_rows(rows: Tensor, rng: np.random.Generator) -> Tensor:
    """Return `rows` in a random order."""
    return rows.index_select(0, torch.from_numpy(rng.permutation(len(rows))).to(rows.device))


def get_dtype_name(dtype: torch.dtype) -> str:
    """Return the name of `dtype` in the `torch` module, such as "float32"."""
    return str(dtype).removeprefix("torch.")
