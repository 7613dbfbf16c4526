"""The file format of one cache shard.

Each row has its own checksum, so the cost of verification is proportional to the rows that are read.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from sae.data.int8_rows import compute_column_statistics, quantize_rows
from sae.errors import translate_read_errors
from sae.utils.tensor_io import ChecksummedFile, write_checksummed_file

HEADER_KEY = "shard"
SHARD_VERSION = 1
ROW_CHECKSUMS_KEY = "checks"
INT8_ROWS_KEY = "int8_rows"
INT8_STATISTICS_KEY = "int8_statistics"
COLUMN_DTYPES = {
    "activations": torch.bfloat16,  # It has the range of float32, so activations neither overflow nor underflow.
    "token_ids": torch.int32,
    "positions": torch.int32,
}
CORRUPT_SHARD_REMEDY = (
    "Copy the shard again or recreate the cache. `sae cache --resume` replaces a shard that you delete."
)


def to_storage_dtypes(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the columns of `batch` that a shard stores, on the CPU and in their stored dtypes."""
    return {name: batch[name].to("cpu", dtype) for name, dtype in COLUMN_DTYPES.items() if name in batch}


def write_shard(
    path: Path, batches: Sequence[Mapping[str, Tensor]], model_fingerprint: str | None, is_int8: bool
) -> None:
    """Concatenate `batches`, which are results of `to_storage_dtypes`, and write them with their checksums."""
    tensors = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    activations = tensors["activations"]
    stored_rows = activations
    if is_int8:
        statistics = compute_column_statistics(activations)
        stored_rows = quantize_rows(tensors.pop("activations"), statistics)
        tensors |= {INT8_ROWS_KEY: stored_rows, INT8_STATISTICS_KEY: statistics}
    row_checksums = compute_row_checksums(stored_rows, np.arange(len(stored_rows)))
    tensors[ROW_CHECKSUMS_KEY] = torch.from_numpy(row_checksums.view(np.int32))
    header = {"version": SHARD_VERSION, "shape": activations.shape, "model": model_fingerprint}
    write_checksummed_file(path, HEADER_KEY, header, tensors)


def compute_row_checksums(rows: Tensor, local_indices: np.ndarray) -> np.ndarray:
    """Return `(sum of the row's 32-bit words + local_index + 1) mod 2^32` for each row, as uint32.

    The sum detects any single changed byte, and runs at memory bandwidth. The index detects a moved or zeroed row.

    Args:
        rows: [rows, width]. If a row ends in half a word, that is added as a 16-bit word.
        local_indices: The index of each row within its shard, [rows].
    """
    content = rows.contiguous().view(torch.uint8).numpy()
    row_bytes = content.shape[1]
    aligned_bytes = row_bytes - row_bytes % 4
    checksums = content[:, :aligned_bytes].view("<u4").sum(1, dtype=np.uint32)
    if aligned_bytes < row_bytes:
        checksums += content[:, aligned_bytes:].view("<u2").sum(1, dtype=np.uint32)
    return checksums + (local_indices + 1).astype(np.uint32)


def translate_shard_errors(path: Path) -> AbstractContextManager[None]:
    """Return a context manager that raises any failure to read the shard `path` as a UserError."""
    return translate_read_errors(f"Cannot read {path}", CORRUPT_SHARD_REMEDY)


def open_shard(path: Path, expected_checksum: str | None = None) -> ChecksummedFile:
    """Open a shard and verify its header. `expected_checksum` is the header checksum that the manifest lists."""
    with translate_shard_errors(path):
        return ChecksummedFile(path, HEADER_KEY, SHARD_VERSION, expected_checksum=expected_checksum)


def read_column(path: Path, name: str) -> Tensor:
    """Read the tensor `name` from a shard, and verify it if the shard has checksums."""
    with translate_shard_errors(path), safe_open(path, "pt") as file:
        if not file.metadata():  # The shards of a version 1 cache have no header.
            return file.get_tensor(name)
        return open_shard(path).read_tensor(name)
