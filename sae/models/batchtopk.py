"""BatchTopK (Bussmann et al., 2024).

    training:   z = relu(pre) at the ceil(l0 * batch_size) largest entries of the batch, and 0 elsewhere
    inference:  z = pre * [pre > threshold]
    loss = ||x_hat - target||^2

`threshold` is a moving average of the training cutoff, so at inference no row depends on another.
"""

import math

from sae.codes import Codes
from sae.kernels.selection_rules import BatchTop, SelectionRule
from sae.models.terms import Terms
from sae.models.topk_base import THRESHOLD_EMA_RATE, TopKBase

CANDIDATE_THRESHOLD_FACTOR = 0.75
"""Training selects the candidates above this multiple of `threshold`. `BatchTop` lowers it if there are too few."""


class BatchTopK(TopKBase, name="batchtopk"):
    def training_rule(self) -> SelectionRule:
        return BatchTop(self.options["l0"], CANDIDATE_THRESHOLD_FACTOR * self.threshold)

    def terms(self, selected: Codes) -> Terms:
        candidates = selected.values
        if len(candidates) == 0:
            return Terms(candidates)
        keep_count = min(len(candidates), math.ceil(self.options["l0"] * selected.row_count))
        cutoff = candidates.detach().topk(keep_count, sorted=False).values.min()
        self.threshold.lerp_(cutoff, THRESHOLD_EMA_RATE)
        keep_mask = candidates >= cutoff
        return Terms(candidates * keep_mask)
