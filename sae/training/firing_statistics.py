"""Per-latent counters that resampling reads. Every step updates them, as `reference.update_counters` defines."""

import torch
from torch import Tensor

from sae.training.tensor_state import TensorState

NEVER_DEAD = torch.iinfo(torch.int64).max
"""A value of `dead_after` that no run reaches."""


class FiringStatistics(TensorState):
    """Sums over the samples since the last `reset`, from which recycling and the absorption penalty rate latents."""

    def __init__(self, latent_count: int, device: torch.device | str) -> None:
        self.sample_count = torch.zeros((), device=device)
        self.squared_error_sum = torch.zeros((), device=device)
        self.firing_counts = torch.zeros(latent_count, device=device)
        self.squared_activation_sums = torch.zeros(latent_count, device=device)

    def reset(self) -> None:
        for tensor in self.state_dict().values():
            tensor.zero_()

    def compute_firing_rates(self) -> Tensor:
        """Return the fraction of samples on which each latent fired, [latents]."""
        return self.firing_counts / self.sample_count.clamp_min(1)

    def state_dict(self) -> dict[str, Tensor]:
        return {
            "census.rows": self.sample_count,
            "census.squared_error": self.squared_error_sum,
            "census.firings": self.firing_counts,
            "census.energy": self.squared_activation_sums,
        }


class DeadLatentTracker(TensorState):
    """Tracks which latents are dead: they have neither fired nor been resampled in the last `dead_after` samples."""

    def __init__(self, latent_count: int, dead_after: int, device: torch.device | str) -> None:
        self.dead_after = dead_after
        self.samples_since_fired = torch.zeros(latent_count, dtype=torch.int64, device=device)
        self.was_resampled = torch.zeros(latent_count, dtype=torch.bool, device=device)
        self.fired_since_resampling = torch.zeros(latent_count, dtype=torch.bool, device=device)

    def mark_resampled(self, latent_indices: Tensor) -> None:
        self.samples_since_fired[latent_indices] = 0
        self.was_resampled[latent_indices] = True
        self.fired_since_resampling[latent_indices] = False

    def get_dead_mask(self) -> Tensor:
        """Return which latents are dead, [latents], bool."""
        return self.samples_since_fired >= self.dead_after

    def count_resampled_latents(self) -> dict[str, int]:
        """Count the latents that were ever resampled, and those of them that have fired since and are not dead."""
        survived_mask = self.was_resampled & self.fired_since_resampling & ~self.get_dead_mask()
        return {"resampled": int(self.was_resampled.sum()), "survived": int(survived_mask.sum())}

    def state_dict(self) -> dict[str, Tensor]:
        return {
            "resampler.silence": self.samples_since_fired,
            "resampler.restarted": self.was_resampled,
            "resampler.proven": self.fired_since_resampling,
        }
