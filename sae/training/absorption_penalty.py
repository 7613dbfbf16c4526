"""`--untangle`: a penalty against feature absorption. This method is specific to this package.

If a child feature fires only with its parent, adding the parent's direction to the child's decoder row leaves the
reconstruction unchanged and improves sparsity, so training drifts towards that. The penalty keeps the two decoder
rows about as close to orthogonal as random directions are. For each child `c` and each of its parents `p`:

    score  = (P(p fires | c fires) - P(p fires)) / (1 - P(p fires))
    excess = max(0, |d_c @ d_p| - COSINE_MARGIN / sqrt(d_out))
    loss   = untangle * mean(z_c^2) * score^2 * excess^2

where `d` is a unit decoder row and `z_c` is the child's activation. Only the child's row receives a gradient. The pairs
and their weights are estimated at resampling events, and are constant between them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, softshrink

from sae.codes import Codes
from sae.kernels.backend import get_inference_backend, uses_triton
from sae.kernels.optimizer import RowwiseRMSprop
from sae.training.optimizer import SAEOptimizer
from sae.utils.chunking import get_chunk_size

MAX_PARENTS = 4
CANDIDATE_COUNT = 12
MIN_IMPLICATION_SCORE = 0.25
FIRING_PSEUDOCOUNT = 2
"""Added to the child's firing count in `P(p fires | c fires)`, so that one or two samples give a low score."""
MIN_SCORE_DENOMINATOR = 0.01
COSINE_MARGIN = 1.25
"""The cosine that is not penalized, in standard deviations of the cosine between random directions."""
INTERVAL_STEPS = 4
"""The gradient is computed once in this many steps, and counts for all of them."""


@dataclass
class ParentTable:
    """The parents of each latent: more frequent latents that tend to fire whenever it does."""

    indices: Tensor
    """[latents, MAX_PARENTS], int64."""
    scores: Tensor
    """[latents, MAX_PARENTS]. The implication score of each pair, at most 1. A score of 0 marks an unused entry."""

    def remove_latents(self, latent_mask: Tensor) -> None:
        """Remove every pair whose child or parent is in `latent_mask`, [latents]."""
        self.scores.masked_fill_(latent_mask[:, None] | latent_mask[self.indices], 0)

    def add_pairs(self, child_indices: Tensor, parent_indices: Tensor) -> None:
        """Give each child one parent with score 1, in place of its last parent."""
        self.indices[child_indices, -1] = parent_indices
        self.scores[child_indices, -1] = 1

    def get_related_mask(self, other_indices: Tensor) -> Tensor:
        """Return whether `other_indices[j, k]` is a parent or a child of latent `j`, [latents, count], bool."""
        parent_indices = self.indices.where(self.scores > 0, -1)
        latent_indices = torch.arange(len(parent_indices), device=parent_indices.device)
        is_parent = (parent_indices[:, None] == other_indices[:, :, None]).any(dim=2)
        is_child = (parent_indices[other_indices] == latent_indices[:, None, None]).any(dim=2)
        return is_parent | is_child


