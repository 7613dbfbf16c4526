"""`--unmerge`: separating a parent latent from a child merged into it. This method is specific to this package.

Let a parent feature `p` nearly always fire with one of its children `c_1 .. c_n`. Training often gives it the latent
`d_k = p + c_1`, which fires wherever `p` does, and cancels `c_1` on the samples of the other children. No gradient
leads away from that solution, so resampling events change the basis. There are two forms of it:

- A latent `d_j = p - c_1` does the cancelling. It fires on most samples of `k`, always in the same ratio
  `a = z_j / z_k`. `rotate_pairs` spans the same plane with sparser codes:

      d_k <- normalize(d_k + a d_j)
      d_j <- reject(former d_k, d_k)

- Each other child's latent does it: `d_j = c_j + (p - c_1) / 2`. These latents are then similar to each other, and
  some samples of `k` have none of them. `split_parents` gives `c_1` a freed latent, and restarts the family from its
  mean. With `a_j` the ratio of the RMS activations of `j` and `k`:

      d_k   <- normalize(d_k + sum_j P(j fires | k fires) a_j d_j)
      d_j   <- reject(former d_k + a_j d_j, d_k)
      d_new <- reject(former d_k, d_k)

`reject(v, d)` is the unit vector along `v - (v @ d) d`. Only decoder rows change, so the SAE's weights must be tied.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae.codes import Codes
from sae.models import SAE
from sae.training.absorption_penalty import ParentTable
from sae.training.firing_statistics import FiringStatistics
from sae.training.recycling import Clusters, find_disjoint_clusters

PARENT_CANDIDATE_COUNT = 64
"""The latents of a sample that are tested as parents. The direct parent of a rare latent is itself rare."""

MIN_PAIR_SCORE = 0.6
"""The implication score that `rotate_pairs` requires."""
MIN_PAIR_RATE_RATIO = 0.55
"""`P(j fires | k fires)`. Above one half, the complement of `j` within `k` is sparser than `j`."""
MIN_PAIR_COFIRINGS = 6
MAX_PAIR_RATIO_SPREAD = 0.1
"""The median absolute deviation of `z_j / z_k`, relative to its median."""

MIN_CHILD_SCORE = 0.45
"""The implication score that `split_parents` requires."""
CHILD_RATE_RATIO_RANGE = (0.1, 2 / 3)
"""`P(j fires | k fires)` of a direct child."""
MIN_CHILD_ACTIVATION_RATIO = 0.4
"""`a_j`. A weaker latent only corrects the magnitudes of the others."""
MIN_SIBLING_COSINE = 0.15
"""The mean cosine between the children of a parent, without the parent's direction. It is 1/3 in the second form."""
MAX_CHILD_COVERAGE = 0.87
"""The fraction of a parent's samples on which a child fires. Above it, no child is missing."""


class Families(NamedTuple):
    """Parent latents with their direct children, which are grouped by parent."""

    parent_indices: Tensor
    """[families]."""
    child_counts: Tensor
    """[families]."""
    child_indices: Tensor
    """[children]."""

    def expand_to_children(self, per_family: Tensor) -> Tensor:
        return per_family.repeat_interleave(self.child_counts, dim=0)

    def sum_over_children(self, per_child: Tensor) -> Tensor:
        return torch.segment_reduce(per_child, "sum", lengths=self.child_counts, unsafe=True)

    def select(self, family_mask: Tensor) -> "Families":
        child_mask = self.expand_to_children(family_mask)
        return Families(
            self.parent_indices[family_mask], self.child_counts[family_mask], self.child_indices[child_mask]
        )


