"""When resampling events occur, and which batches they use."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sae.training.initialization import get_bias_sample_count
from sae.training.resampling import compute_resampled_firing_rate
from sae.training.resolved_config import ResolvedConfig

RESAMPLING_END_FRACTION = 0.9
"""The fraction of the run after which there are no events, since a new latent would have too few steps to learn."""


class ResamplingSchedule:
    """Schedules one event every `config.dead_after` samples, on the last few thousand samples before it.

    With `--resample none`, events still occur if the absorption penalty needs them to update its pairs. In all
    methods, `sample_count` is the number of samples that the run has trained on, including the latest batch.
    """

    def __init__(self, config: ResolvedConfig) -> None:
        self.config = config
        self.next_event_sample = config.dead_after
        self._event_sample_count = get_bias_sample_count(compute_resampled_firing_rate(config))
        self._recent_batches: list[Tensor] = []

    def record_batch(self, batch: Tensor, sample_count: int) -> None:
        """Keep a raw batch if the next event will use it."""
        if self._is_active(sample_count) and sample_count > self.next_event_sample - self._event_sample_count:
            self._recent_batches.append(batch)

    def is_due(self, sample_count: int) -> bool:
        return self._is_active(sample_count) and sample_count >= self.next_event_sample

    def start_event(self, sample_count: int) -> Tensor:
        """Return the raw activations for the event that is due, and schedule the next one."""
        activations = torch.cat(self._recent_batches)
        self._recent_batches = []
        self.next_event_sample = sample_count + self.config.dead_after
        return activations

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"upkeep.due": self.next_event_sample}
        if self._recent_batches:
            state["upkeep.recent"] = torch.cat(self._recent_batches)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.next_event_sample = state["upkeep.due"]
        self._recent_batches = []
        if "upkeep.recent" in state:
            self._recent_batches.append(state["upkeep.recent"].to(self.config.device, copy=True))

    def _is_active(self, sample_count: int) -> bool:
        is_enabled = self.config.resample != "none" or self.config.untangle > 0
        return is_enabled and sample_count <= RESAMPLING_END_FRACTION * self.config.samples
