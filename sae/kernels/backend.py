"""The interface that every kernel backend implements, and the choice of backend for a weight tensor.

A backend is a module (`reference`, `cpu`) or an object (those of `gpu`). The function of the same name in `reference`
documents the shapes and the formula of each operation.
"""

import os
import warnings
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from sae.codes import Codes
from sae.errors import UserError, summarize_error
from sae.kernels import reference
from sae.kernels.counters import ControllerParameters, StepCounters
from sae.kernels.normalization import BatchNormalizer, NormalizedBatch
from sae.kernels.optimizer import Adam, FactoredGradient, LearningRate, Optimizer
from sae.kernels.reconstruction import ReconstructionError, ReconstructionSums

MIN_COMPUTE_CAPABILITY = (8, 0)
"""Ampere, the first NVIDIA architecture with bfloat16 tensor cores."""


class SelectionBackend(Protocol):
    """The operations that selection rules use."""

    def select_threshold(self, x: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor) -> Codes:
        """Return the entries of `x @ weight.T + bias` that exceed their latent's threshold."""

    def select_topk(self, x: Tensor, weight: Tensor, bias: Tensor, k: int) -> Codes:
        """Return the `k` largest entries in each row of `x @ weight.T + bias`."""

    def select_pursuit_candidates(self, x: Tensor, weight: Tensor, k: int) -> Tensor:
        """Return the indices of up to `k` entries above 1 in each row of `x @ weight.T`, largest first."""

    def run_coordinate_descent(
        self, indices: Tensor, values: Tensor, weight: Tensor, residual: Tensor, threshold: Tensor
    ) -> None:
        """Refit the `values` of the latents `indices`, updating `values` and `residual` in place."""

    def sum_by_latent(self, codes: Codes) -> Tensor:
        """Return the sum of each latent's values, added in a deterministic order."""

    def check_or_assume(self, condition: Tensor) -> bool:
        """Return `bool(condition)`.

        A CUDA graph cannot branch on a device value. There this returns True, and a step in which `condition` was
        false is discarded and run again eagerly.
        """

    def get_active_indices(self, mask: Tensor) -> Tensor:
        """Return indices that include every position at which the vector `mask` is true.

        A CUDA graph needs static shapes, so the GPU training backend returns all positions.
        """

    def prefers_dense(self, codes: Codes, width: int) -> bool:
        """Return whether the dense matmuls of `reference` would be faster than this backend on `codes`."""


class InferenceBackend(SelectionBackend, Protocol):
    """Selection, decoding and evaluation."""

    def decode(self, codes: Codes, weight: Tensor, bias: Tensor) -> Tensor:
        """Return `codes @ weight + bias` (SpMM)."""

    def sampled_matmul(self, codes: Codes, source: Tensor, weight: Tensor) -> Tensor:
        """Return `source @ weight.T` at the entries of `codes` (SDDMM)."""

    def compute_reconstruction_sums(self, x: Tensor, x_hat: Tensor, centre: Tensor) -> ReconstructionSums:
        """Return the float64 sums over targets and reconstructions from which evaluation derives its metrics."""


class TrainingBackend(InferenceBackend, Protocol):
    """Selection, decoding, the backward pass and the optimizer step."""

    COMPUTE_DTYPE: torch.dtype | None
    """The dtype to which matmul operands are cast, or None if they keep the dtype of the parameters."""

    def normalize_batch(self, batch: Tensor, normalizer: BatchNormalizer, outlier_count: Tensor) -> NormalizedBatch:
        """Return the finite rows of `batch`, normalized and clipped. A CUDA graph assumes that all are finite."""

    def compute_residual(self, codes: Codes, weight: Tensor, bias: Tensor, target: Tensor) -> ReconstructionError:
        """Return `codes @ weight + bias - target`, its squared norms and their gradients."""

    def compute_weight_gradient(self, codes: Codes, source: Tensor) -> Tensor:
        """Return `codes.T @ source`, for an optimizer that needs the whole gradient."""

    def apply_factored_gradient(
        self, optimizer: Optimizer, gradient: FactoredGradient, lr: LearningRate, unit_norm: bool
    ) -> None:
        """Take one optimizer step on a weight matrix. With `unit_norm`, keep its rows at unit L2 norm."""

    def apply_dense_gradient(self, optimizer: Adam, gradient: Tensor, lr: LearningRate) -> None:
        """Take one optimizer step with a gradient that has the shape of the parameter."""

    def update_counters(self, counters: StepCounters, codes: Codes, squared_errors: Tensor) -> Tensor:
        """Add one batch to `counters`, and return each latent's number of nonzeros in it."""

    def update_controller(
        self, error: Tensor, integral: Tensor, firing_counts: Tensor, batch_size: int, parameters: ControllerParameters
    ) -> None:
        """Update the state of the sparsity controller in place."""


def get_inference_backend(weight: Tensor) -> InferenceBackend:
    """Return the fastest inference backend for the device and dtype of `weight`."""
    if weight.dtype != torch.float64 and uses_triton(weight.device):
        from sae.kernels import gpu

        return gpu.TritonInferenceBackend()
    return _get_cpu_or_reference_backend(weight)


def get_training_backend(weight: Tensor) -> TrainingBackend:
    """Return the fastest training backend for the device and dtype of `weight`."""
    if weight.dtype == torch.float32 and uses_triton(weight.device):
        from sae.kernels import gpu

        return gpu.TritonTrainingBackend(weight.device)
    return _get_cpu_or_reference_backend(weight)


def _get_cpu_or_reference_backend(weight: Tensor) -> TrainingBackend:
    if _are_fused_kernels_enabled() and weight.is_cpu and weight.dtype == torch.float32:
        from sae.kernels import cpu

        if cpu.is_available():
            return cpu
    return reference


def uses_triton(device: torch.device) -> bool:
    """Return whether the Triton kernels are both enabled and available on `device`."""
    return _are_fused_kernels_enabled() and is_triton_available(device)


def _are_fused_kernels_enabled() -> bool:
    """Return False under `SAE_KERNELS=reference`, and under `torch.compile`, which cannot trace the fused kernels."""
    if torch.compiler.is_compiling():
        return False
    choice = os.environ.get("SAE_KERNELS") or "fused"
    if choice not in ("fused", "reference"):
        raise UserError(f"SAE_KERNELS is {choice!r}.", "Set it to fused or reference, or unset it.")
    return choice == "fused"


@cache
def is_triton_available(device: torch.device) -> bool:
    """Return whether the Triton kernels can run on `device`. Warn once per CUDA device on which they cannot."""
    if device.type != "cuda":
        return False
    try:
        if torch.version.hip or torch.cuda.get_device_capability(device) < MIN_COMPUTE_CAPABILITY:
            raise RuntimeError("they require an NVIDIA GPU of the Ampere generation or later")
        import triton

        # This builds Triton's launcher, which fails without a C compiler.
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        warnings.warn(
            f"The fused GPU kernels cannot run on {device}: {summarize_error(error)}. "
            "Using plain PyTorch, which is slower.",
            stacklevel=1,
        )
        return False
    return True
