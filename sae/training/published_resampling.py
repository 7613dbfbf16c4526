"""`--resample published`: the resampling of Bricken et al. (2023), without this project's changes."""

from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from sae.training.absorption_penalty import AbsorptionPenalty
from sae.training.resampling import Resampler, ResamplingTargets
from sae.training.resolved_config import ResolvedConfig
from sae.training.step import FusedStep

PUBLISHED_ENCODER_NORM_FACTOR = 0.2
"""A new encoder row's norm, relative to the mean of the live latents."""


class PublishedResampler(Resampler):
    """Draws the samples of `--resample classic`, and gives each new latent a small encoder row and zero biases."""

    def __init__(
        self,
        fused_step: FusedStep,
        absorption_penalty: AbsorptionPenalty,
        config: ResolvedConfig,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(fused_step, absorption_penalty, replace(config, resample="classic"), rng)

    def _initialize_from_samples(
        self, latent_indices: Tensor, x: Tensor, targets: ResamplingTargets, sample_indices: Tensor, distinct_count: int
    ) -> None:
        model = self.model
        encoder_norm = PUBLISHED_ENCODER_NORM_FACTOR * self._compute_mean_live_norm()
        model.set_decoder_directions(latent_indices, normalize(targets.directions[sample_indices], dim=1))
        model.shard.set_rows(model.w_enc, latent_indices, encoder_norm * normalize(x[sample_indices], dim=1))
        model.start(latent_indices, x.new_zeros(len(latent_indices)))
