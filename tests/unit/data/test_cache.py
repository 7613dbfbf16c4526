import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import sae
from tests.helpers.activations import make_indexed_rows, write_activation_cache

SHARD_FILE = "shard-00003.safetensors"
MANIFEST_FILE = "manifest.json"


def truncate_file(path, byte_count=1):
    path.write_bytes(path.read_bytes()[:-byte_count])


def test_cache_indexing_crosses_shards(sharded_cache):
    expected = make_indexed_rows(100_003).numpy()

    dataset = sae.open_activations(sharded_cache)

    assert len(dataset) == 100_003
    assert len(dataset.segments) == 10
    for index in (slice(None), slice(9000, 25_000), slice(-5, None), slice(7, 7), slice(None, None, -977), 3, -1):
        assert np.array_equal(dataset[index], expected[index])


@pytest.mark.parametrize(
    "file_name, corrupt_file, message",
    [
        (SHARD_FILE, truncate_file, SHARD_FILE),
        (SHARD_FILE, lambda path: save_file({"activations": make_indexed_rows(5)}, path), "the manifest lists"),
        (SHARD_FILE, lambda path: path.unlink(), SHARD_FILE),
        (MANIFEST_FILE, lambda path: path.write_text(json.dumps({"format": "sae-cache", "version": 5})), "Upgrade"),
        (MANIFEST_FILE, lambda path: path.write_text("[]"), "not a valid cache manifest"),
        (MANIFEST_FILE, lambda path: path.unlink(), "never finished"),
    ],
    ids=["truncated_shard", "wrong_shape", "missing_shard", "newer_version", "invalid_manifest", "missing_manifest"],
)
def test_open_cache_raises_when_corrupt(sharded_cache, file_name, corrupt_file, message):
    corrupt_file(sharded_cache / file_name)

    with pytest.raises(sae.UserError, match=message):
        sae.open_activations(sharded_cache)


def test_cache_read_raises_when_shard_is_truncated_after_opening(sharded_cache):
    dataset = sae.open_activations(sharded_cache)
    truncate_file(sharded_cache / "shard-00000.safetensors", byte_count=6)

    with pytest.raises(sae.UserError, match="truncated while in use"):
        dataset[:]


def test_cache_preserves_float32_range(tmp_path):
    expected = torch.tensor([[1e30, -7e4, 1e-20]])

    actual = sae.open_activations(write_activation_cache(tmp_path / "cache", expected))[:]

    assert_close(actual, expected, rtol=2**-8, atol=0)


def test_open_cache_accepts_touched_shard_but_not_replaced_shard(sharded_cache):
    dataset = sae.open_activations(sharded_cache)

    os.utime(sharded_cache / SHARD_FILE, (0, 0))
    assert torch.equal(dataset[:], make_indexed_rows(100_003))

    shutil.copyfile(sharded_cache / "shard-00002.safetensors", sharded_cache / SHARD_FILE)
    with pytest.raises(sae.UserError, match="replaced by another file"):
        dataset[:]
