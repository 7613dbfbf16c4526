"""TopK (Gao et al., 2024), with k = l0.

    z    = relu(pre) at the k largest entries of each row, and 0 elsewhere
    loss = ||x_hat - target||^2

`threshold` does not affect `z`. It only sets the bias of initialized and resampled latents.
"""

from typing import Any

from sae.codes import Codes
from sae.errors import UserError
from sae.kernels.selection_rules import SelectionRule, Top
from sae.models.base import elementwise
from sae.models.terms import Terms
from sae.models.topk_base import THRESHOLD_EMA_RATE, TopKBase


class TopK(TopKBase, name="topk"):
    # Off by default, because both increase the reconstruction error of TopK too much.
    RECYCLE = 0.0
    UNTANGLE = 0.0

    @classmethod
    def resolve_options(cls, latents: int, options: dict[str, Any]) -> dict[str, Any]:
        l0 = options["l0"]
        if l0 % 1 != 0:
            raise UserError(f"topk requires an integer l0, but l0 is {l0:g}.", "Round --l0, or use --arch batchtopk.")
        return options | {"l0": int(l0)}

    def rule(self) -> SelectionRule:
        return Top(self.options["l0"])

    @elementwise
    def activate(self, selected: Codes) -> Codes:
        return selected.with_values(selected.values.relu())

    def terms(self, selected: Codes) -> Terms:
        values = self.activate(selected).values
        row_minima = values.detach().view(selected.row_count, -1).amin(1)
        self.threshold.lerp_(row_minima.mean(), THRESHOLD_EMA_RATE)
        return Terms(values)
