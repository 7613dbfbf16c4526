"""Initialization of latents, at the start of a run and when they are resampled.

From data, each latent's bias is set to give it a chosen, low firing rate. The codes are therefore sparse from the first
step, and the sparse kernels are faster than dense matrix multiplications throughout the run.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae.models import SAE, JumpReLU
from sae.utils.chunking import apply_in_chunks, get_chunk_size

BIAS_SAMPLE_COUNT = 4096
"""The number of samples from which a latent's bias is estimated, unless its firing rate needs more."""
MAX_BIAS_SAMPLE_COUNT = 16384
BIAS_SAMPLE_FIRINGS = 2
"""The number of those samples on which the latent should fire."""
TAIL_SAMPLE_COUNT = 8
"""The number of largest projections to which an exponential tail is fitted."""
ENCODER_NORM_FACTOR = 0.8
"""A new encoder row's norm: absolute at the start of a run, and relative to the live latents' mean in resampling."""
NOISE_NORM = 0.5
"""The norm of the noise added to each initial unit direction, so that latents from the same sample differ."""
RANDOM_DECODER_NORM = 0.1
RANDOM_JUMPRELU_DECODER_NORM = 0.5
"""The published initial norms of decoder rows whose norms are trained."""


def get_bias_sample_count(firing_rate: float) -> int:
    """Return the number of samples from which to estimate the bias of a latent with `firing_rate`."""
    return min(MAX_BIAS_SAMPLE_COUNT, max(BIAS_SAMPLE_COUNT, round(BIAS_SAMPLE_FIRINGS / firing_rate)))


@torch.no_grad()
def initialize_model(model: SAE, sample: Tensor, l0: float, rng: np.random.Generator) -> None:
    """Point each latent near one whitened sample, with the firing rate `l0 / latents`.

    Args:
        model: The SAE, changed in place.
        sample: [samples, columns]. Normalized activations in random order.
        l0: The initial L0.
        rng: Draws the noise.
    """
    x, target = model.layout.split(sample)
    encoder_directions = _draw_initial_directions(model, x, rng)
    decoder_directions = encoder_directions
    if model.layout.is_transcoder:
        decoder_directions = _draw_initial_directions(model, target, rng)
    firing_rate = l0 / model.latents
    x = x[: get_bias_sample_count(firing_rate)]
    initialize_latents(model, slice(None), encoder_directions, decoder_directions, ENCODER_NORM_FACTOR, x, firing_rate)


@torch.no_grad()
def initialize_model_randomly(model: SAE, free_norms: bool, rng: np.random.Generator) -> None:
    """Give each latent a random decoder row, a copy of it as its encoder row, and zero biases.

    A transcoder's encoder rows are drawn separately. JumpReLU's thresholds start at its bandwidth.

    Args:
        model: A new SAE, changed in place.
        free_norms: Whether the decoder norms are trained. If not, all rows have unit norm.
        rng: Draws the directions.
    """
    norm = 1.0
    if free_norms:
        norm = RANDOM_JUMPRELU_DECODER_NORM if isinstance(model, JumpReLU) else RANDOM_DECODER_NORM
    model.w_dec.copy_(norm * _draw_random_directions(model, model.out_width, rng))
    if model.layout.is_transcoder:
        model.w_enc.copy_(norm * _draw_random_directions(model, model.width, rng))
    else:
        model.w_enc.copy_(model.w_dec)
    model.start(slice(None), torch.zeros_like(model.b_enc))
    if isinstance(model, JumpReLU):
        model.threshold.fill_(model.options["bandwidth"])


@torch.no_grad()
def initialize_latents(
    model: SAE,
    latents: Tensor | slice,
    encoder_directions: Tensor,
    decoder_directions: Tensor,
    encoder_norm: Tensor | float,
    x: Tensor,
    firing_rate: Tensor | float,
) -> None:
    """Set the weights and biases of some latents. A tied SAE has no encoder, so only its decoder rows are set.

    Args:
        model: The SAE, changed in place.
        latents: [count] latent indices. `slice(None)` means all latents, and then each rank passes the directions of
            only its local latents.
        encoder_directions: [count, d_in], of any norm.
        decoder_directions: [count, d_out], of any norm.
        encoder_norm: The norm of the encoder rows, a scalar or [count].
        x: [samples, d_in]. Normalized inputs.
        firing_rate: The fraction of samples like `x` on which each latent is to fire, a scalar or [count].
    """
    model.set_decoder_directions(latents, normalize(decoder_directions, dim=1))
    if model.TIED:
        return
    encoder_directions = normalize(encoder_directions, dim=1)
    encoder_norms = torch.as_tensor(encoder_norm, device=x.device).expand(len(encoder_directions))
    firing_rates = torch.as_tensor(firing_rate, device=x.device).expand(len(encoder_directions))
    model.shard.set_rows(model.w_enc, latents, encoder_norms[:, None] * encoder_directions)

    if model.centre.any():
        x = x - model.centre
    thresholds = encoder_norms * _compute_firing_thresholds(encoder_directions, x, firing_rates)
    if isinstance(latents, slice):
        thresholds = model.shard.whole(thresholds)
    model.start(latents, thresholds)


