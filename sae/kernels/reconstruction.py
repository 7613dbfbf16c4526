"""The results of a backend's `compute_residual`, for training, and `compute_reconstruction_sums`, for evaluation."""

from typing import NamedTuple

import torch
from torch import Tensor


class ReconstructionError(NamedTuple):
    """For `x_hat = codes @ w_dec + b_dec`, and the loss `sum(squared_errors) / batch`."""

    residual: Tensor
    """[batch, d_out]. `x_hat - target`."""
    squared_errors: Tensor
    """[batch]. The squared norm of each row of `residual`."""
    output_gradient: Tensor
    """[batch, d_out], in the type of `w_dec`. The gradient by `x_hat`, which is `2 / batch * residual`."""
    value_gradients: Tensor
    """[nnz]. The gradient by the value at (i, j), which is `output_gradient[i] @ w_dec[j]`."""

    @classmethod
    def from_residual(cls, residual: Tensor, products: Tensor, dtype: torch.dtype) -> "ReconstructionError":
        """Build the result from `residual` and `products`, which holds `residual[i] @ w_dec[j]` for each entry."""
        scale = 2 / max(1, len(residual))
        return cls(residual, torch.linalg.vecdot(residual, residual), (residual * scale).to(dtype), products * scale)


class ReconstructionSums(NamedTuple):
    """Sums over the targets `x` and their reconstructions `x_hat`, both [rows, d_out], in float64."""

    row_products: Tensor
    """[2, 3, rows]. `|x|^2`, `|x_hat|^2` and `x @ x_hat` of each row; then the same after subtracting a centre."""
    mean: Tensor
    """[d_out]. The mean of `x`."""
    squared_deviations: Tensor
    """[d_out]. The sum of `(x - mean)^2`."""
    squared_errors: Tensor
    """[d_out]. The sum of `(x - x_hat)^2`."""
