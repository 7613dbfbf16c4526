"""Differentiable encoding and decoding for inference: fused kernels forward, explicit gradients backward.

Training does not use these functions. Their backward passes require an unsharded weight.
"""

from typing import Any

import torch
from torch import Tensor

from sae.codes import Codes
from sae.kernels import reference
from sae.kernels.backend import get_inference_backend
from sae.kernels.latent_shard import UNSHARDED, LatentShard
from sae.kernels.least_squares import solve_normal_equations
from sae.kernels.selection_rules import PursuitRule, SelectionRule

PURSUIT_BACKWARD_ITERATIONS = 32
"""Conjugate gradient iterations in the backward pass of pursuit."""


def sparse_encode(
    x: Tensor, weight: Tensor, bias: Tensor, rule: SelectionRule, shard: LatentShard = UNSHARDED
) -> Codes:
    """Return the pre-activations that `rule` selects. Gradients flow through their values, not through the selection.

    Args:
        x: `[rows, width]`.
        weight: `[latents, width]`, or this rank's rows of it.
        bias: `[latents]`.
        rule: The selection rule.
        shard: The latents that this rank holds.
    """
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        codes = shard.select(rule, get_inference_backend(weight), x, weight, bias)
    if not torch.is_grad_enabled():
        return codes
    if isinstance(rule, PursuitRule):
        return codes.with_values(_PursuitFunction.apply(codes, x - rule.origin, weight))
    return codes.with_values(_SparseEncodeFunction.apply(codes, x, weight, bias))


def sparse_decode(codes: Codes, weight: Tensor, bias: Tensor, shard: LatentShard = UNSHARDED) -> Tensor:
    """Return `codes @ weight + bias`, `[rows, width]`, differentiable in `codes.values`, `weight` and `bias`."""
    with torch.autocast(weight.device.type, enabled=False):
        return _SparseDecodeFunction.apply(codes, codes.values, weight, bias, shard)


class _SparseEncodeFunction(torch.autograd.Function):
    """Attaches the gradient of `x @ weight.T + bias` to values that a kernel has already computed.

    With G the sparse gradient of the values: grad_x = G @ weight, grad_weight = G.T @ x, grad_bias = G.sum(0).
    """

    @staticmethod
    def forward(ctx: Any, codes: Codes, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.codes = codes
        ctx.save_for_backward(x, weight)
        return codes.values.clone()

    @staticmethod
    def backward(ctx: Any, grad_values: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        _, needs_grad_x, needs_grad_weight, needs_grad_bias = ctx.needs_input_grad
        grad_codes = ctx.codes.with_values(grad_values.to(weight.dtype))
        grad_x = sparse_decode(grad_codes, weight, weight.new_zeros(weight.shape[1])) if needs_grad_x else None
        grad_weight = reference.compute_weight_gradient(grad_codes, x) if needs_grad_weight else None
        grad_bias = grad_codes.sum_by_latent() if needs_grad_bias else None
        return None, grad_x, grad_weight, grad_bias


class _PursuitFunction(torch.autograd.Function):
    """Attaches to pursuit's values the gradient of the least-squares solution to which they converge.

    For one row, let A hold the active rows of `weight`, so that the values are z = (A A^T)^-1 A x. With g the gradient
    of z, and u = (A A^T)^-1 g:

        grad_x = A^T u
        grad_A = outer(u, x - A^T z) - outer(z, grad_x)
    """

    @staticmethod
    def forward(ctx: Any, codes: Codes, x: Tensor, weight: Tensor) -> Tensor:
        ctx.codes = codes
        ctx.save_for_backward(x, weight)
        return codes.values.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_values: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        _, _, needs_grad_weight = ctx.needs_input_grad

        # The solver's squared norms overflow in 16 bits.
        solver_dtype = torch.promote_types(weight.dtype, torch.float32)
        x = x.to(solver_dtype)
        weight = weight.to(solver_dtype)
        codes = ctx.codes.with_values(ctx.codes.values.to(solver_dtype))
        grad_codes = codes.with_values(grad_values.to(solver_dtype))

        adjoint = solve_normal_equations(grad_codes, weight, PURSUIT_BACKWARD_ITERATIONS)
        zero_bias = weight.new_zeros(weight.shape[1])
        grad_x = sparse_decode(adjoint, weight, zero_bias)
        if not needs_grad_weight:
            return None, grad_x, None
        residual = x - sparse_decode(codes, weight, zero_bias)
        grad_weight = reference.compute_weight_gradient(adjoint, residual)
        grad_weight -= reference.compute_weight_gradient(codes, grad_x)
        return None, grad_x, grad_weight


class _SparseDecodeFunction(torch.autograd.Function):
    """`codes @ weight + bias`. `values` is `codes.values`, passed separately so that autograd tracks it.

    With G the gradient of the output: grad_values = G @ weight.T at the entries of `codes`,
    grad_weight = codes.T @ G, grad_bias = G.sum(0).
    """

    @staticmethod
    def forward(ctx: Any, codes: Codes, values: Tensor, weight: Tensor, bias: Tensor, shard: LatentShard) -> Tensor:
        ctx.codes = codes
        ctx.save_for_backward(values, weight)
        backend = get_inference_backend(weight)
        if backend.prefers_dense(codes, weight.shape[1]):
            backend = reference
        return shard.wrap_backend(backend).decode(codes, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        values, weight = ctx.saved_tensors
        _, needs_grad_values, needs_grad_weight, needs_grad_bias, _ = ctx.needs_input_grad
        codes = ctx.codes.with_values(values)
        grad_output = grad_output.to(weight.dtype)
        grad_values = reference.sampled_matmul(codes, grad_output, weight) if needs_grad_values else None
        grad_weight = reference.compute_weight_gradient(codes, grad_output) if needs_grad_weight else None
        grad_bias = grad_output.sum(0) if needs_grad_bias else None
        return None, grad_values, grad_weight, grad_bias, None
