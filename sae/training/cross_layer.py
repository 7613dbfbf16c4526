"""Initialization and resampling for a cross-layer transcoder.

A new latent starts as it would in a transcoder of its own layer. Its decoder rows for the later layers start at zero.
"""

import numpy as np
import torch
from torch import Tensor

from sae.models import CrossLayerTranscoder
from sae.training.initialization import (
    ENCODER_NORM_FACTOR,
    add_direction_noise,
    get_bias_sample_count,
    initialize_latents,
    whiten_directions,
)
from sae.training.resampling import Resampler, ResamplingTargets


@torch.no_grad()
def initialize_cross_layer_model(
    model: CrossLayerTranscoder, sample: Tensor, layer_l0: float, rng: np.random.Generator
) -> None:
    """Point each latent near one whitened sample of its layer. Every rank draws the directions of all latents.

    Args:
        model: A new transcoder, changed in place.
        sample: [samples, columns]. Normalized activations in random order.
        layer_l0: The initial L0 of each layer.
        rng: Draws the noise.
    """
    firing_rate = layer_l0 / model.layer_latents
    inputs, targets = (sites.chunk(model.layer_count, 1) for sites in model.layout.split(sample))
    indices_by_layer = torch.arange(model.latents, device=sample.device).chunk(model.layer_count)
    for latent_indices, x, target in zip(indices_by_layer, inputs, targets, strict=True):
        sample_indices = latent_indices % len(sample)
        encoder_directions = add_direction_noise(whiten_directions(x[sample_indices], x), rng)
        decoder_directions = add_direction_noise(whiten_directions(target[sample_indices], target), rng)
        bias_sample = x[: get_bias_sample_count(firing_rate)]
        initialize_latents(
            model, latent_indices, encoder_directions, decoder_directions, ENCODER_NORM_FACTOR, bias_sample, firing_rate
        )
    # The thresholds are still zero, so `-b_enc` holds the scores from which the architecture derives them.
    model.start(slice(None), -model.b_enc)


class CrossLayerResampler(Resampler):
    """Reinitializes each latent from the samples with a large error at its own layer."""

    def reinitialize_latents(self, latent_indices: Tensor, x: Tensor, targets: ResamplingTargets) -> int:
        layer_count = self.model.layer_count
        latent_layers = latent_indices // (self.model.latents // layer_count)
        layers = zip(*(tensor.chunk(layer_count, 1) for tensor in (x, *targets)), strict=True)
        reinitialized_count = 0
        for layer, (layer_x, *layer_targets) in enumerate(layers):
            layer_indices = latent_indices[latent_layers == layer]
            if len(layer_indices) > 0:
                reinitialized_count += super().reinitialize_latents(
                    layer_indices, layer_x, ResamplingTargets(*layer_targets)
                )
        return reinitialized_count
