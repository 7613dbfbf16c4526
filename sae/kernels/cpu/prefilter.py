"""The int8 prefilter: a quantized encoder matmul that excludes most latents, so that few need a float32 dot product.

Let X and W be the quantized rows, with scales sx and sw and dithers dx and dw (see `quantization`). Then

    sx * sw * (x @ w) = X @ W - W @ dx - X @ dw + dx @ dw + error

The error has zero mean and a standard deviation of at most `sqrt((|sx * x|^2 + max |sw * w|^2 + width) / 12)`. With

    dither_term = W @ dx                                      one per latent
    shift = X @ dw - dx @ dw - ERROR_MARGIN_STDS * std        one per row

`X @ W - dither_term - shift` is an upper bound on `sx * sw * (x @ w)`, except with negligible probability.
"""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import torch
from numba.core.registry import cpu_target
from torch import Tensor
from torch.nn.functional import pad

from sae.kernels.cpu.avx_matmul import MAX_X_MAGNITUDE, TILE_ROWS
from sae.kernels.cpu.int8_kernels import GROUP_SIZE, Int8Kernel, run_avx_kernel, run_torch_kernel
from sae.kernels.cpu.quantization import QuantizedMatrix, get_dithers, quantize_rows
from sae.kernels.cpu.quantized_weights import get_quantized_weight

ERROR_MARGIN_STDS = 6.5
"""With this margin, an entry that lies exactly on its threshold is missed with probability below 1e-9."""

MIN_PREFILTER_ROWS = 12
"""Quantizing the weight costs as much as a float32 matmul with this many rows."""
MIN_PREFILTER_COST = 5e7
"""The multiply-adds that amortize the prefilter's fixed overhead of about half a millisecond."""
MIN_PREFILTER_WIDTH = 96
"""Narrower rows are mostly padding in int8, and their float32 matmul costs little more than the epilogue."""


@cache
def get_int8_kernel() -> Int8Kernel | None:
    """Return the int8 kernel that is faster than float32 on this processor, or None if there is none."""
    _, _, cpu_features = cpu_target.target_context.codegen().magic_tuple()
    # `torch._int_mm` uses oneDNN only with VNNI. Otherwise it is a plain loop.
    if "+avx512vnni" in cpu_features and torch.backends.mkldnn.is_available():
        return run_torch_kernel
    if "+avx2" in cpu_features:
        return run_avx_kernel
    return None


def is_prefilter_faster(row_count: int, width: int, latent_count: int) -> bool:
    """Return whether the prefilter is faster than a float32 matmul at this shape."""
    float32_cost = row_count * latent_count * width
    return row_count >= MIN_PREFILTER_ROWS and width >= MIN_PREFILTER_WIDTH and float32_cost >= MIN_PREFILTER_COST


def compute_candidate_mask(x: Tensor, weight: Tensor, threshold: Tensor, int8_kernel: Int8Kernel) -> Tensor:
    """Mark a superset of the entries of `x @ weight.T` that exceed their latent's threshold.

    Args:
        x: `[rows, width]`.
        weight: `[latents, width]`.
        threshold: `[latents]`.
        int8_kernel: The matmul implementation.

    Returns:
        A bit mask, `[rows, groups]`, int32. Bit `i` of word `g` is latent `g * GROUP_SIZE + i`.
    """
    latent_count = len(weight)
    quantized_weight = get_quantized_weight(weight)
    quantized_x, shifts = _quantize_input(x, quantized_weight)
    row_terms = torch.stack([quantized_x.scales, shifts], 1)
    latent_terms = torch.stack([quantized_weight.scales, quantized_weight.dither_terms])
    latent_terms[0, :latent_count] *= threshold

    group_count = len(quantized_weight.integers) // GROUP_SIZE
    mask = x.new_empty(len(quantized_x.integers), group_count, dtype=torch.int32)
    no_bounds = x.new_empty(0, 0, GROUP_SIZE, dtype=torch.int16)
    int8_kernel(quantized_x.integers, quantized_weight.integers, row_terms, latent_terms, mask, no_bounds)

    # Remove the padding latents and rows.
    last_group_size = latent_count % GROUP_SIZE
    if last_group_size > 0:
        mask[:, -1] &= (1 << last_group_size) - 1
    return mask[: len(x)]


def compute_upper_bounds(
    x_chunks: Sequence[Tensor], weight: Tensor, bias: Tensor, int8_kernel: Int8Kernel
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield upper bounds on `x @ weight.T + bias` for each chunk, as short sort keys (see `sort_keys`).

    Args:
        x_chunks: Each `[rows, width]`, and none longer than the first.
        weight: `[latents, width]`. It is quantized once for all chunks.
        bias: `[latents]`.
        int8_kernel: The matmul implementation.

    Yields:
        group_maxima: `[padded rows, groups]`, int32. The largest bound of each group.
        bounds: `[groups, padded rows, GROUP_SIZE]`, int16. The next chunk overwrites this tensor.
    """
    latent_count = len(weight)
    quantized_weight = get_quantized_weight(weight)
    group_count = len(quantized_weight.integers) // GROUP_SIZE
    padding = (0, -latent_count % GROUP_SIZE)
    inverse_scales = pad(1 / quantized_weight.scales[:latent_count], padding)
    padded_bias = pad(bias, padding, value=-np.inf)
    latent_terms = torch.stack([inverse_scales, quantized_weight.dither_terms, padded_bias])

    bounds_buffer = None
    for x in x_chunks:
        quantized_x, shifts = _quantize_input(x, quantized_weight)
        row_terms = torch.stack([1 / quantized_x.scales, shifts], 1)
        padded_row_count = len(quantized_x.integers)
        bound_count = group_count * padded_row_count * GROUP_SIZE
        if bounds_buffer is None:
            bounds_buffer = x.new_empty(bound_count, dtype=torch.int16)
        bounds = bounds_buffer[:bound_count].view(group_count, padded_row_count, GROUP_SIZE)
        group_maxima = x.new_empty(padded_row_count, group_count, dtype=torch.int32)
        int8_kernel(quantized_x.integers, quantized_weight.integers, row_terms, latent_terms, group_maxima, bounds)
        yield group_maxima, bounds


def _quantize_input(x: Tensor, quantized_weight: QuantizedMatrix) -> tuple[QuantizedMatrix, Tensor]:
    """Return quantized `x`, and the `shift` of each padded row as the module docstring defines it."""
    width = x.shape[1]
    x_dither, weight_dither = get_dithers(width)
    quantized_x = quantize_rows(x, MAX_X_MAGNITUDE, TILE_ROWS, x_dither, weight_dither)
    # A non-finite latent must not widen the margin of the others.
    max_weight_norm = quantized_weight.scaled_norms.nan_to_num(nan=0, posinf=0).max()
    # An error that is uniform on [-1/2, 1/2] has variance 1/12.
    error_std = ((quantized_x.scaled_norms**2 + max_weight_norm**2 + width) / 12).sqrt()
    shifts = quantized_x.dither_terms - x_dither.dot(weight_dither) - ERROR_MARGIN_STDS * error_std
    return quantized_x, shifts
