"""The optimizers of one parameter, with their state laid out for the fused kernels.

`step` is the update in plain PyTorch. The backends' `apply_factored_gradient` fuses the same update with the
computation of the weight gradient.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sae.codes import Codes

DEFAULT_BETAS = (0.9, 0.999)
EPSILON = 1e-8

LearningRate = float | Tensor
"""In a CUDA graph this must be a tensor, or every replay would use the value at capture time."""


class FactoredGradient(NamedTuple):
    """The gradient of a `[latents, width]` weight, as factors that a fused kernel multiplies one row at a time.

    gradient = dense + sum(codes.with_values(values).T @ source for values, source in factors)
    """

    codes: Codes
    """The sparsity pattern that all factors share. Its own values are not used."""
    factors: Sequence[tuple[Tensor, Tensor]]
    """Pairs of `values`, `[nnz]`, and `source`, `[rows, width]`."""
    dense: Tensor | None = None
    """`[latents, width]`. The gradient of any loss term that uses the weight directly."""


class Optimizer(ABC):
    """The state of one parameter. Each row has its own step count, so a reset row restarts its bias correction.

    Args:
        parameter: The tensor to update in place. Each element of a vector counts as a row.
        compute_dtype: If set, a copy of the weight is kept in this dtype for matmuls.
        betas: The decay rates of the first and the second moment.
    """

    exp_avg_sq: Tensor
    """The second moment, in the dtype of the weight."""

    def __init__(self, parameter: Tensor, compute_dtype: torch.dtype | None, betas: Sequence[float]) -> None:
        self.weight = torch.atleast_1d(parameter.detach())
        self.low_precision_weight = None if compute_dtype is None else self.weight.to(compute_dtype)
        self.step_counts = self.weight.new_zeros(len(self.weight))
        self.beta1, self.beta2 = betas

    @property
    def compute_weight(self) -> Tensor:
        """The tensor that matmuls read: the low-precision copy if there is one, otherwise the weight."""
        return self.weight if self.low_precision_weight is None else self.low_precision_weight

    @abstractmethod
    def step(self, gradient: Tensor, lr: LearningRate) -> Tensor | None:
        """Update the state and the weight. The low-precision copy is not refreshed.

        Returns:
            Whether each row of the weight may have changed: `[rows]`, bool, or None if all may have.
        """

    @abstractmethod
    def apply_row_gradient(self, row_indices: Tensor, gradient: Tensor, step_count: int, lr: LearningRate) -> None:
        """Apply an extra gradient to some unit-norm rows, between two steps.

        Args:
            row_indices: `[n]`, without duplicates.
            gradient: `[n, width]`, orthogonal to those rows. A row of zeros has no effect.
            step_count: The number of steps that this gradient represents.
            lr: The current learning rate.
        """

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]:
        """Return the state tensors, not copies. The keys are part of the checkpoint format."""

    def refresh_low_precision_copy(self, row_indices: Tensor | slice = slice(None)) -> None:
        """Copy rows of the weight into the low-precision copy. Call this after modifying the weight directly."""
        if self.low_precision_weight is not None:
            self.low_precision_weight[row_indices] = self.weight[row_indices].to(self.low_precision_weight.dtype)

    def reset_rows(self, row_indices: Tensor) -> None:
        """Zero the moments and step counts of the given rows, after their weights have been reinitialized."""
        for tensor in self.state_dict().values():
            tensor[row_indices] = 0
        self.refresh_low_precision_copy(row_indices)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copy `state` in place and refresh the low-precision copy. Load the parameter itself first."""
        for key, tensor in self.state_dict().items():
            tensor.copy_(state[key])
        self.refresh_low_precision_copy()

    def _compute_bias_correction2(self, step_counts: Tensor) -> Tensor:
        """Return `sqrt(1 - beta2^t)` for the step counts `t`."""
        return (1 - self.beta2**step_counts).sqrt()


