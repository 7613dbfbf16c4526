"""Nearest neighbors and optimal assignment between two sets of unit vectors, without the full cosine matrix."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from sae.utils.chunking import apply_in_chunks, get_chunk_size

CANDIDATE_COUNT = 128
"""The number of nearest neighbors among which the assignment solver chooses a vector's match."""
COST_RESOLUTION = 10**6
"""Costs are scaled by this and rounded, because the solver can cycle on fractional costs that nearly tie."""
CHANCE_SEED = 0xC4A9CE
"""The seed of the random baseline. It is arbitrary, so that no dictionary is likely to share it."""
UNMATCHED = -1


def find_nearest(queries: Tensor, keys: Tensor, k: int = 1, absolute: bool = False) -> tuple[Tensor, Tensor]:
    """Find the `k` keys with the largest cosine to each query.

    Args:
        queries: Unit vectors, [query_count, width].
        keys: Unit vectors, [key_count, width].
        k: The number of neighbors. It is limited to `key_count`.
        absolute: Use the absolute value of the cosine.

    Returns:
        The cosines in descending order and the indices of their keys, both [query_count, k] and on the CPU.
    """

    def find_in_chunk(query_chunk: Tensor) -> tuple[Tensor, Tensor]:
        cosines = query_chunk @ keys.T
        if absolute:
            cosines.abs_()
        return cosines.topk(min(k, len(keys)))

    cosines, key_indices = apply_in_chunks(find_in_chunk, get_chunk_size(keys), queries)
    return cosines.cpu(), key_indices.cpu()


def match_directions(queries: Tensor, keys: Tensor, absolute: bool = False) -> tuple[Tensor, Tensor]:
    """Find the one-to-one assignment with the largest sum of cosines. Only positive cosines are matched.

    Each vector of the smaller set is matched among its `CANDIDATE_COUNT` nearest neighbors. The procedure repeats on
    the unmatched vectors, because all candidates of a vector may have been assigned to others.

    Args:
        queries: Unit vectors, [query_count, width].
        keys: Unit vectors, [key_count, width].
        absolute: Use the absolute value of the cosine.

    Returns:
        cosines: [query_count], the cosine of each query with its key, or 0 if it has none.
        matched_keys: [query_count], the index of that key, or `UNMATCHED`.
    """
    cosines = torch.zeros(len(queries))
    matched_keys = torch.full((len(queries),), UNMATCHED)
    free_queries = torch.arange(len(queries))
    free_keys = torch.arange(len(keys))
    while len(free_queries) > 0 and len(free_keys) > 0:
        if len(free_queries) <= len(free_keys):
            query_offsets, key_offsets, new_cosines = _solve_assignment(
                queries[free_queries], keys[free_keys], absolute
            )
        else:
            key_offsets, query_offsets, new_cosines = _solve_assignment(
                keys[free_keys], queries[free_queries], absolute
            )
        if len(new_cosines) == 0:
            break
        query_indices = free_queries[query_offsets]
        cosines[query_indices] = new_cosines
        matched_keys[query_indices] = free_keys[key_offsets]
        free_queries = free_queries[matched_keys[free_queries] == UNMATCHED]
        free_keys = free_keys[~torch.isin(free_keys, matched_keys)]
    return cosines, matched_keys


def compute_chance_cosine(queries: Tensor, key_count: int) -> float:
    """Return the mean cosine that `match_directions` gives `queries` against `key_count` random directions."""
    gaussian = np.random.default_rng(CHANCE_SEED).standard_normal((key_count, queries.shape[1]), np.float32)
    random_keys = normalize(torch.from_numpy(gaussian).to(queries), dim=1)
    cosines, _ = match_directions(queries, random_keys)
    return cosines.mean().item()


def _solve_assignment(smaller: Tensor, larger: Tensor, absolute: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Match on the sparse graph of candidates. Return each pair's index in `smaller`, index in `larger` and cosine."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    cosines, candidates = find_nearest(smaller, larger, CANDIDATE_COUNT, absolute)

    # The solver matches every row, so each row gets a private dummy column with cosine 0, meaning "unmatched".
    dummy_columns = len(larger) + torch.arange(len(smaller))[:, None]
    columns = torch.cat([candidates, dummy_columns], dim=1).int()
    # The cost is 2 - cosine rather than 1 - cosine, because the solver treats a zero as a missing edge.
    costs = (COST_RESOLUTION * (2 - pad(cosines.double(), (0, 1)))).round()
    row_offsets = np.arange(len(smaller) + 1, dtype=np.int32) * columns.shape[1]
    graph = csr_array(
        (costs.flatten().numpy(), columns.flatten().numpy(), row_offsets),
        shape=(len(smaller), len(larger) + len(smaller)),
    )
    _, assigned_columns = min_weight_full_bipartite_matching(graph)

    assigned = torch.from_numpy(assigned_columns).long()
    is_match = (candidates == assigned[:, None]) & (cosines > 0)
    smaller_indices, candidate_ranks = is_match.nonzero(as_tuple=True)
    return smaller_indices, assigned[smaller_indices], cosines[smaller_indices, candidate_ranks]