class AbsorptionPenalty:
    """Applies the penalty's gradient between steps, so that it adds no work to the fused step or its CUDA graph.

    Args:
        optimizer: Receives the gradient.
        coefficient: The value of `--untangle`.
    """

    def __init__(self, optimizer: SAEOptimizer, coefficient: float) -> None:
        self.optimizer = optimizer
        self.model = optimizer.model
        self.coefficient = coefficient
        no_weights = self.model.w_dec.new_zeros(0, MAX_PARENTS)
        self._set_pairs(no_weights.long(), no_weights)

    def update_pairs(self, parents: ParentTable, mean_squared_activations: Tensor) -> None:
        """Replace the penalized pairs. `mean_squared_activations` is `mean(z^2)` of each latent, [latents]."""
        pair_weights = self.coefficient * mean_squared_activations[:, None] * parents.scores.square()
        self._set_pairs(parents.indices, pair_weights)

    def apply_gradient(self, lr: float, step_enabled: Tensor | None = None) -> None:
        """Pass the gradient for the next `INTERVAL_STEPS` steps to the optimizer.

        Args:
            lr: The current learning rate.
            step_enabled: The device flag of a CUDA graph. While it is false, nothing changes.
        """
        if len(self._distinct_parents) == 0:
            return
        w_dec = self.model.w_dec.detach()
        # This is a collective operation, so ranks without children must take part before they return.
        parent_rows = self.model.shard.gather_rows(w_dec, self._distinct_parents)
        if len(self._local_children) == 0:
            return

        width = self.model.out_width
        margin = COSINE_MARGIN / width**0.5
        decoder_state = self.optimizer.states["w_dec"]
        if uses_triton(w_dec.device) and isinstance(decoder_state, RowwiseRMSprop):
            from sae.kernels.gpu.cosine_penalty import apply_cosine_penalty

            pairs = (self._local_children, self._local_pairs, parent_rows)
            apply_cosine_penalty(decoder_state, *pairs, margin, INTERVAL_STEPS, lr, step_enabled)
            return

        backend = get_inference_backend(w_dec)
        child_rows = w_dec[self._local_children]
        cosines = backend.sampled_matmul(self._local_pairs, child_rows, parent_rows)
        pair_gradients = 2 * self._local_pairs.values * softshrink(cosines, margin)
        if step_enabled is not None:
            pair_gradients *= step_enabled
        cosine_gradients = self._local_pairs.with_values(pair_gradients)
        gradient = backend.decode(cosine_gradients, parent_rows, child_rows.new_zeros(width))
        # Decoder rows have unit norm, so the radial component is removed.
        gradient.addcmul_(torch.linalg.vecdot(gradient, child_rows)[:, None], child_rows, value=-1)
        self.optimizer.apply_decoder_gradient(self._local_children, gradient, INTERVAL_STEPS, lr)

    def state_dict(self) -> dict[str, Tensor]:
        return {"untangler.parents": self._parent_indices, "untangler.weights": self._pair_weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        device = self.model.w_dec.device
        parent_indices = state["untangler.parents"].to(device, copy=True)
        pair_weights = state["untangler.weights"].to(device, copy=True)
        self._set_pairs(parent_indices, pair_weights)

    def _set_pairs(self, parent_indices: Tensor, pair_weights: Tensor) -> None:
        """Store the two tables, [latents, MAX_PARENTS], and build the sparse matrix of this rank's pair weights."""
        self._parent_indices = parent_indices
        self._pair_weights = pair_weights
        self._distinct_parents = parent_indices[pair_weights > 0].unique()

        local_parents = parent_indices[self.model.shard.local_slice]
        local_weights = pair_weights[self.model.shard.local_slice]
        self._local_children = local_weights.any(dim=1).nonzero()[:, 0]
        columns = torch.searchsorted(self._distinct_parents, local_parents[self._local_children])
        pairs = Codes.from_fixed_k(columns, local_weights[self._local_children], len(self._distinct_parents))
        self._local_pairs = pairs.filter(pairs.values > 0)  # [local children, distinct parents]


def find_parents(codes: Codes, firing_rates: Tensor, candidate_count: int = CANDIDATE_COUNT) -> ParentTable:
    """Find each latent's parents: the more frequent latents with the highest implication scores.

    Args:
        codes: [batch, latents]. The activations from which `P(p fires | c fires)` is estimated.
        firing_rates: [latents], `P(p fires)`.
        candidate_count: The number of latents that are tested as parents of each latent.
    """
    # The index `codes.latents` marks padding. Its rate of -1 ranks it last and makes it nobody's parent.
    padded_rates = pad(firing_rates, (0, 1), value=-1)
    candidates = _find_candidate_parents(codes, padded_rates, candidate_count)
    candidate_rates = padded_rates[candidates]

    conditional_rates = _count_cofirings(codes, candidates) / (codes.count_firings()[:, None] + FIRING_PSEUDOCOUNT)
    scores = (conditional_rates - candidate_rates) / (1 - candidate_rates).clamp_min(MIN_SCORE_DENOMINATOR)
    is_parent = (candidate_rates > firing_rates[:, None]) & (scores > MIN_IMPLICATION_SCORE)
    scores = scores.where(is_parent, 0)

    # There may be fewer candidates than MAX_PARENTS.
    best = pad(scores, (0, MAX_PARENTS)).topk(MAX_PARENTS)
    parent_indices = pad(candidates, (0, MAX_PARENTS)).gather(1, best.indices)
    return ParentTable(parent_indices.clamp_(max=codes.latents - 1), best.values)


def _find_candidate_parents(codes: Codes, padded_rates: Tensor, candidate_count: int) -> Tensor:
    """Return, for each latent, the most frequent latents of one sample on which it fired, [latents, candidates].

    A parent fires on nearly every sample of its child, so one sample is enough to propose it.
    """
    sample_indices = codes.rows
    positions = torch.arange(len(sample_indices), device=sample_indices.device) - codes.offsets[sample_indices]
    padded_length = int(codes.offsets.diff().max()) + 1
    active_latents = sample_indices.new_full((codes.row_count, padded_length), codes.latents)
    active_latents[sample_indices, positions] = codes.indices

    most_frequent = padded_rates[active_latents].topk(min(candidate_count, padded_length)).indices
    candidates_by_sample = active_latents.gather(1, most_frequent)
    last_samples = sample_indices.new_zeros(codes.latents).scatter_reduce(0, codes.indices, sample_indices, "amax")
    return candidates_by_sample[last_samples]


def _count_cofirings(codes: Codes, candidates: Tensor) -> Tensor:
    """Count the samples on which each latent fired together with each of its candidates, [latents, candidates]."""
    counts = torch.zeros_like(candidates, dtype=torch.int32)
    # A boolean mask takes a quarter of the memory of the float32 values that the chunk size assumes.
    for chunk in codes.split(4 * get_chunk_size(candidates)):
        sample_indices = chunk.rows
        fired_mask = counts.new_zeros(chunk.row_count, codes.latents + 1, dtype=torch.bool)
        fired_mask[sample_indices, chunk.indices] = True
        candidate_fired = fired_mask[sample_indices[:, None], candidates[chunk.indices]]
        counts.index_add_(0, chunk.indices, candidate_fired.int())
    return counts
