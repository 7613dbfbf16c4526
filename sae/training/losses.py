"""Optional parts of the loss that any architecture can use: `--auxk` and `--robust`."""

import torch
from torch import Tensor

from sae.codes import Codes
from sae.models import SAE


def compute_auxk_loss(model: SAE, x: Tensor, target_residual: Tensor, dead_indices: Tensor, is_linear: bool) -> Tensor:
    """Return the AuxK loss (Gao et al., 2024), which trains dead latents to reconstruct what the live ones miss.

        z_dead = TopK(ReLU(x @ w_enc[dead].T + b_enc[dead]), k = d_out / 2)
        loss   = sum over the batch of |z_dead @ w_dec[dead] - target_residual|^2

    With so large a k, dense matrix multiplications are faster than the sparse kernels.

    Args:
        model: The SAE. Autograd differentiates the loss with respect to its parameters.
        x: [batch, d_in].
        target_residual: [batch, d_out], `target - x_hat`.
        dead_indices: [dead latents], int64.
        is_linear: Whether to use SAELens' variant, which omits the ReLU and multiplies the loss by `min(1, dead / k)`.
    """
    w_enc = model.shard.gather_rows(model.w_enc, dead_indices)
    activations = torch.addmm(model.b_enc[dead_indices], x, w_enc.T)
    k = max(1, model.out_width // 2)
    if not is_linear:
        activations = activations.relu()
    if len(dead_indices) > k:
        kth_largest = activations.detach().topk(k, sorted=False).values.amin(dim=1, keepdim=True)
        activations = activations * (activations >= kth_largest)
    w_dec = model.shard.gather_rows(model.w_dec, dead_indices)
    loss = (activations @ w_dec - target_residual).square().sum()
    return loss * min(1, len(dead_indices) / k) if is_linear else loss


def compute_cauchy_weights(codes: Codes, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights that turn the gradient of the squared error into that of a Cauchy loss.

    With `e` a sample's squared error and `m` the median of `e` over the batch:

        loss   = 2 m log(1 + e / m)
        weight = d loss / d e = 2 / (1 + e / m)

    The median sample has weight 1, and badly reconstructed samples have little influence.

    Args:
        codes: [batch, latents], with `nnz` entries.
        residual: [batch, d_out].

    Returns:
        sample_weights: [batch].
        entry_weights: [nnz]. For each entry of `codes`, the weight of its sample.
    """
    squared_errors = residual.square().sum(dim=1)
    median = squared_errors.sort().values[len(squared_errors) // 2]
    # The lower bound keeps the weights defined when most samples are reconstructed exactly.
    median = median.maximum(squared_errors.mean() / 100 + 1e-12)
    sample_weights = 2 / (1 + squared_errors / median)

    # Unlike `codes.rows`, a search also handles the padding entries of a CUDA graph.
    entry_indices = torch.arange(len(codes.indices), device=residual.device)
    sample_indices = torch.searchsorted(codes.offsets[1:-1], entry_indices, right=True)
    return sample_weights, sample_weights[sample_indices]
