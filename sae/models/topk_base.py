"""The base class of TopK and BatchTopK, which keep a fixed number of the largest pre-activations."""

from typing import Any

import torch
from torch import Tensor

from sae.models.base import SAE

THRESHOLD_EMA_RATE = 0.1
"""The weight of the latest batch in the exponential moving average `threshold`."""


class TopKBase(SAE, name=None):
    """Holds `threshold`, a scalar moving average of the smallest pre-activation that is kept."""

    OPTIONS = {"l0": 40, "auxk": 0.0}
    IN_ACTIVATION_UNITS = ("threshold",)
    INITIAL_THRESHOLD_FRACTION = 0.35
    """The initial threshold, as a fraction of the mean of `scores` in `start`. `b_enc` supplies the remainder."""
    threshold: Tensor

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.register_buffer("threshold", torch.zeros(()))

    def floor(self) -> Tensor:
        return self.threshold.expand(self.latents)

    def start(self, latents: Tensor | slice, scores: Tensor) -> None:
        is_start_of_run = isinstance(latents, slice)
        if is_start_of_run:
            self.threshold.copy_(self.INITIAL_THRESHOLD_FRACTION * scores.mean().clamp_min(0))
        super().start(latents, scores)