@torch.no_grad()
def rotate_pairs(model: SAE, codes: Codes, parents: ParentTable, firing_rates: Tensor) -> Tensor:
    """Repair the first form of the module docstring, and return the indices of the latents that changed.

    Args:
        model: The SAE, changed in place.
        codes: [batch, latents]. Its activations on recent samples.
        parents: Found from `codes`.
        firing_rates: [latents].
    """
    parent_indices, rate_ratios = _find_direct_parents(parents, firing_rates, MIN_PAIR_SCORE, max_rate_ratio=1)
    ratios, spreads = _measure_activation_ratios(codes, parent_indices, rate_ratios > MIN_PAIR_RATE_RATIO)
    child_indices = (spreads < MAX_PAIR_RATIO_SPREAD).nonzero()[:, 0]
    child_indices = child_indices[spreads[child_indices].argsort(stable=True)]
    pair_indices = torch.stack([parent_indices[child_indices], child_indices], dim=1)
    candidates = Clusters(pair_indices, torch.ones_like(pair_indices, dtype=torch.bool))
    pair_indices = find_disjoint_clusters(candidates, model.latents).indices

    parent_rows, child_rows = model.shard.gather_rows(model.w_dec, pair_indices).unbind(dim=1)
    new_parent_rows = normalize(parent_rows + ratios[pair_indices[:, 1], None] * child_rows, dim=1)
    model.shard.set_rows(model.w_dec, pair_indices[:, 0], new_parent_rows)
    model.shard.set_rows(model.w_dec, pair_indices[:, 1], _reject(parent_rows, new_parent_rows))
    return pair_indices.flatten()


