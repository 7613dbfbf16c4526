"""Importance sampling of the sparse inputs of toy models."""

import torch
from torch import Tensor

from sae.data.synthetic.toy_model import compute_sparse_inputs


class ImportanceSampler:
    """Samples inputs in which rare features are oversampled, with weights that keep weighted means unbiased.

    At high sparsity most inputs would be all zero. Each of m features is therefore active with probability at least
    1 / m, and a row's weight is its true probability divided by its sampling probability.

    Args:
        sparsity: [..., features], the true probability that each feature is zero.
    """

    def __init__(self, sparsity: Tensor, generator: torch.Generator) -> None:
        self.generator = generator
        self.feature_count = sparsity.shape[-1]
        sparsity = sparsity[..., None, :]
        self.sampling_sparsity = sparsity.clamp_max(1 - 1 / max(2, self.feature_count))
        inactive_log_ratio = (sparsity / self.sampling_sparsity).nan_to_num(1).log()
        active_log_ratio = ((1 - sparsity) / (1 - self.sampling_sparsity)).log()
        # A row's log weight is that of the all-zero row, plus one increment for each active feature.
        self.zero_row_log_weight = inactive_log_ratio.sum(-1, keepdim=True)
        self.log_weight_increments = (active_log_ratio - inactive_log_ratio).mT

    def sample_batch(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return inputs, [..., batch_size, features], and their weights, [..., batch_size, 1]."""
        uniform = torch.rand(batch_size, self.feature_count, generator=self.generator, device=self.generator.device)
        x = compute_sparse_inputs(uniform, self.sampling_sparsity)
        log_weights = x.sign() @ self.log_weight_increments + self.zero_row_log_weight
        return x, log_weights.exp()