class Adam(Optimizer):
    """Adam, with two moments per element.

    The first moment is stored in `compute_dtype`. It decays by 10% per step, so its rounding errors do not accumulate.
    Those of the weight and of the second moment would, so these keep the dtype of `parameter`.

    Args:
        lr_scale: A factor on the learning rate of a parameter that has a dense gradient.
    """

    def __init__(
        self,
        parameter: Tensor,
        compute_dtype: torch.dtype | None = None,
        betas: Sequence[float] = DEFAULT_BETAS,
        lr_scale: float = 1.0,
    ) -> None:
        super().__init__(parameter, compute_dtype, betas)
        self.lr_scale = lr_scale
        self.exp_avg = torch.zeros_like(self.weight, dtype=compute_dtype)
        self.exp_avg_sq = torch.zeros_like(self.weight)

    def step(self, gradient: Tensor, lr: LearningRate) -> None:
        """Update the moments and the weight. With `t` the row's incremented step count and `c = sqrt(1 - beta2^t)`:

        exp_avg = beta1 * exp_avg + (1 - beta1) * gradient
        exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * gradient^2
        weight -= lr * c / (1 - beta1^t) * exp_avg / (sqrt(exp_avg_sq) + EPSILON * c)
        """
        self.step_counts += 1
        step_counts = self.step_counts.view((-1,) + (1,) * (gradient.ndim - 1))
        bias_correction2 = self._compute_bias_correction2(step_counts)
        step_size = self.lr_scale * lr * bias_correction2 / (1 - self.beta1**step_counts)

        self.exp_avg.lerp_(gradient.to(self.exp_avg.dtype), 1 - self.beta1)
        self.exp_avg_sq.mul_(self.beta2).addcmul_(gradient, gradient, value=1 - self.beta2)
        denominator = self.exp_avg_sq.sqrt().add_(EPSILON * bias_correction2).div_(step_size)
        self.weight.addcdiv_(self.exp_avg, denominator, value=-1)

    def apply_row_gradient(self, row_indices: Tensor, gradient: Tensor, step_count: int, lr: LearningRate) -> None:
        """Add the gradient to the moments, ignoring their decay. The following steps move the weight."""
        self.exp_avg.index_add_(0, row_indices, gradient.to(self.exp_avg.dtype), alpha=step_count * (1 - self.beta1))
        self.exp_avg_sq.index_add_(0, row_indices, gradient.square(), alpha=step_count * (1 - self.beta2))

    def state_dict(self) -> dict[str, Tensor]:
        return {"mean": self.exp_avg, "square": self.exp_avg_sq, "steps": self.step_counts}


class RowwiseRMSprop(Optimizer):
    """Bias-corrected RMSprop for a `[rows, width]` matrix, with one second moment per row and no momentum.

    A row whose gradient is zero does not move, so a kernel need not read or write its weights. Its second moment still
    decays and its step count still advances, as in Adam: a latent that fires in a fraction `p` of the steps then takes
    steps `1 / sqrt(p)` times as large. `beta1` is unused.
    """

    def __init__(
        self, parameter: Tensor, compute_dtype: torch.dtype | None = None, betas: Sequence[float] = DEFAULT_BETAS
    ) -> None:
        super().__init__(parameter, compute_dtype, betas)
        self.exp_avg_sq = torch.zeros_like(self.step_counts)

    def step(self, gradient: Tensor, lr: LearningRate) -> Tensor:
        """Update the second moment and the weight. With `t` the row's incremented step count, for each row:

        c = sqrt(1 - beta2^t)
        exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * mean(gradient^2)
        weight -= lr * c / (sqrt(exp_avg_sq) + EPSILON * c) * gradient
        """
        mean_squares = _compute_mean_squares(gradient)
        self.step_counts += 1
        self.exp_avg_sq.mul_(self.beta2).add_(mean_squares, alpha=1 - self.beta2)
        step_sizes = self._compute_step_sizes(slice(None), lr)
        self.weight.addcmul_(gradient, step_sizes[:, None], value=-1)
        return mean_squares != 0

    def apply_row_gradient(self, row_indices: Tensor, gradient: Tensor, step_count: int, lr: LearningRate) -> None:
        """Add the gradient to the second moment, move the rows by `step_count` steps, and renormalize them."""
        mean_squares = _compute_mean_squares(gradient)
        self.exp_avg_sq.index_add_(0, row_indices, mean_squares, alpha=step_count * (1 - self.beta2))
        step_sizes = self._compute_step_sizes(row_indices, lr)
        rows = self.weight[row_indices].addcmul_(gradient, step_sizes[:, None], value=-step_count)
        normalize_rows_(rows, mean_squares != 0)
        self.weight[row_indices] = rows
        self.refresh_low_precision_copy(row_indices)

    def state_dict(self) -> dict[str, Tensor]:
        return {"row_square": self.exp_avg_sq, "steps": self.step_counts}

    def _compute_step_sizes(self, row_indices: Tensor | slice, lr: LearningRate) -> Tensor:
        # A row that has just been reset has a step count of 0, which would give 0 / 0.
        bias_correction2 = self._compute_bias_correction2(self.step_counts[row_indices].clamp_min(1))
        return lr * bias_correction2 / (self.exp_avg_sq[row_indices].sqrt() + EPSILON * bias_correction2)


def normalize_rows_(weight: Tensor, row_mask: Tensor | None) -> None:
    """Rescale in place, to unit L2 norm, the rows of `weight` for which `row_mask` is true, or all if it is None."""
    norms = weight.norm(dim=1)
    if row_mask is not None:
        norms.masked_fill_(~row_mask, 1)
    weight /= norms[:, None]


def _compute_mean_squares(gradient: Tensor) -> Tensor:
    """Return `mean(gradient^2)` of each row, without a temporary of the size of `gradient`."""
    return gradient.norm(dim=1).square() / gradient.shape[1]
