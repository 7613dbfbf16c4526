import pytest

from sae.data import cache, dataset
from tests.helpers.activations import make_indexed_rows, write_activation_cache


@pytest.fixture
def sharded_cache(tmp_path, monkeypatch):
    """A cache of 100,003 indexed rows in 10 shards, each but the last of 10,989 rows."""
    monkeypatch.setattr(cache, "SHARD_BYTES", 60_000)
    monkeypatch.setattr(dataset, "MAPPED_WINDOW_BYTES", 25_000)
    return write_activation_cache(tmp_path / "cache", make_indexed_rows(100_003))
