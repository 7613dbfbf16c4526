"""`--recycle`: resampling of live latents that contribute little. This method is specific to this package.

With `d_j` the unit decoder row of latent `j`, `n_j` its firing count and `E_j` the sum of its squared activations since
the firing statistics were reset, a resampling event frees:

- duplicates: each latent `j` that has a neighbor `k` with `d_j @ d_k > DUPLICATE_COSINE` and `n_j < n_k`;
- weak latents: the fraction `--recycle` of all latents with the lowest `utility_j = E_j * (E_j / n_j)`.

Some freed latents become parents. A cluster `C` of similar decoder rows suggests a feature that all its members have
absorbed and that no latent represents. The shared direction moves from the members to a freed latent:

    d_parent = normalize(sum over j in C of d_j)
    d_j     <- normalize(d_j - (d_j @ d_parent) d_parent)    for j in C

`Resampler.resample` calls these functions, and reinitializes the other freed latents as it does dead ones.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from sae.codes import Codes
from sae.kernels.backend import get_inference_backend
from sae.kernels.neighbor_search import QUERY_CHUNK_SIZE, find_neighbors
from sae.models import SAE
from sae.training.firing_statistics import FiringStatistics
from sae.training.initialization import initialize_latents
from sae.training.step import FusedStep
from sae.utils.chunking import apply_in_chunks

NEIGHBOR_COUNT = 5
DUPLICATE_COSINE = 0.8
CLUSTER_COSINE = 0.35
"""The lowest cosine between a cluster's central latent and a member."""
CLUSTER_RELATIVE_COSINE = 0.75
"""The lowest ratio of that cosine to the cosine with the central latent's nearest neighbor."""
CHANCE_COSINE_MARGIN = 1.2
MAX_PARENT_FIRING_RATE = 0.5
"""A parent that fired on every sample would act as a large bias, and would cause more parents like it."""
MIN_REMAINDER_NORM = 0.1
"""A member keeps its direction if less than this remains of it without the parent's direction."""


@dataclass(frozen=True)
class DecoderNeighbors:
    """The nearest decoder rows of each latent. They usually include the latent itself, with its cosine set to 0."""

    indices: Tensor
    """[latents, NEIGHBOR_COUNT + 1], int64."""
    cosines: Tensor
    """[latents, NEIGHBOR_COUNT + 1]."""
    chance_cosine: float
    """A cosine that random directions rarely reach. It is a lower bound on the cosine thresholds."""


@dataclass(frozen=True)
class Clusters:
    """Disjoint groups of latents with similar decoder rows, padded to equal length."""

    indices: Tensor
    """[clusters, NEIGHBOR_COUNT + 2], int64. A central latent, followed by its neighbors."""
    member_mask: Tensor
    """[clusters, NEIGHBOR_COUNT + 2], bool. Which of `indices` belong to the cluster."""

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, selection: slice | Tensor) -> "Clusters":
        return Clusters(self.indices[selection], self.member_mask[selection])

    @property
    def sizes(self) -> Tensor:
        """[clusters]. The number of members of each cluster."""
        return self.member_mask.sum(dim=1)

    @property
    def member_indices(self) -> Tensor:
        """The members of all clusters, concatenated."""
        return self.indices[self.member_mask]


def find_decoder_neighbors(fused_step: FusedStep, seed: int = 0) -> DecoderNeighbors:
    """Find each latent's nearest decoder rows. In a large dictionary the search is approximate, and depends on `seed`.

    Two latents of a transcoder are similar only if their encoder rows are too, so there the cosine is the smaller of
    the decoder cosine and the encoder cosine.
    """
    model = fused_step.model
    w_dec = fused_step.optimizer.get_compute_weight("w_dec")
    indices, cosines = find_neighbors(w_dec, min(model.latents, NEIGHBOR_COUNT + 1), seed, model.shard)
    if model.layout.is_transcoder:
        cosines = cosines.minimum(_compute_encoder_cosines(model, indices))

    latent_indices = torch.arange(model.latents, device=w_dec.device)
    other_latent_mask = indices != latent_indices[:, None]
    # The largest cosine among n random directions in d dimensions is about sqrt(2 ln(n) / d).
    chance_cosine = CHANCE_COSINE_MARGIN * math.sqrt(2 * math.log(model.latents) / model.out_width)
    return DecoderNeighbors(indices, cosines.where(other_latent_mask, 0), chance_cosine)


def _compute_encoder_cosines(model: SAE, neighbor_indices: Tensor) -> Tensor:
    """Return the cosine between the encoder rows of each latent and of its neighbors, [latents, count]."""
    unit_w_enc = normalize(model.w_enc.detach(), dim=1)
    backend = model.shard.wrap_backend(get_inference_backend(unit_w_enc))

    def compute_chunk(latent_indices: Tensor, indices: Tensor) -> list[Tensor]:
        pairs = Codes.from_fixed_k(indices, unit_w_enc.new_zeros(indices.shape), model.latents)
        rows = model.shard.gather_rows(unit_w_enc, latent_indices)
        return [backend.sampled_matmul(pairs, rows, unit_w_enc).view_as(indices)]

    all_indices = torch.arange(model.latents, device=neighbor_indices.device)
    (cosines,) = apply_in_chunks(compute_chunk, QUERY_CHUNK_SIZE, all_indices, neighbor_indices)
    return cosines


