"""Per-row int8 quantization with subtractive dither.

A fixed random dither is added before rounding and subtracted afterwards. The error is then uniform on [-1/2, 1/2]
for any input, even a row that is constant or mostly below one quantization step, so its effect on a dot product has a
known standard deviation.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numba import prange
from torch import Tensor

from sae.kernels.cpu.avx_matmul import CHUNK_WIDTH, MAX_CHUNK_NORM
from sae.kernels.cpu.jit import F32, Array, jit_function, parallel_kernel
from sae.kernels.cpu.sort_keys import MAGNITUDE_MASK

DITHER_SEED = 0x5AE

MAX_SCALED_CHUNK_NORM = F32(MAX_CHUNK_NORM - math.sqrt(CHUNK_WIDTH))
"""The limit before rounding. Dither and rounding change an element by at most 1, so a norm by sqrt(CHUNK_WIDTH)."""

MIN_ROW_MAGNITUDE = F32(1e-15)
"""Keeps the scale of an all-zero row finite."""


@dataclass(frozen=True)
class QuantizedMatrix:
    """A matrix with `row * scale = integers - dither + rounding error`, zero-padded to complete tiles and chunks."""

    integers: Tensor
    """`[padded rows, padded width]`, int8."""
    scales: Tensor
    """`[padded rows]`."""
    scaled_norms: Tensor
    """`[padded rows]`. The L2 norm of `row * scale`."""
    dither_terms: Tensor
    """`[padded rows]`. The dot product of `integers` with the dither of the other matmul operand."""


@cache
def get_dithers(width: int) -> Tensor:
    """Return the dither of x and that of the weight, `[2, width]`, uniform on [-1/2, 1/2)."""
    return torch.from_numpy(np.random.default_rng(DITHER_SEED).random((2, width), F32) - F32(0.5))


def quantize_rows(
    matrix: Tensor, max_magnitude: int, row_multiple: int, dither: Tensor, other_dither: Tensor
) -> QuantizedMatrix:
    """Quantize each row of `matrix` with its own scale.

    Args:
        matrix: `[rows, width]`, float32.
        max_magnitude: The largest allowed absolute value of an integer.
        row_multiple: The row count is padded to a multiple of this.
        dither: `[width]`. The dither of this operand.
        other_dither: `[width]`. The dither of the other matmul operand.
    """
    row_count, width = matrix.shape
    padded_row_count = _round_up(row_count, row_multiple)
    integers = matrix.new_empty(padded_row_count, _round_up(width, CHUNK_WIDTH), dtype=torch.int8)
    integers[row_count:] = 0
    scales, scaled_norms, dither_terms = matrix.new_zeros(3, padded_row_count)
    _quantize_kernel(matrix, max_magnitude, dither, other_dither, integers, scales, scaled_norms, dither_terms)
    return QuantizedMatrix(integers, scales, scaled_norms, dither_terms)


def _round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


@parallel_kernel
def _quantize_kernel(
    matrix: Array,
    max_magnitude: int,
    dither: Array,
    other_dither: Array,
    integers: Array,
    scales: Array,
    scaled_norms: Array,
    dither_terms: Array,
) -> None:
    """Compute `integers[row] = round(matrix[row] * scales[row] + dither)` and the other fields of `QuantizedMatrix`.

    Reads   matrix [rows, width], dither [width], other_dither [width]: float32
    Writes  the first `rows` rows of integers: int8; scales, scaled_norms, dither_terms: float32

    A row stays in L1 cache for its three passes: maximum, chunk norms and rounding.
    """
    for row in prange(len(matrix)):
        row_terms = quantize_row(matrix[row], max_magnitude, dither, other_dither, integers[row])
        scales[row], scaled_norms[row], dither_terms[row] = row_terms


@jit_function
def quantize_row(
    row: Array, max_magnitude: int, dither: Array, other_dither: Array, out: Array
) -> tuple[F32, F32, F32]:
    """Write one row of `QuantizedMatrix.integers` to `out`, and return its scale, scaled norm and dither term."""
    scale, scaled_norm = _compute_scale(row, F32(max_magnitude - 1))  # Dither and rounding add up to 1.
    return scale, scaled_norm, _round_row(row, scale, dither, other_dither, out)


@jit_function
def _compute_scale(row: Array, max_scaled_magnitude: F32) -> tuple[F32, F32]:
    """Return the largest scale that satisfies the magnitude and chunk norm limits, and the norm of the scaled row."""
    # Magnitudes sort like their bit patterns, and an integer maximum vectorizes.
    bits = row.view(np.int32)
    max_bits = np.int32(0)
    for i in range(len(bits)):
        max_bits = max(max_bits, np.int32(bits[i] & MAGNITUDE_MASK))
    scale = max_scaled_magnitude / max(np.int32(max_bits).view(F32), MIN_ROW_MAGNITUDE)

    max_chunk_squared_norm = F32(0)
    squared_norm = F32(0)
    for start in range(0, len(row), CHUNK_WIDTH):
        chunk = row[start : start + CHUNK_WIDTH]
        chunk_squared_norm = F32(0)
        for i in range(len(chunk)):
            chunk_squared_norm += (chunk[i] * scale) ** 2
        max_chunk_squared_norm = max(max_chunk_squared_norm, chunk_squared_norm)
        squared_norm += chunk_squared_norm
    reduction_factor = min(F32(1), MAX_SCALED_CHUNK_NORM / np.sqrt(max_chunk_squared_norm))
    return scale * reduction_factor, np.sqrt(squared_norm) * reduction_factor


@jit_function
def _round_row(row: Array, scale: F32, dither: Array, other_dither: Array, out: Array) -> F32:
    """Write `round(row * scale + dither)` to `out`, zero-padded, and return its dot product with `other_dither`."""
    dither_term = F32(0)
    for i in range(len(row)):
        rounded = np.rint(row[i] * scale + dither[i])
        out[i] = np.int32(rounded)
        dither_term += rounded * other_dither[i]
    for i in range(len(row), len(out)):
        out[i] = 0
    return dither_term
