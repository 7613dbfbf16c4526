import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from sae.kernels import neighbor_search
from sae.kernels.neighbor_search import find_neighbors


@pytest.fixture
def approximate_search(monkeypatch):
    monkeypatch.setattr(neighbor_search, "MAX_EXACT_ROWS", 100)


def make_similar_pairs(pair_count, width):
    """Return unit rows in which rows `i` and `i + pair_count` have a cosine of about 0.8."""
    torch.manual_seed(0)
    shared = torch.randn(pair_count, width).repeat(2, 1)
    return normalize(shared + 0.5 * torch.randn(2 * pair_count, width), dim=1)


def assert_valid(neighbors, weight):
    assert (neighbors.indices.sort().values.diff() > 0).all()
    assert (neighbors.indices >= 0).all()
    assert_close(neighbors.cosines, torch.linalg.vecdot(weight[:, None], weight[neighbors.indices]))


def test_find_neighbors_is_exact_for_few_rows(monkeypatch):
    monkeypatch.setattr(neighbor_search, "QUERY_CHUNK_SIZE", 37)
    weight = make_similar_pairs(50, 16)

    neighbors = find_neighbors(weight, 4)

    assert_valid(neighbors, weight)
    assert torch.equal(neighbors.indices.sort().values, (weight @ weight.T).topk(4).indices.sort().values)


def test_approximate_search_finds_similar_pairs(approximate_search):
    weight = make_similar_pairs(2048, 64)

    neighbors = find_neighbors(weight, 4)

    assert_valid(neighbors, weight)
    partners = torch.arange(4096).roll(2048)
    assert (neighbors.indices == partners[:, None]).any(dim=1).float().mean() > 0.97


def test_approximate_search_bounds_cost_for_identical_rows(approximate_search, monkeypatch):
    weight = torch.full((4096, 16), 0.25)
    dot_product_counts = []
    search = neighbor_search.find_topk_similar

    def count_and_search(queries, keys, k):
        dot_product_counts.append(len(queries) * len(keys))
        return search(queries, keys, k)

    monkeypatch.setattr(neighbor_search, "find_topk_similar", count_and_search)

    neighbors = find_neighbors(weight, 4)

    assert_valid(neighbors, weight)
    assert sum(dot_product_counts) < 3 * neighbor_search.LISTS_PER_ROW * len(weight) ** 1.5