@torch.no_grad()
def split_parents(
    model: SAE, parents: ParentTable, statistics: FiringStatistics, freed_indices: Tensor, excluded_mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Repair the second form of the module docstring, for the most frequent parents first.

    Args:
        model: The SAE, changed in place.
        parents: Receives the pair of each new child.
        statistics: Provides the firing rates and the RMS activations.
        freed_indices: The latents that may become new children, one for each family.
        excluded_mask: [latents], bool. The latents that must be in no family.

    Returns:
        new_indices: The leading part of `freed_indices` that was used.
        changed_indices: The parents and their other children.
    """
    firing_rates = statistics.compute_firing_rates()
    rms_activations = (statistics.squared_activation_sums / statistics.firing_counts.clamp_min(1)).sqrt()
    min_rate_ratio, max_rate_ratio = CHILD_RATE_RATIO_RANGE
    parent_indices, rate_ratios = _find_direct_parents(parents, firing_rates, MIN_CHILD_SCORE, max_rate_ratio)
    activation_ratios = rms_activations / rms_activations[parent_indices]
    child_mask = (rate_ratios > min_rate_ratio) & (activation_ratios > MIN_CHILD_ACTIVATION_RATIO)
    child_mask &= ~excluded_mask & ~excluded_mask[parent_indices]

    families = _group_by_parent(child_mask, parent_indices)
    coverages = families.sum_over_children(rate_ratios[families.child_indices])
    families = families.select((families.child_counts > 1) & (coverages < MAX_CHILD_COVERAGE))
    families = families.select(_compute_sibling_cosines(model, families) > MIN_SIBLING_COSINE)
    # A latent can change only once, so a family waits if its parent is a child in another one.
    families = families.select(~torch.isin(families.parent_indices, families.child_indices))
    frequency_ranks = firing_rates[families.parent_indices].argsort(descending=True, stable=True).argsort()
    families = families.select(frequency_ranks < len(freed_indices))

    child_indices = families.child_indices
    new_indices = freed_indices[: len(families.parent_indices)]
    parent_rows = model.shard.gather_rows(model.w_dec, families.parent_indices)
    child_outputs = activation_ratios[child_indices, None] * model.shard.gather_rows(model.w_dec, child_indices)
    mean_outputs = parent_rows + families.sum_over_children(rate_ratios[child_indices, None] * child_outputs)
    new_parent_rows = normalize(mean_outputs, dim=1)
    outputs_with_child = families.expand_to_children(parent_rows) + child_outputs
    new_child_rows = _reject(outputs_with_child, families.expand_to_children(new_parent_rows))

    model.shard.set_rows(model.w_dec, families.parent_indices, new_parent_rows)
    model.shard.set_rows(model.w_dec, child_indices, new_child_rows)
    model.shard.set_rows(model.w_dec, new_indices, _reject(parent_rows, new_parent_rows))
    parents.add_pairs(new_indices, families.parent_indices)
    return new_indices, torch.cat([families.parent_indices, child_indices])


def _find_direct_parents(
    parents: ParentTable, firing_rates: Tensor, min_score: float, max_rate_ratio: float
) -> tuple[Tensor, Tensor]:
    """Return each latent's least frequent parent, [latents], and the ratio of their firing rates, or 0 if none."""
    rate_ratios = firing_rates[:, None] / firing_rates[parents.indices]
    is_eligible = (parents.scores > min_score) & (rate_ratios <= max_rate_ratio)
    largest = rate_ratios.where(is_eligible, 0).max(dim=1, keepdim=True)
    return parents.indices.gather(1, largest.indices)[:, 0], largest.values[:, 0]


def _measure_activation_ratios(codes: Codes, parent_indices: Tensor, child_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the median of `z_child / z_parent` where both fire, and its relative median absolute deviation.

    All arguments but `codes`, and both results, are [latents]. The deviation is infinite for a latent outside
    `child_mask`, or with fewer than `MIN_PAIR_COFIRINGS`.
    """
    children = codes.filter(child_mask[codes.indices])
    entry_keys = codes.rows * codes.latents + codes.indices  # Ascending, by the order of CSR entries.
    parent_keys = children.rows * codes.latents + parent_indices[children.indices]
    parent_entries = torch.searchsorted(entry_keys, parent_keys).clamp_(max=len(entry_keys) - 1)
    ratios = children.with_values(children.values / codes.values[parent_entries])
    ratios = ratios.filter(entry_keys[parent_entries] == parent_keys)

    medians = _compute_median_by_latent(ratios)
    deviations = ratios.with_values((ratios.values / ratios.lookup(medians) - 1).abs())
    spreads = _compute_median_by_latent(deviations)
    return medians, spreads.where(ratios.count_firings() >= MIN_PAIR_COFIRINGS, torch.inf)


def _compute_median_by_latent(codes: Codes) -> Tensor:
    """Return the lower median of each latent's values, [latents], or 0 if it has none."""
    values, order = codes.values.sort(stable=True)
    values = values[codes.indices[order].argsort(stable=True)]
    counts = codes.indices.bincount(minlength=codes.latents)
    median_positions = counts.cumsum(0) - counts + (counts - 1) // 2
    medians = values.new_zeros(codes.latents)
    medians[counts > 0] = values[median_positions[counts > 0]]
    return medians


def _group_by_parent(child_mask: Tensor, parent_indices: Tensor) -> Families:
    """Group the latents of `child_mask` by their entry in `parent_indices`. Both are [latents]."""
    child_indices = child_mask.nonzero()[:, 0]
    sorted_parents, order = parent_indices[child_indices].sort(stable=True)
    distinct_parents, child_counts = sorted_parents.unique_consecutive(return_counts=True)
    return Families(distinct_parents, child_counts, child_indices[order])


def _compute_sibling_cosines(model: SAE, families: Families) -> Tensor:
    """Return the mean cosine between two children, without their parent's direction, [families]."""
    parent_rows = model.shard.gather_rows(model.w_dec, families.parent_indices)
    child_rows = model.shard.gather_rows(model.w_dec, families.child_indices)
    row_sums = families.sum_over_children(_reject(child_rows, families.expand_to_children(parent_rows)))
    counts = families.child_counts
    # The squared norm of a sum of n unit vectors is n plus the cosines of its n (n - 1) ordered pairs.
    return (row_sums.square().sum(dim=1) - counts) / (counts * (counts - 1))


def _reject(vectors: Tensor, unit_directions: Tensor) -> Tensor:
    """Return the part of each row of `vectors` that is orthogonal to that row of `unit_directions`, at unit norm."""
    projections = torch.linalg.vecdot(vectors, unit_directions)[:, None]
    return normalize(vectors - projections * unit_directions, dim=1)
