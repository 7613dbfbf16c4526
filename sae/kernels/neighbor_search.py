"""The nearest neighbors of every row of a matrix: exact for few rows, and in O(n^1.5) dot products for many.

The approximate search is an inverted file. Some rows are drawn as pivots, and each row joins the lists of its
`LISTS_PER_ROW` nearest pivots, so similar rows probably share a list. The lists are concatenated and split into windows
of equal length, which bounds the cost however uneven the lists are, and each window is searched exactly.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae.kernels.backend import get_inference_backend
from sae.kernels.latent_shard import UNSHARDED, LatentShard
from sae.kernels.similarity import find_topk_similar
from sae.utils.chunking import apply_in_chunks

MAX_EXACT_ROWS = 2**15
LISTS_PER_ROW = 12
LISTS_PER_WINDOW = 2
"""The length of a window, in lists of mean length."""
QUERY_CHUNK_SIZE = 8192


class Neighbors(NamedTuple):
    """For each row, `k` distinct rows in no particular order. They usually include the row itself."""

    indices: Tensor
    """`[rows, k]`, int64."""
    cosines: Tensor
    """`[rows, k]`."""


def find_neighbors(weight: Tensor, k: int, seed: int = 0, shard: LatentShard = UNSHARDED) -> Neighbors:
    """Find the `k` rows of `weight` that have the largest cosine with each of its rows.

    Args:
        weight: `[local rows, width]`, with rows of unit norm.
        k: At most the number of rows.
        seed: Selects the pivots. A search with another seed misses other pairs.
        shard: How the rows are distributed. Every rank must call this function, and receives the whole result.
    """
    row_count = shard.latent_count if shard.distributed.is_distributed else len(weight)
    row_indices = torch.arange(row_count, device=weight.device)
    # A new tensor object, so that the CPU backend does not keep its int8 copy.
    weight = weight.detach()
    if row_count <= MAX_EXACT_ROWS:
        return _search_exactly(weight, row_indices, k, shard)

    neighbors = Neighbors(
        indices=row_indices.new_full((row_count, k), -1),
        cosines=weight.new_full((row_count, k), -math.inf, dtype=torch.promote_types(weight.dtype, torch.float32)),
    )
    for window in _build_windows(weight, row_indices, k, seed, shard):
        members = window.unique()
        rows = shard.gather_rows(weight, members)
        cosines, positions = find_topk_similar(rows, rows, k)
        _merge_neighbors(neighbors, members, Neighbors(members[positions], cosines))
    return neighbors


def _search_exactly(weight: Tensor, row_indices: Tensor, k: int, shard: LatentShard) -> Neighbors:
    backend = shard.wrap_backend(get_inference_backend(weight))
    zero_bias = torch.zeros_like(row_indices, dtype=torch.promote_types(weight.dtype, torch.float32))

    def search_chunk(query_indices: Tensor) -> Neighbors:
        nearest = backend.select_topk(shard.gather_rows(weight, query_indices), weight, zero_bias, k)
        return Neighbors(nearest.indices.view(-1, k), nearest.values.view(-1, k))

    return Neighbors(*apply_in_chunks(search_chunk, QUERY_CHUNK_SIZE, row_indices))


def _build_windows(weight: Tensor, row_indices: Tensor, k: int, seed: int, shard: LatentShard) -> tuple[Tensor, ...]:
    """Return the row indices of each window. A window has at least `k` distinct rows, and may repeat some."""
    row_count = len(row_indices)
    # With this many pivots, assigning the rows costs as much as searching the windows.
    pivot_count = min(row_count, round(LISTS_PER_ROW * math.sqrt(LISTS_PER_WINDOW * row_count)))
    pivot_indices = torch.from_numpy(np.random.default_rng(seed).choice(row_count, pivot_count, replace=False))
    pivots = shard.gather_rows(weight, pivot_indices.to(weight.device))
    # Without centering, the pivots nearest to the mean direction would attract most rows.
    pivots = normalize(pivots - pivots.mean(dim=0), dim=1)

    def assign_chunk(rows: Tensor) -> list[Tensor]:
        return [find_topk_similar(rows, pivots, LISTS_PER_ROW)[1]]

    (local_lists,) = apply_in_chunks(assign_chunk, QUERY_CHUNK_SIZE, weight)
    rows_by_list = shard.whole(local_lists).flatten().argsort(stable=True) // LISTS_PER_ROW
    return rows_by_list.tensor_split(min(pivot_count // LISTS_PER_WINDOW, row_count // k))


def _merge_neighbors(neighbors: Neighbors, row_indices: Tensor, candidates: Neighbors) -> None:
    """Update the rows `row_indices` of `neighbors` in place with those `candidates` that are nearer."""
    known_indices = neighbors.indices[row_indices]
    is_known = (candidates.indices[:, :, None] == known_indices[:, None, :]).any(dim=2)
    cosines = torch.cat([neighbors.cosines[row_indices], candidates.cosines.masked_fill(is_known, -math.inf)], dim=1)
    nearest = cosines.topk(known_indices.shape[1])
    neighbors.indices[row_indices] = torch.cat([known_indices, candidates.indices], dim=1).gather(1, nearest.indices)
    neighbors.cosines[row_indices] = nearest.values
