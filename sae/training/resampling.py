"""Resampling: reinitializing dead and low-utility latents in directions that the SAE reconstructs badly.

A latent is dead if it has not fired in `dead_after` samples. At each event, every dead latent draws one sample, and
takes the direction of that sample's error (`compute_resampling_targets`, `Resampler.reinitialize_latents`).

Three optional methods share these events: `recycling.py` also frees live latents, and `absorption_penalty.py` and
`unmerging.py` need parent-child pairs. A parent of a latent is a more frequent latent that tends to fire whenever that
child does.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae.codes import Codes
from sae.kernels.backend import get_inference_backend
from sae.kernels.least_squares import solve_normal_equations
from sae.kernels.selection_rules import BatchTop, Top
from sae.models import SAE
from sae.training import recycling, unmerging
from sae.training.absorption_penalty import CANDIDATE_COUNT, AbsorptionPenalty, ParentTable, find_parents
from sae.training.initialization import ENCODER_NORM_FACTOR, add_direction_noise, initialize_latents, whiten_directions
from sae.training.resolved_config import ResolvedConfig
from sae.training.step import FusedStep

RESAMPLED_RATE_FACTOR = 0.3
"""A resampled latent's firing rate, relative to the mean rate `l0 / latents`. Missing features are mostly rare."""
LEAST_SQUARES_ITERATIONS = 4
MIN_DIRECTION_NORM = 1e-6
MIN_TARGET_SAMPLES = 1024
TARGET_SAMPLES_PER_LATENT = 16
"""An event that does not look for parents encodes only this many of its samples for each freed latent."""

DOMINANT_VARIANCE_FRACTION = 0.9
"""A direction with more of the variance is dominant, as is that between two distant clusters."""

MIN_MEAN_FIRINGS = 50
"""Recycling and the absorption penalty use the firing statistics only once the mean latent has fired this often."""
MIN_INTERVAL_STEPS = 40
"""They also wait for this many steps. Each recycling event raises L0, and the controller needs time to lower it."""

WEAK_LATENTS_END_FRACTION = 0.7
"""The fraction of the run after which weak latents are no longer recycled. Duplicates still are."""
NEW_PARENTS_END_FRACTION = 0.6
"""The fraction of the run after which no parent latents are created."""
MAX_PARENT_FRACTION = 0.5
"""The largest fraction of an event's freed latents that become parents."""
NEW_CHILDREN_END_FRACTION = 0.8
"""The fraction of the run after which unmerging creates no child latents."""
MAX_CHILD_FRACTION = 0.5
"""The largest fraction of an event's freed latents that become children. They are chosen before the parents."""
MAX_FVU_INCREASE = 0.03
"""No parents are created while the fraction of variance unexplained exceeds its minimum so far by more than this."""


class ResamplingTargets(NamedTuple):
    """One candidate for a new latent from each sample."""

    directions: Tensor
    """[batch, d_out]. The decoder direction that the latent would get, not normalized."""
    errors: Tensor
    """[batch, d_out]. The error that the latent would reduce."""


