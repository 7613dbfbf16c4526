"""Pursuit: sparse coding with no learned encoder, similar to stagewise orthogonal matching pursuit.

    z    ~ argmin ||z @ w_dec + b_dec - x||^2, where each z_i is 0 or above `threshold`
    loss = ||x_hat - x||^2

Each of the `pursuit_rounds` iterations adds the latents that best match the residual and refits all values. This
avoids the error of a linear encoder, whose values are biased by the overlaps between the active latents, and which
distorts the decoder to compensate. In training, `threshold` is adjusted so that the mean L0 equals `l0`.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sae.codes import Codes
from sae.errors import UserError
from sae.kernels.selection_rules import PursuitRule
from sae.models.base import SAE
from sae.models.terms import Terms

INITIAL_THRESHOLD_FRACTION = 0.25
"""The initial threshold, as a fraction of the typical activation `sqrt(d_in / l0)`."""
MIN_THRESHOLD_FRACTION = 0.1
"""The lower bound, in the same units. Below it, any excess L0 would be used to fit the reconstruction error."""
THRESHOLD_UPDATE_EXPONENT = 0.1
"""Each step multiplies the threshold by `(measured L0 / l0) ** THRESHOLD_UPDATE_EXPONENT`."""
MAX_L0_RATIO = 2.0
"""That ratio is clamped to this value and its reciprocal."""


class Pursuit(SAE, name="pursuit"):
    OPTIONS = {"l0": 40, "pursuit_rounds": 3}
    IN_ACTIVATION_UNITS = ("threshold",)
    TIED = True
    LR_SHARE = 2.0
    OPTIMIZER = "adam"  # Without momentum, pursuit recovers fewer features.
    # Below the default, because exact values give the decoder little incentive for absorption.
    UNTANGLE = 1.0
    threshold: Tensor

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if len(self.layout.sites) > 1:
            raise UserError("pursuit has no encoder, so it cannot be a transcoder or crosscoder.", "Pass one site.")
        self._typical_activation = math.sqrt(self.width / self.options["l0"])
        self.register_buffer("threshold", torch.tensor(INITIAL_THRESHOLD_FRACTION * self._typical_activation))

    @property
    def w_enc(self) -> Tensor:  # type: ignore[override]
        return self.w_dec

    def rule(self) -> PursuitRule:
        k = math.ceil(self.options["l0"])
        later_iteration_count = self.options["pursuit_rounds"] - 1
        candidate_counts = (2 * k,) + (k,) * later_iteration_count
        return PursuitRule(self.apply_tied_gains(self.b_dec - self.centre), self.threshold, candidate_counts)

    def terms(self, selected: Codes) -> Terms:
        l0_ratio = selected.values.count_nonzero() / (self.options["l0"] * selected.row_count)
        self.threshold.mul_(l0_ratio.clamp(1 / MAX_L0_RATIO, MAX_L0_RATIO) ** THRESHOLD_UPDATE_EXPONENT)
        self.threshold.clamp_(min=MIN_THRESHOLD_FRACTION * self._typical_activation)
        return Terms(selected.values)


class PrunedPursuit(Pursuit, name="pruned-pursuit"):
    """The result of `sae prune`. It also drops the values below `min_snr` times the RMS of their row's residual."""

    OPTIONS = Pursuit.OPTIONS | {"min_snr": 0.0}
    TRAINABLE = False

    def rule(self) -> PursuitRule:
        return replace(super().rule(), min_snr=self.options["min_snr"])