def add_direction_noise(directions: Tensor, rng: np.random.Generator) -> Tensor:
    """Return the rows of `directions`, [count, width], at unit norm and with random vectors of `NOISE_NORM` added."""
    noise = torch.from_numpy(rng.standard_normal(directions.shape, np.float32)).to(directions.device)
    return normalize(directions, dim=1).add_(normalize(noise, dim=1), alpha=NOISE_NORM)


def whiten_directions(vectors: Tensor, sample: Tensor) -> Tensor:
    """Return `normalize((C + I)^-1 v)` for each row `v` of `vectors`, where `C` is the covariance of `sample`.

    This damps the few high-variance directions that all samples share. Latents that shared them would fire together,
    and many would die.

    Args:
        vectors: [count, width].
        sample: [samples, width], with zero mean.
    """
    regularized_covariance = sample.T @ sample / len(sample) + torch.eye(sample.shape[1], device=sample.device)
    return normalize(torch.linalg.solve(regularized_covariance, vectors.T).T, dim=1)


def _draw_initial_directions(model: SAE, sample: Tensor, rng: np.random.Generator) -> Tensor:
    """Return a whitened sample plus noise for each local latent, [local latents, width]."""
    directions = whiten_directions(sample[: model.latents], sample)
    local_noise = _draw_random_directions(model, sample.shape[1], rng)
    local_latents = torch.arange(model.latents)[model.shard.local_slice]
    return directions[local_latents % len(directions)].add_(local_noise, alpha=NOISE_NORM)


def _draw_random_directions(model: SAE, width: int, rng: np.random.Generator) -> Tensor:
    """Return a uniformly distributed unit vector for each local latent, [local latents, width]."""
    distributed = model.shard.distributed
    # Every rank draws the vectors of all ranks, so that the result does not depend on the world size.
    for rank, shard_slice in enumerate(distributed.get_shard_slices(model.latents)):
        vectors = rng.standard_normal((shard_slice.stop - shard_slice.start, width), np.float32)
        if rank == distributed.rank:
            local_directions = normalize(torch.from_numpy(vectors).to(model.w_dec.device), dim=1)
    return local_directions


def _compute_firing_thresholds(directions: Tensor, x: Tensor, firing_rates: Tensor) -> Tensor:
    """Return, for each direction, the value that `sample @ direction` exceeds at the given rate, [count].

    The threshold is the midpoint of the last sample that fires and the first that does not. At least two fire, because
    the largest projection is usually that of the sample from which the direction was made, and a threshold just below
    it would leave the latent silent on new samples. For lower rates, the threshold follows an exponential tail.
    """
    expected_counts = firing_rates * len(x)
    firing_counts = expected_counts.round().long().clamp_min(BIAS_SAMPLE_FIRINGS)
    boundary_ranks = torch.stack([firing_counts - 1, firing_counts], dim=1).clamp_(max=len(x) - 1)
    k = min(len(x), max(int(boundary_ranks.max()) + 1, TAIL_SAMPLE_COUNT + 2))
    tail_rank = min(k - 1, TAIL_SAMPLE_COUNT + 1)

    def compute_chunk(chunk_directions: Tensor, chunk_ranks: Tensor) -> list[Tensor]:
        largest_projections = (chunk_directions @ x.T).topk(k).values
        tail_excesses = largest_projections[:, 1:tail_rank] - largest_projections[:, tail_rank, None]
        return [largest_projections.gather(1, chunk_ranks).mean(dim=1), tail_excesses.sum(dim=1) / TAIL_SAMPLE_COUNT]

    midpoints, tail_scales = apply_in_chunks(compute_chunk, get_chunk_size(x), directions, boundary_ranks)
    return midpoints + tail_scales * (BIAS_SAMPLE_FIRINGS / expected_counts).log().clamp_min(0)