class Resampler:
    """Runs the resampling events of one SAE. `ResamplingSchedule` decides when.

    Args:
        fused_step: Provides the model, the optimizer and the firing counters.
        absorption_penalty: Receives the parent-child pairs that each event finds.
        config: The settings of the run.
        rng: Draws the samples from which latents are reinitialized.
    """

    def __init__(
        self,
        fused_step: FusedStep,
        absorption_penalty: AbsorptionPenalty,
        config: ResolvedConfig,
        rng: np.random.Generator,
    ) -> None:
        self.fused_step = fused_step
        self.model = fused_step.model
        self.statistics = fused_step.statistics
        self.dead_latents = fused_step.dead_latents
        self.absorption_penalty = absorption_penalty
        self.config = config
        self.rng = rng
        self.min_fvu = math.inf

    @torch.no_grad()
    def resample(self, activations: Tensor, sample_count: int) -> dict[str, int] | None:
        """Run one resampling event. With `--recycle 0 --untangle 0`, it only reinitializes the dead latents.

        Args:
            activations: [batch, columns]. Recent training samples, normalized.
            sample_count: The number of samples that the run has trained on.

        Returns:
            The metrics of the event's log record, or None if no latent was reinitialized.
        """
        config = self.config
        progress = sample_count / config.samples
        earlier_counts = self.dead_latents.count_resampled_latents()
        should_find_parents = bool(config.recycle or config.untangle) and self._has_enough_statistics()
        should_recycle = bool(config.recycle) and should_find_parents

        # 1. Free the dead latents.
        dead_mask = self.dead_latents.get_dead_mask()
        if config.resample == "none":
            dead_mask = torch.zeros_like(dead_mask)
        dead_count = int(dead_mask.sum())
        if len(activations) == 0 or not (should_find_parents or dead_count):
            return None
        if self._would_displace_dominant_latents(activations):
            return None

        # 2. Free the live latents that contribute little.
        neighbors = None
        recycled_mask = torch.zeros_like(dead_mask)
        if should_recycle:
            neighbors = recycling.find_decoder_neighbors(self.fused_step, seed=sample_count)
            recycled_mask = self._select_recycled_latents(neighbors, progress)
        freed_mask = dead_mask | recycled_mask
        freed_indices = freed_mask.nonzero()[:, 0]

        # 3. Measure what the SAE fails to reconstruct, before step 4 changes the decoder.
        x, target = self.model.layout.split(activations)
        encoded_count = max(MIN_TARGET_SAMPLES, TARGET_SAMPLES_PER_LATENT * len(freed_indices))
        encoded_rows = slice(None if should_find_parents else encoded_count)
        codes, x_hat = self.model.run(x[encoded_rows])
        targets = None
        if len(freed_indices) > 0:
            targets = compute_resampling_targets(self.model, codes, target[encoded_rows], x_hat, config.resample)

        # 4. Find parent-child pairs for the absorption penalty, and make some freed latents new children and parents.
        parent_count = 0
        child_count = 0
        if should_find_parents:
            candidate_count = unmerging.PARENT_CANDIDATE_COUNT if config.unmerge else CANDIDATE_COUNT
            parents = find_parents(codes, self.statistics.compute_firing_rates(), candidate_count)
            parents.remove_latents(freed_mask)
            excluded_mask = freed_mask.clone()
            if config.unmerge:
                child_count = self._unmerge(codes, parents, freed_indices, excluded_mask, progress)
                freed_indices = freed_indices[child_count:]
            fvu = self._compute_fvu()
            self.min_fvu = min(self.min_fvu, fvu)
            # New parents on top of a worsening reconstruction can destabilize the sparsity controller.
            is_fvu_near_minimum = fvu <= self.min_fvu + MAX_FVU_INCREASE
            if neighbors is not None and is_fvu_near_minimum and progress < NEW_PARENTS_END_FRACTION:
                parent_count = self._create_parents(freed_indices, excluded_mask, neighbors, parents, x)
            mean_squared_activations = self.statistics.squared_activation_sums / self.statistics.sample_count
            self.absorption_penalty.update_pairs(parents, mean_squared_activations)
            self.statistics.reset()

        # 5. Reinitialize the other freed latents from badly reconstructed samples.
        resampled_count = child_count + parent_count
        if targets is not None:
            resampled_count += self.reinitialize_latents(freed_indices[parent_count:], x, targets)

        if resampled_count == 0:
            return None
        recycled_count = max(0, resampled_count - dead_count)
        return {"restarted": resampled_count, "recycled": recycled_count, "parents": parent_count, **earlier_counts}

    @torch.no_grad()
    def reinitialize_latents(self, latent_indices: Tensor, x: Tensor, targets: ResamplingTargets) -> int:
        """Point each latent along the target direction of a sample, and reset its optimizer state.

        Samples are drawn without replacement, with probability proportional to the square of their squared error
        (Bricken et al., 2023). If there are more latents than samples with an error, the samples are used again, and
        noise is added to the directions. With `d` the unit direction of a latent's sample:

            w_dec row = d
            w_enc row = d * ENCODER_NORM_FACTOR * (mean encoder norm of the live latents)

        A transcoder's encoder row points along the sample's whitened input instead. The bias is set so that the latent
        fires on the fraction `compute_resampled_firing_rate` of `x`.

        Args:
            latent_indices: [count].
            x: [batch, d_in]. The samples' inputs.
            targets: The directions and errors of the first samples, or of all.

        Returns:
            The number of latents that were reinitialized: all of them, or none if no sample has an error.
        """
        distinct_samples = self._draw_samples(targets, len(latent_indices))
        if len(distinct_samples) == 0:
            return 0
        sample_indices = torch.from_numpy(np.resize(distinct_samples, len(latent_indices))).to(x.device)
        self._initialize_from_samples(latent_indices, x, targets, sample_indices, len(distinct_samples))
        self._reset_latent_state(latent_indices)
        return len(latent_indices)

    def state_dict(self) -> dict[str, Any]:
        return {"upkeep.least_error": self.min_fvu, "resampler.state": self.rng.bit_generator.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.min_fvu = state["upkeep.least_error"]
        self.rng.bit_generator.state = state["resampler.state"]

    def _initialize_from_samples(
        self, latent_indices: Tensor, x: Tensor, targets: ResamplingTargets, sample_indices: Tensor, distinct_count: int
    ) -> None:
        """Set the weights of each latent from its sample. The samples after the first `distinct_count` are repeats."""
        model = self.model

        def add_noise_to_repeats(directions: Tensor) -> Tensor:
            if len(directions) > distinct_count:
                directions[distinct_count:] = add_direction_noise(directions[distinct_count:], self.rng)
            return directions

        decoder_directions = add_noise_to_repeats(targets.directions[sample_indices])
        encoder_directions = decoder_directions
        if model.layout.is_transcoder:
            encoder_directions = add_noise_to_repeats(whiten_directions(x[sample_indices], x))
        encoder_norm = ENCODER_NORM_FACTOR * self._compute_mean_live_norm()
        firing_rate = compute_resampled_firing_rate(self.config)
        initialize_latents(model, latent_indices, encoder_directions, decoder_directions, encoder_norm, x, firing_rate)

    def _would_displace_dominant_latents(self, activations: Tensor) -> bool:
        """Return whether residual resampling would make a top-k SAE worse.

        Along a dominant direction even a row's k-th activation is large. A new latent would take its slot, and the
        resulting errors would kill further latents.
        """
        if self.config.resample != "residual" or not isinstance(self.model.training_rule(), Top | BatchTop):
            return False
        _, target = self.model.layout.split(activations)
        # One power iteration finds a direction that is dominant.
        direction = normalize((target @ target[target.norm(dim=1).argmax()]) @ target, dim=0)
        return bool((target @ direction).norm() ** 2 > DOMINANT_VARIANCE_FRACTION * target.norm() ** 2)

    def _compute_mean_live_norm(self) -> Tensor:
        """Return the mean encoder norm of the latents that are not dead, or 1 if all are."""
        live_mask = ~self.dead_latents.get_dead_mask()
        encoder_norms = self.model.shard.whole(self.model.w_enc.norm(dim=1))
        return ((encoder_norms * live_mask).sum() / live_mask.sum()).nan_to_num(nan=1)

    def _draw_samples(self, targets: ResamplingTargets, count: int) -> np.ndarray:
        """Return the indices of `count` distinct samples with an error, or of all such samples if there are fewer."""
        has_direction = targets.directions.norm(dim=1) > MIN_DIRECTION_NORM
        squared_errors = torch.where(has_direction, targets.errors.square().sum(dim=1), 0).nan_to_num(nan=0, posinf=0)
        weights = squared_errors.cpu().double().numpy() ** 2
        candidate_count = np.count_nonzero(weights)
        if count >= candidate_count:
            return np.argsort(-weights, kind="stable")[:candidate_count]
        return self.rng.choice(len(weights), count, replace=False, p=weights / weights.sum())

    def _has_enough_statistics(self) -> bool:
        config = self.config
        required_count = max(MIN_MEAN_FIRINGS * config.latents / config.l0, MIN_INTERVAL_STEPS * config.batch)
        return bool(self.statistics.sample_count >= required_count)

    def _compute_fvu(self) -> float:
        """Return the recent fraction of variance unexplained. Normalized targets have a total variance of `d_out`."""
        return (self.statistics.squared_error_sum / self.statistics.sample_count).item() / self.model.out_width

    def _select_recycled_latents(self, neighbors: recycling.DecoderNeighbors, progress: float) -> Tensor:
        """Return the mask, [latents], of the duplicates and, early in the run, of the weakest latents."""
        recycled_mask = recycling.find_duplicates(neighbors, self.statistics)
        if self.config.recycle and progress < WEAK_LATENTS_END_FRACTION:
            weak_count = math.floor(self.config.recycle * self.config.latents)
            recycled_mask[recycling.find_weakest_latents(self.statistics, weak_count)] = True
        return recycled_mask

    def _unmerge(
        self, codes: Codes, parents: ParentTable, freed_indices: Tensor, excluded_mask: Tensor, progress: float
    ) -> int:
        """Separate merged parents and children, and return how many of the first freed latents became children.

        Latents in `excluded_mask`, [latents], are left unchanged, and those that change are added to it.
        """
        rotated_indices = unmerging.rotate_pairs(self.model, codes, parents, self.statistics.compute_firing_rates())
        excluded_mask[rotated_indices] = True

        child_fraction = MAX_CHILD_FRACTION if progress < NEW_CHILDREN_END_FRACTION else 0
        available_indices = freed_indices[: math.floor(child_fraction * len(freed_indices))]
        child_indices, changed_indices = unmerging.split_parents(
            self.model, parents, self.statistics, available_indices, excluded_mask
        )
        excluded_mask[changed_indices] = True

        self.fused_step.optimizer.reset_latents(torch.cat([rotated_indices, changed_indices]))
        self._reset_latent_state(child_indices)
        return len(child_indices)

    def _create_parents(
        self,
        freed_indices: Tensor,
        excluded_mask: Tensor,
        neighbors: recycling.DecoderNeighbors,
        parents: ParentTable,
        x: Tensor,
    ) -> int:
        """Make the first freed latents the parents of clusters, add them to `parents`, and return their number."""
        related_mask = parents.get_related_mask(neighbors.indices)
        clusters = recycling.find_clusters(neighbors, self.statistics, excluded_mask, related_mask)
        parent_count = min(len(clusters), math.ceil(MAX_PARENT_FRACTION * len(freed_indices)))
        if parent_count == 0:
            return 0
        clusters = clusters[:parent_count]
        parent_indices = freed_indices[:parent_count]
        recycling.initialize_parents(self.model, parent_indices, clusters, self.statistics.compute_firing_rates(), x)
        self._reset_latent_state(parent_indices)
        self.fused_step.optimizer.refresh_decoder_rows(clusters.member_indices)
        parents.add_pairs(clusters.member_indices, parent_indices.repeat_interleave(clusters.sizes))
        return parent_count

    def _reset_latent_state(self, latent_indices: Tensor) -> None:
        self.fused_step.optimizer.reset_latents(latent_indices)
        self.dead_latents.mark_resampled(latent_indices)


def compute_resampled_firing_rate(config: ResolvedConfig) -> float:
    """Return the firing rate with which a resampled latent starts."""
    return RESAMPLED_RATE_FACTOR * config.l0 / config.latents


@torch.no_grad()
def compute_resampling_targets(
    model: SAE, codes: Codes, target: Tensor, x_hat: Tensor, method: str
) -> ResamplingTargets:
    """Return, for each sample, the direction of a new latent and the error that it would reduce.

    - "classic": the direction is `target` itself, and the error is `|target - x_hat|^2`.
    - "residual": the direction is the part of `target - x_hat` that is orthogonal to the decoder rows of the sample's
      active latents, and the error is its squared norm. The rest of the error is mostly shrinkage and interference,
      which the existing latents could remove by changing their values.

    Args:
        model: The SAE.
        codes: [batch, latents]. Its activations.
        target: [batch, d_out].
        x_hat: [batch, d_out]. Its reconstruction.
        method: The value of `--resample`.
    """
    error = target - x_hat
    if method == "classic":
        return ResamplingTargets(target, error)

    # For each sample, solve min |error - correction @ w_dec|^2 over corrections to its active latents.
    w_dec = model.w_dec.detach()
    backend = model.wrap_backend(get_inference_backend(w_dec))
    zero_bias = w_dec.new_zeros(model.out_width)

    def multiply_by_gram_matrix(z: Codes) -> Tensor:
        return backend.sampled_matmul(z, backend.decode(z, w_dec, zero_bias), w_dec)

    rhs = codes.with_values(backend.sampled_matmul(codes, error, w_dec))
    correction = solve_normal_equations(rhs, w_dec, LEAST_SQUARES_ITERATIONS, multiply_by_gram_matrix)
    orthogonal_error = error - backend.decode(correction, w_dec, zero_bias)
    return ResamplingTargets(orthogonal_error, orthogonal_error)
