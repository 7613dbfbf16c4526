"""Threshold selection with float32 results: a float16 matmul finds candidates, which are recomputed in float32."""

import torch
from torch import Tensor

from sae.codes import Codes
from sae.kernels.gpu.bitmask import unpack_mask
from sae.kernels.gpu.encoder import encode_to_candidate_mask
from sae.kernels.gpu.prefix_sum import consume_counts
from sae.kernels.gpu.sparse_decode import sampled_matmul


def compute_error_bound(width: int) -> float:
    """Return an upper bound on the error of the cosine of two float16 vectors of this width.

    Each operand is rounded by at most 2^-11, and a third term covers the float32 roundings in normalizing them. Each
    float32 addition adds up to 2^-23, because tensor cores truncate.
    """
    return 3 * 2**-11 + width * 2**-23


def select_threshold(x: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor) -> Codes:
    """Return the elements of `x @ weight.T + bias` that are NaN or exceed `threshold[latent]`."""
    unit_x, x_scale = _normalize_to_float16(x)
    unit_weight, weight_scale = _normalize_to_float16(weight)
    scaled_threshold = (threshold.float() - bias) * weight_scale
    margin = compute_error_bound(x.shape[1])
    row_counts = x.new_zeros(len(x), dtype=torch.int32)
    mask = encode_to_candidate_mask(unit_x, unit_weight, scaled_threshold, x_scale, margin, row_counts)
    candidates = unpack_mask(mask, consume_counts(row_counts), len(weight), torch.float32)
    values = (sampled_matmul(candidates, x, weight) + bias[candidates.indices]).to(bias.dtype)
    return candidates.with_values(values).filter(~(values <= threshold[candidates.indices]))


def _normalize_to_float16(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows scaled to unit norm, which float16 holds whatever their magnitude, and the scales.

    A row whose squares overflow float32 gets a NaN scale, which makes all of its elements candidates.
    """
    norm = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32)
    scale = torch.where(norm.isfinite(), 1 / norm.clamp_min(1e-15), torch.nan)
    unit_rows = rows.new_empty(rows.shape, dtype=torch.float16)
    torch.mul(rows, scale[:, None], out=unit_rows)
    return unit_rows, scale
