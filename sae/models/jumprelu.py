"""JumpReLU (Rajamanoharan et al., 2024): a learned threshold per latent, and a penalty on L0.

    z    = pre * H(pre - threshold)               H is the Heaviside step function
    loss = ||x_hat - target||^2 + coefficient * sum_i H(pre_i - threshold_i)

The backward pass uses a straight-through estimator: `H'(u) = 1 / bandwidth` for `|u| < bandwidth / 2`, and 0 elsewhere.
With `estimator="threshold"` (DeepMind) that gradient reaches only `threshold`. With `estimator="full"` (Anthropic) it
also reaches the encoder.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sae.codes import Codes
from sae.kernels.selection_rules import Above, SelectionRule
from sae.models.base import SAE
from sae.models.terms import Terms

INITIAL_THRESHOLD_FRACTION = 0.3
"""The initial threshold, as a fraction of the mean of `scores` in `start`. `b_enc` supplies the remainder."""


class JumpReLU(SAE, name="jumprelu"):
    OPTIONS = {"estimator": "full", "bandwidth": 0.7, "auxk": 0.0}
    IN_ACTIVATION_UNITS = ("threshold",)
    START_COEFFICIENT = 1.0
    bandwidth_factors: Tensor | None = None
    """[latents]. In training with `--free-norms`, the decoder norms that are folded into the pre-activations."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.threshold = nn.Parameter(torch.zeros(self.latents))

    def floor(self) -> Tensor:
        return self.threshold.detach()

    def training_rule(self) -> SelectionRule:
        # Entries up to half a bandwidth below the threshold are inactive, but have a gradient.
        return Above((self.floor() - self._compute_bandwidths() / 2).relu())

    def terms(self, selected: Codes) -> Terms:
        bandwidth = self._compute_bandwidths()
        if isinstance(bandwidth, Tensor):
            bandwidth = selected.lookup(bandwidth)
        pre_activations = selected.values
        threshold = selected.lookup(self.threshold)
        step_input = pre_activations if self.options["estimator"] == "full" else pre_activations.detach()
        margin = step_input - threshold
        active_mask = margin > 0

        # `training_rule` has already excluded the entries below the estimator's window.
        step_derivative = (margin < bandwidth / 2) / bandwidth
        # Its value is 0, and its derivative with respect to `margin` is `step_derivative`.
        straight_through = (margin - margin.detach()) * step_derivative
        values = pre_activations * active_mask + threshold.detach() * straight_through
        return Terms(values, penalty=active_mask + straight_through)

    def start(self, latents: Tensor | slice, scores: Tensor) -> None:
        is_start_of_run = isinstance(latents, slice)
        threshold = INITIAL_THRESHOLD_FRACTION * scores.mean() if is_start_of_run else self.threshold.median()
        self.threshold[latents] = threshold.clamp_min(0)
        super().start(latents, scores)

    def constrain(self) -> None:
        self.threshold.clamp_(min=0)

    def _compute_bandwidths(self) -> Tensor | float:
        """Return the bandwidth of each latent, [latents], or the one that all latents share."""
        bandwidth: float = self.options["bandwidth"]
        return bandwidth if self.bandwidth_factors is None else bandwidth * self.bandwidth_factors
