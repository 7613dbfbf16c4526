"""Activations whose rows can be identified after shuffling, and caches of them."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from sae.data.cache import CacheWriter
from sae.origin import SiteOrigin

DIGIT_WEIGHTS = 256 ** torch.arange(3)
CACHE_BATCH_SIZE = 999


def make_indexed_rows(row_count: int) -> Tensor:
    """Return rows, [row_count, 3], that hold the base-256 digits of their index, which are exact in bfloat16."""
    return (torch.arange(row_count)[:, None] // DIGIT_WEIGHTS % 256).float()


def decode_row_indices(batches: Iterable[Tensor]) -> list[int]:
    """Return the index of each row in batches of `make_indexed_rows`."""
    return (torch.cat(list(batches)).long() * DIGIT_WEIGHTS).sum(1).tolist()


def write_activation_cache(cache_directory: Path, rows: Tensor, dtype: str | None = None) -> Path:
    """Write `rows` as a cache in which every token id and position is zero."""
    writer = CacheWriter(cache_directory, dtype=dtype)
    for batch in rows.split(CACHE_BATCH_SIZE):
        zeros = torch.zeros(len(batch))
        writer.add_batch({"activations": batch, "token_ids": zeros, "positions": zeros})
    writer.finalize(SiteOrigin(model="m"))
    return cache_directory
