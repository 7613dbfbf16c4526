"""The result of one training step, and the metrics that are logged from it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sae.codes import Codes
from sae.data.normalizer import Normalizer
from sae.training.batch_metrics import compute_batch_metrics

METRIC_NAMES = (
    "loss",
    "squared_error",
    "penalty",
    "explained_variance",
    "explained_variance_per_dimension",
    "shrinkage",
    "shrinkage_centred",
    "l0",
    "dead_fraction",
    "coefficient",
)
"""The metrics of a "train" log record, in the order of `StepOutput.compute_metrics`."""


@dataclass(frozen=True)
class StepOutput:
    """The values that a step computed before it updated the weights. Loss terms are summed over the batch."""

    target: Tensor
    """[batch, d_out]. The normalized activations to reconstruct."""
    codes: Codes
    """[batch, latents]. All selected entries, including those whose activation is zero."""
    residuals: list[Tensor]
    """Each [batch, d_out]. `x_hat - target` for the main reconstruction, then for `Terms.also` and `Terms.frozen`."""
    coefficient: Tensor | float
    """The sparsity coefficient that the step used."""
    entry_penalties: Tensor | None
    """[nnz]. The sparsity penalty of each entry of `codes`, if the architecture has one."""
    auxk_loss: Tensor
    """The AuxK loss, multiplied by its weight."""
    squared_errors: Tensor
    """[batch]. The squared norm of each row of `residuals[0]`."""
    used_dense_backend: bool
    """Whether the step decoded and updated with dense matrix multiplications."""
    outlier_mask: Tensor | None = None
    """[batch], bool. The samples that the normalizer clipped."""

    @property
    def batch_size(self) -> int:
        return self.codes.row_count

    @property
    def penalty(self) -> Tensor:
        """The sparsity penalty, not multiplied by `coefficient`."""
        if self.entry_penalties is None:
            return self.target.new_zeros(())
        return self.codes.sum_valid(self.entry_penalties)

    def compute_loss(self) -> Tensor:
        """Return the training loss, averaged over the batch."""
        squared_error = sum(residual.square().sum() for residual in self.residuals)
        return (squared_error + self.coefficient * self.penalty + self.auxk_loss) / self.batch_size

    def compute_l0(self) -> Tensor:
        """Return the mean number of nonzero latents per sample."""
        return self.codes.sum_valid((self.codes.values != 0).float()) / self.batch_size

    def compute_metrics(self, dead_mask: Tensor, normalizer: Normalizer | None = None) -> Tensor:
        """Return the values of `METRIC_NAMES` as one tensor, so that one copy moves them to the host.

        Args:
            dead_mask: [latents], bool. The latents that are dead after this step.
            normalizer: The normalizer of the step, if it had one.
        """
        metrics = {
            "loss": self.compute_loss(),
            "squared_error": self.residuals[0].square().sum() / self.batch_size,
            "penalty": self.penalty / self.batch_size,
            **compute_batch_metrics(self.target, self.residuals[0], normalizer, self.outlier_mask),
            "l0": self.compute_l0(),
            "dead_fraction": dead_mask.float().mean(),
            "coefficient": torch.as_tensor(self.coefficient, device=self.target.device),
        }
        return torch.stack([metrics[name] for name in METRIC_NAMES])
