"""The CPU backend: Numba kernels for float32. After the encoder matmul, they touch only the active entries."""

from sae.kernels.cpu.batch_statistics import compute_reconstruction_sums, normalize_batch, update_counters
from sae.kernels.cpu.coordinate_descent import run_coordinate_descent, select_pursuit_candidates
from sae.kernels.cpu.fused_adam import apply_dense_gradient
from sae.kernels.cpu.jit import is_available
from sae.kernels.cpu.sparse_decode import compute_residual, compute_weight_gradient, decode, sampled_matmul
from sae.kernels.cpu.threshold_selection import prefers_dense, select_threshold
from sae.kernels.cpu.topk_selection import select_topk
from sae.kernels.cpu.weight_update import apply_factored_gradient
from sae.kernels.reference import (
    COMPUTE_DTYPE,
    check_or_assume,
    get_active_indices,
    sum_by_latent,
    update_controller,
)

__all__ = [
    "COMPUTE_DTYPE",
    "apply_dense_gradient",
    "apply_factored_gradient",
    "check_or_assume",
    "compute_reconstruction_sums",
    "compute_residual",
    "compute_weight_gradient",
    "decode",
    "get_active_indices",
    "is_available",
    "normalize_batch",
    "prefers_dense",
    "run_coordinate_descent",
    "sampled_matmul",
    "select_pursuit_candidates",
    "select_threshold",
    "select_topk",
    "sum_by_latent",
    "update_controller",
    "update_counters",
]
