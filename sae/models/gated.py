"""Gated (Rajamanoharan et al., 2024): a gate decides which latents fire, and a second path gives their magnitudes.

    magnitude = exp(r_mag) * (pre - b_enc) + b_mag
    z         = relu(magnitude) * [pre > 0]
    loss      = ||x_hat - target||^2 + coefficient * sum_i relu(pre_i) + ||frozen_decode(relu(pre)) - target||^2

`pre` is the gate's pre-activation, and `b_enc` is its bias. The penalty applies only to the gate, so it does not
shrink `z`. The last term trains the gate to reconstruct the target, and gives the decoder no gradient.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sae.codes import Codes
from sae.models.base import SAE, elementwise
from sae.models.terms import Terms


class Gated(SAE, name="gated"):
    IN_ACTIVATION_UNITS = ("b_mag",)

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.r_mag = nn.Parameter(torch.zeros(self.latents))
        self.b_mag = nn.Parameter(torch.zeros(self.latents))

    @elementwise
    def activate(self, selected: Codes) -> Codes:
        # Rearranged as gain * pre + offset, so that each entry needs only two lookups.
        gain = self.r_mag.exp()
        scaled_gate = selected.values * selected.lookup(gain)
        offset = self.b_mag - gain * self.b_enc
        magnitude = scaled_gate + selected.lookup(offset)
        return selected.with_values(magnitude.relu())

    def terms(self, selected: Codes) -> Terms:
        gate = selected.values
        return Terms(self.activate(selected).values, penalty=gate, frozen=[gate])

    def start(self, latents: Tensor | slice, scores: Tensor) -> None:
        super().start(latents, scores)
        self.r_mag[latents] = 0
        self.b_mag[latents] = -scores / 2

    def shift_encoder_bias(self, shift: Tensor) -> None:
        super().shift_encoder_bias(shift)
        self.b_mag.add_(self.r_mag.exp() * shift)
