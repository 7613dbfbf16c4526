"""`--unshrink`: a least-squares correction, after training, of the shrinkage that an L1 penalty causes.

The activations of latent `j` are multiplied by `1 + g_j`, and the decoder bias is shifted by `b`. With `z` the
activations, `d_j` the decoder rows and `e_i = target_i - x_hat_i`, the correction minimizes

    sum_i |e_i - sum_j g_j z_ij d_j - b|^2 + ridge * sum_j (g_j - g_common)^2

over `n` calibration samples. The optimal `b` is `mean(e) - sum_j g_j mean(z_j) d_j`. Substituting it gives

    A_jk  = (sum_i z_ij z_ik - n mean(z_j) mean(z_k)) (d_j @ d_k)
    rhs_j = sum_i z_ij (d_j @ e_i) - n mean(z_j) (d_j @ mean(e))
    (A + ridge I) (g - g_common) = rhs - g_common A 1

where `g_common = sum(rhs) / sum(A)` is the best single value for all latents. Conjugate gradients solve this system
without forming `A`. The correction changes neither the decoder directions nor which latents fire.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sae.codes import Codes
from sae.kernels.backend import get_inference_backend
from sae.kernels.least_squares import solve_conjugate_gradient
from sae.models import SAE

MIN_CALIBRATION_SAMPLES = 2**10
"""With fewer samples, the correction is skipped."""
MAX_CALIBRATION_SAMPLES = 2**14
CALIBRATION_BATCH_SIZE = 4096
CONJUGATE_GRADIENT_ITERATIONS = 12
PRIOR_FIRINGS = 2
"""The ridge equals this many firings of average strength, so a rare latent stays close to `g_common`."""
MIN_SCALE = 0.1
"""A scale of zero or less would change which latents fire."""


def get_calibration_size(total_samples: int) -> int:
    """Return how many of a run's last samples to fit on. Each costs several training samples' time."""
    return min(MAX_CALIBRATION_SAMPLES, max(2 * MIN_CALIBRATION_SAMPLES, total_samples // 16))


@torch.no_grad()
def correct_shrinkage(model: SAE, batches: Sequence[Tensor]) -> None:
    """Fit the correction, and fold it into `w_enc`, `b_enc` and `b_dec`.

    Args:
        model: An SAE whose activation function is positively homogeneous, as ReLU is.
        batches: Normalized calibration samples, each [batch, columns].
    """
    system = NormalEquations(model, batches)
    if not system.squared_activation_sums.any():
        return
    scales = _solve_scales(system)
    model.b_dec.add_(system.mean_error - (system.mean_activations * (scales - 1)) @ system.w_dec)
    model.w_enc.mul_(scales[:, None])
    model.b_enc.mul_(scales)


class NormalEquations:
    """The vector `rhs` and the matrix `A` of the module docstring. `A` is represented by the sparse activations."""

    def __init__(self, model: SAE, batches: Sequence[Tensor]) -> None:
        self.w_dec = model.w_dec.detach()
        self.sample_count = sum(len(batch) for batch in batches)
        self.batch_codes: list[Codes] = []
        self.rhs = self.w_dec.new_zeros(model.latents)
        self.mean_error = self.w_dec.new_zeros(model.out_width)
        self.mean_activations = self.w_dec.new_zeros(model.latents)
        self.squared_activation_sums = self.w_dec.new_zeros(model.latents)
        self._backend = get_inference_backend(self.w_dec)

        for batch in batches:
            x, target = model.layout.split(batch)
            codes, x_hat = model.run(x)
            error = target - x_hat
            self.batch_codes.append(codes)
            self.rhs += self._project_onto_latents(codes, error)
            self.mean_error += error.sum(dim=0) / self.sample_count
            self.mean_activations += self._backend.sum_by_latent(codes) / self.sample_count
            self.squared_activation_sums += self._backend.sum_by_latent(codes.with_values(codes.values.square()))
        self.rhs -= self.sample_count * self.mean_activations * (self.w_dec @ self.mean_error)

    def multiply(self, vector: Tensor) -> Tensor:
        """Return `A @ vector`, [latents]."""
        zero_bias = torch.zeros_like(self.mean_error)
        mean_output = (self.mean_activations * vector) @ self.w_dec
        product = -self.sample_count * self.mean_activations * (self.w_dec @ mean_output)
        for codes in self.batch_codes:
            scaled_codes = codes.with_values(codes.values * codes.lookup(vector))
            product += self._project_onto_latents(codes, self._backend.decode(scaled_codes, self.w_dec, zero_bias))
        return product

    def _project_onto_latents(self, codes: Codes, vectors: Tensor) -> Tensor:
        """Return `sum_i z_ij (d_j @ vectors[i])` for each latent `j`. `vectors` is [batch, d_out]."""
        projections = self._backend.sampled_matmul(codes, vectors, self.w_dec)
        return self._backend.sum_by_latent(codes.with_values(codes.values * projections))


def _solve_scales(system: NormalEquations) -> Tensor:
    """Return the scales `1 + g`, [latents]."""
    row_sums = system.multiply(torch.ones_like(system.rhs))
    common_gain = (system.rhs.sum() / row_sums.sum()).nan_to_num(nan=0, posinf=0, neginf=0)
    firing_count = sum(len(codes.values) for codes in system.batch_codes)
    ridge = PRIOR_FIRINGS * system.squared_activation_sums.sum() / firing_count

    # Scaling both sides by this Jacobi preconditioner gives the matrix a diagonal close to 1.
    preconditioner = (system.squared_activation_sums + ridge).rsqrt()

    def multiply_preconditioned(vector: Tensor) -> Tensor:
        return preconditioner * (system.multiply(preconditioner * vector) + ridge * preconditioner * vector)

    rhs = preconditioner * (system.rhs - common_gain * row_sums)
    solution = solve_conjugate_gradient(multiply_preconditioned, rhs, CONJUGATE_GRADIENT_ITERATIONS)
    return (1 + common_gain + preconditioner * solution).clamp_min(MIN_SCALE)
