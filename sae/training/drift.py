"""Training on a stream whose distribution changes during the run.

When drift is found, the normalization is updated, so that the new rows are not clipped as outliers. From then on a part
of each batch replays earlier rows. Without that, the SAE would fit only the end of the stream.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sae.data.normalizer import Normalizer
from sae.data.site_statistics import OUTLIER_NORM_RATIO, REFERENCE_QUANTILE
from sae.models import SAE

CHECK_INTERVAL_STEPS = 16
"""Each check synchronizes with the device."""
CHECK_SAMPLE_COUNT = 1024
MAX_SQUARED_MEAN = 0.25
"""The data has drifted if its normalized mean has a larger mean square."""
MAX_VARIANCE_RATIO = 4.0
"""It has also drifted if its normalized variance is above this value, or below the reciprocal."""
OUTLIER_FRACTION_MARGIN = 0.02
"""Or if its fraction of outliers has grown by more than this, plus three standard errors."""
REPLAY_FRACTION = 1 / 8


class DriftMonitor:
    """Compares the latest batches with the statistics of `normalizer`, and updates those when they no longer hold.

    The fraction of sink rows is assumed to be constant, so further distant rows are ordinary rows that have moved.

    Args:
        normalizer: Updated in place.
        initial_sample: [samples, columns]. Raw rows from the start of the stream, in random order.
        batch_size: The size of a full batch.
    """

    def __init__(self, normalizer: Normalizer, initial_sample: Tensor, batch_size: int) -> None:
        self.normalizer = normalizer
        self._batch_count = math.ceil(CHECK_SAMPLE_COUNT / batch_size)
        self._interval_steps = max(CHECK_INTERVAL_STEPS, self._batch_count)
        self._recent_batches: list[Tensor] = []
        self._replay_rows = initial_sample
        self.update_count = 0

    def mix_in_replay_rows(self, batch: Tensor, step: int) -> Tensor:
        """Return the raw batch of a step, with `REPLAY_FRACTION` of it replaced by earlier rows if there was drift."""
        if self.update_count == 0:
            return batch
        self._replay_rows = self._replay_rows.to(batch)
        count = int(REPLAY_FRACTION * len(batch))
        indices = torch.arange(step * count, (step + 1) * count, device=batch.device) % len(self._replay_rows)
        return torch.cat([self._replay_rows[indices], batch[count:]])

    def check_batch(self, batch: Tensor, step: int) -> Tensor | None:
        """Record the raw batch of a step, counted from 1. If a check finds drift, return the rows for `update`."""
        remaining_steps = -step % self._interval_steps
        if remaining_steps < self._batch_count:
            self._recent_batches.append(batch)
        if remaining_steps > 0:
            return None
        x = self.normalizer.normalize(torch.cat(self._recent_batches))
        self._recent_batches = []
        x = x[x.norm(dim=1).isfinite()]
        if len(x) < CHECK_SAMPLE_COUNT // 2:
            return None

        norms = x.norm(dim=1)
        max_outlier_fraction = self._compute_max_outlier_fraction(len(x))
        ordinary_mask = norms <= self.normalizer.outlier_norm
        if 1 - ordinary_mask.float().mean() > max_outlier_fraction:
            return x[norms <= 2 * norms.quantile(1 - max_outlier_fraction)]
        x = x[ordinary_mask]
        squared_mean, variance = torch.stack([x.mean(dim=0).square().mean(), x.var(dim=0).mean()]).tolist()
        has_drifted = squared_mean > MAX_SQUARED_MEAN or not 1 / MAX_VARIANCE_RATIO < variance < MAX_VARIANCE_RATIO
        return x if has_drifted else None

    @torch.no_grad()
    def update(self, x: Tensor, model: SAE) -> None:
        """Normalize to the mean and variance of `x`, and change the biases of `model` so that its raw map is the same.

        Args:
            x: [samples, columns]. Ordinary rows in the current normalization.
            model: The SAE in training. No step may be in progress.
        """
        normalizer = self.normalizer
        mean = x.mean(dim=0)
        variance = x.var(dim=0).mean().item()
        if variance == 0:
            return
        factor = variance**-0.5
        self.update_count += 1

        normalizer.centre += mean / normalizer.scale
        normalizer.set_scales([scale * factor for scale in normalizer.scales])
        distances = (x - mean).norm(dim=1)
        normalizer.reference_norm.copy_(factor * distances[distances > 0].quantile(REFERENCE_QUANTILE))
        # The shuffle buffer still holds earlier rows, so the raw outlier distance never decreases.
        normalizer.outlier_norm.mul_(factor).clamp_(min=OUTLIER_NORM_RATIO * normalizer.reference_norm)

        # The old normalized row is `new / factor + mean`.
        model.fold_input_normalization(-mean * factor, [1 / factor] * len(normalizer.scales))
        model.fold_centre()

    def state_dict(self) -> dict[str, Any]:
        # The replay rows are stored even before any drift, because a resumed `--stream` draws another initial sample.
        state: dict[str, Any] = {"drift.updates": self.update_count, "drift.replay": self._replay_rows}
        if self._recent_batches:
            state["drift.recent"] = torch.cat(self._recent_batches)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._recent_batches = []
        if "drift.recent" in state:
            self._recent_batches.append(state["drift.recent"].to(self.normalizer.centre.device, copy=True))
        self.update_count = state.get("drift.updates", 0)
        self._replay_rows = state.get("drift.replay", self._replay_rows)

    def _compute_max_outlier_fraction(self, sample_count: int) -> float:
        fraction = self.normalizer.outlier_fraction
        return fraction + OUTLIER_FRACTION_MARGIN + 3 * math.sqrt(fraction * (1 - fraction) / sample_count)
