"""Least squares on a fixed sparsity pattern, by the conjugate gradient method."""

from collections.abc import Callable

import torch
from torch import Tensor

from sae.codes import Codes
from sae.kernels.backend import get_inference_backend

CONVERGENCE_TOLERANCE = 1e-10
"""On the squared residual norm, relative to its initial value. Further iterations would amplify rounding errors."""


def solve_conjugate_gradient(
    matvec: Callable[[Tensor], Tensor], rhs: Tensor, iterations: int, sum_fn: Callable[[Tensor], Tensor] = torch.sum
) -> Tensor:
    """Solve `matvec(solution) = rhs`, starting from zero.

    Args:
        matvec: A symmetric positive semidefinite linear map.
        rhs: The right-hand side.
        iterations: The number of iterations. There is no early exit; a converged system stops changing.
        sum_fn: The reduction used for dot products. To solve many independent systems at once, pass a function that
            gives each element the sum over the elements of its system.
    """
    solution = torch.zeros_like(rhs)
    residual = rhs
    direction = rhs
    squared_norm = sum_fn(residual * residual)
    converged_squared_norm = squared_norm * CONVERGENCE_TOLERANCE
    for _ in range(iterations):
        mapped_direction = matvec(direction)
        curvature = sum_fn(direction * mapped_direction)
        is_active = (squared_norm > converged_squared_norm) & (curvature > 0)
        step_size = torch.where(is_active, squared_norm / curvature, 0)
        solution = solution + step_size * direction
        residual = residual - step_size * mapped_direction

        previous_squared_norm = squared_norm
        squared_norm = sum_fn(residual * residual)
        direction = residual + torch.where(is_active, squared_norm / previous_squared_norm, 0) * direction
    return solution


def solve_normal_equations(
    rhs: Codes, weight: Tensor, iterations: int, multiply_fn: Callable[[Codes], Tensor] | None = None
) -> Codes:
    """Solve `(A @ A.T) z = b` for each row, where `A` holds the rows of `weight` that are active in that row.

    Args:
        rhs: `[rows, latents]`. Its indices select `A`, and its values are `b`.
        weight: `[latents, width]`.
        iterations: The number of conjugate gradient iterations.
        multiply_fn: Computes `(A @ A.T) z` for codes `z`, `[nnz]`, if `weight` is sharded or block-sparse.

    Returns:
        The solutions `z`, with the sparsity pattern of `rhs`.
    """
    backend = get_inference_backend(weight)
    row_indices = rhs.rows
    zero_bias = weight.new_zeros(weight.shape[1])
    ones_column = weight.new_ones(rhs.latents, 1)

    def multiply_by_gram_matrix(values: Tensor) -> Tensor:
        if multiply_fn is not None:
            return multiply_fn(rhs.with_values(values))
        decoded = backend.decode(rhs.with_values(values), weight, zero_bias)
        return backend.sampled_matmul(rhs, decoded, weight)

    def sum_within_rows(values: Tensor) -> Tensor:
        # Decoding with a column of ones is a row sum whose order is deterministic on every device.
        row_sums = backend.decode(rhs.with_values(values), ones_column, zero_bias[:1])
        return row_sums[:, 0].index_select(0, row_indices)

    return rhs.with_values(solve_conjugate_gradient(multiply_by_gram_matrix, rhs.values, iterations, sum_within_rows))
