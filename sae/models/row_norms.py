"""Per-row input normalization, which some SAEs from other frameworks apply before the encoder."""

from typing import NamedTuple

import torch
from torch import Tensor

ROW_NORMS = ("layer", "length")
"""The valid values of `SAE.row_norm`, as SAE files store them."""
LAYER_NORM_EPSILON = 1e-5


class NormalizedRows(NamedTuple):
    """The encoder's input, and the affine map `x_hat * scale + shift` that restores the units of the output."""

    rows: Tensor
    """[..., d_in]."""
    scale: Tensor
    """[..., 1]."""
    shift: Tensor
    """[..., 1]."""


def normalize_rows(row_norm: str, x: Tensor) -> NormalizedRows:
    """Normalize each row of `x`, [..., d_in].

    Args:
        row_norm: "layer" for `(x - mean) / (std + epsilon)`, or "length" for `x * sqrt(d_in) / ||x||`.
    """
    if row_norm == "layer":
        mean = x.mean(-1, keepdim=True)
        std = x.std(-1, keepdim=True)
        return NormalizedRows((x - mean) / (std + LAYER_NORM_EPSILON), scale=std, shift=mean)
    scale = x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5
    scale = scale.where(scale > 0, 1)
    return NormalizedRows(x / scale, scale=scale, shift=torch.zeros_like(scale))