def find_duplicates(neighbors: DecoderNeighbors, statistics: FiringStatistics) -> Tensor:
    """Return the mask, [latents], of the less frequent latent of each pair with nearly the same direction."""
    frequency_ranks = statistics.firing_counts.argsort(stable=True).argsort()
    is_less_frequent = frequency_ranks[:, None] < frequency_ranks[neighbors.indices]
    is_duplicate = neighbors.cosines > max(DUPLICATE_COSINE, neighbors.chance_cosine)
    return (is_less_frequent & is_duplicate).any(dim=1)


def find_weakest_latents(statistics: FiringStatistics, count: int) -> Tensor:
    """Return the indices of the `count` latents with the lowest utility, `E_j * (E_j / n_j)`.

    The second factor protects rare features: their `E_j` is small too, but they are strong when they fire.
    """
    utility = statistics.squared_activation_sums.square() / statistics.firing_counts.clamp_min(1)
    return utility.topk(count, largest=False).indices


def find_clusters(
    neighbors: DecoderNeighbors, statistics: FiringStatistics, excluded_mask: Tensor, related_mask: Tensor
) -> Clusters:
    """Find disjoint clusters of similar latents, in descending order of `sum over neighbors k of E_k * cosine_k`.

    Args:
        neighbors: The candidates for each latent's cluster.
        statistics: Provides `E`.
        excluded_mask: [latents], bool. The latents that must be in no cluster, such as the freed ones.
        related_mask: Shaped like `neighbors.indices`, bool. The neighbors that are already a parent or a child of the
            latent, and so are not in its cluster.
    """
    ignored_mask = related_mask | excluded_mask[neighbors.indices] | excluded_mask[:, None]
    cosines = neighbors.cosines.masked_fill(ignored_mask, 0)
    similar_mask = cosines > max(CLUSTER_COSINE, neighbors.chance_cosine)
    similar_mask &= cosines > CLUSTER_RELATIVE_COSINE * cosines.amax(dim=1, keepdim=True)

    # Each latent with a similar neighbor is the centre of one candidate cluster.
    neighbor_weights = statistics.squared_activation_sums[neighbors.indices] * cosines
    cluster_weights = neighbor_weights.where(similar_mask, 0).sum(dim=1)
    centres = cluster_weights.argsort(descending=True, stable=True)
    centres = centres[similar_mask.any(dim=1)[centres]]
    candidates = Clusters(
        indices=torch.cat([centres[:, None], neighbors.indices[centres]], dim=1),
        member_mask=pad(similar_mask[centres], (1, 0), value=True),
    )
    return find_disjoint_clusters(candidates, len(excluded_mask))


def find_disjoint_clusters(candidates: Clusters, latent_count: int) -> Clusters:
    """Return the candidates none of whose members is in an earlier candidate."""
    device = candidates.indices.device
    candidate_ranks = torch.arange(len(candidates), device=device)[:, None].expand_as(candidates.indices)
    first_candidate = candidates.indices.new_full((latent_count,), len(candidates))
    first_candidate.scatter_reduce_(0, candidates.member_indices, candidate_ranks[candidates.member_mask], "amin")
    conflict_mask = candidates.member_mask & (first_candidate[candidates.indices] != candidate_ranks)
    return candidates[~conflict_mask.any(dim=1)]


@torch.no_grad()
def initialize_parents(model: SAE, parent_indices: Tensor, clusters: Clusters, firing_rates: Tensor, x: Tensor) -> None:
    """Move each cluster's mean direction from its members to a new parent latent.

    A parent starts with its members' mean encoder norm, and with the sum of their firing rates.

    Args:
        model: The SAE, changed in place.
        parent_indices: [clusters]. The freed latents that become parents.
        clusters: Their children.
        firing_rates: [latents].
        x: [batch, d_in]. The samples from which the parents' biases are set.
    """
    member_mask = clusters.member_mask
    w_dec = model.shard.gather_rows(model.w_dec, clusters.indices)  # [clusters, padded size, d_out]
    w_enc = model.shard.gather_rows(model.w_enc, clusters.indices)  # [clusters, padded size, d_in]
    decoder_directions = normalize((w_dec * member_mask[:, :, None]).sum(dim=1), dim=1)
    encoder_directions = (w_enc * member_mask[:, :, None]).sum(dim=1)
    encoder_norms = (w_enc.norm(dim=2) * member_mask).sum(dim=1) / clusters.sizes
    parent_rates = (firing_rates[clusters.indices] * member_mask).sum(dim=1).clamp_max(MAX_PARENT_FIRING_RATE)
    initialize_latents(model, parent_indices, encoder_directions, decoder_directions, encoder_norms, x, parent_rates)

    member_rows = w_dec[member_mask]  # [members, d_out]
    parent_rows = decoder_directions.repeat_interleave(clusters.sizes, dim=0)
    remainders = member_rows - torch.linalg.vecdot(member_rows, parent_rows)[:, None] * parent_rows
    has_remainder = remainders.norm(dim=1, keepdim=True) > MIN_REMAINDER_NORM
    new_member_rows = torch.where(has_remainder, normalize(remainders, dim=1), member_rows)
    model.shard.set_rows(model.w_dec, clusters.member_indices, new_member_rows)
