"""Row-wise chunking, which bounds the memory of `[rows, latents]` intermediates."""

from collections.abc import Callable, Sequence

from torch import Tensor

CHUNK_ELEMENTS = 2**22
"""Target size of a `[chunk_size, latents]` intermediate on the CPU: 16 MiB of float32."""

ACCELERATOR_CHUNK_FACTOR = 32
"""Accelerators need chunks this many times larger to reach full utilization."""

MIN_CHUNK_SIZE = 64


def get_chunk_size(weight: Tensor) -> int:
    """Return how many rows of `x` to process at a time when computing `x @ weight.T`."""
    element_count = CHUNK_ELEMENTS if weight.is_cpu else CHUNK_ELEMENTS * ACCELERATOR_CHUNK_FACTOR
    return max(MIN_CHUNK_SIZE, element_count // len(weight))


def apply_in_chunks(function: Callable[..., Sequence[Tensor]], chunk_size: int, *tensors: Tensor) -> Sequence[Tensor]:
    """Compute `function(*tensors)` on `chunk_size` rows at a time.

    Args:
        function: Takes one chunk of each tensor and returns tensors with one row per input row.
        chunk_size: Maximum number of rows per call.
        tensors: Inputs of equal length, split along dimension 0.

    Returns:
        Each output of `function`, concatenated over the chunks.
    """
    row_count = len(tensors[0])
    if row_count <= chunk_size:
        return function(*tensors)

    # Outputs are preallocated. Collecting them for `torch.cat` would leave small allocations between the freed
    # intermediates, and that fragmentation can keep gigabytes from being reused.
    outputs: list[Tensor] = []
    for start in range(0, row_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        chunk_outputs = function(*(tensor[chunk] for tensor in tensors))
        if not outputs:
            outputs = [chunk_output.new_empty(row_count, *chunk_output.shape[1:]) for chunk_output in chunk_outputs]
        for output, chunk_output in zip(outputs, chunk_outputs, strict=True):
            output[chunk] = chunk_output
    return outputs
