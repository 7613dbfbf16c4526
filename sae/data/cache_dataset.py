"""The datasets over a cache's shards, which verify every row that they read."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from sae.data.cache_shard import (
    COLUMN_DTYPES,
    CORRUPT_SHARD_REMEDY,
    INT8_STATISTICS_KEY,
    ROW_CHECKSUMS_KEY,
    compute_row_checksums,
    open_shard,
    read_column,
)
from sae.data.dataset import Activations, Segment
from sae.data.file_dataset import FileDataset, FileSegment, open_safetensors_segment
from sae.data.int8_rows import dequantize_rows
from sae.errors import UserError
from sae.origin import Origin
from sae.utils.tensor_io import CHECKSUM_MISMATCH_MESSAGE, compute_json_checksum


class _RowChecksums(FileDataset):
    def _check_unchanged(self, segment_index: int) -> None:
        """Do nothing, because `CacheDataset` checks the same file."""


class CacheDataset(FileDataset):
    """The stored rows of one site, with one segment per shard.

    `shard_checksums` are those of the shards' headers, and so identify the data without reading it.
    """

    def __init__(
        self, segments: Sequence[FileSegment], name: str, origin: Origin, shard_checksums: Sequence[str]
    ) -> None:
        super().__init__(segments, name, origin)
        self._shard_checksums = shard_checksums
        checksum_segments = [open_safetensors_segment(segment.path, ROW_CHECKSUMS_KEY) for segment in segments]
        self._row_checksums = _RowChecksums(checksum_segments, name)

    def compute_fingerprint(self) -> str:
        return compute_json_checksum(self._shard_checksums)

    def _read_into(self, indices: np.ndarray, out: Tensor) -> None:
        super()._read_into(indices, out)
        self._verify_rows(indices, out)

    def _check_unchanged(self, segment_index: int) -> None:
        # A shard that was only touched or copied again is still valid, but another shard has valid rows too.
        segment = self.segments[segment_index]
        if segment.stamp.has_changed():
            open_shard(segment.path, expected_checksum=self._shard_checksums[segment_index])

    def _verify_rows(self, indices: np.ndarray, rows: Tensor) -> None:
        segment_indices, local_indices = self._locate_rows(indices)
        actual = compute_row_checksums(rows, local_indices)
        expected = self._row_checksums.read_rows(indices).numpy().view(np.uint32)[:, 0]
        mismatches = np.flatnonzero(actual != expected)
        if len(mismatches):
            path = self.segments[segment_indices[mismatches[0]]].path
            raise UserError(f"Cannot read {path}: {CHECKSUM_MISMATCH_MESSAGE}.", CORRUPT_SHARD_REMEDY)


class Int8CacheDataset(Activations):
    """Decodes `packed_rows`, the stored rows of an int8 cache, to activations of `width` columns."""

    def __init__(self, packed_rows: CacheDataset, width: int) -> None:
        segments = [Segment((len(segment), width), COLUMN_DTYPES["activations"]) for segment in packed_rows.segments]
        super().__init__(segments, packed_rows.name, packed_rows.origin_record)
        self._packed_rows = packed_rows
        # The copies release the files' memory maps.
        self._statistics = [read_column(segment.path, INT8_STATISTICS_KEY).clone() for segment in packed_rows.segments]

    def compute_fingerprint(self) -> str:
        return self._packed_rows.compute_fingerprint()

    def _read_into(self, indices: np.ndarray, out: Tensor) -> None:
        packed_rows = self._packed_rows.read_rows(indices)
        boundaries = np.searchsorted(indices, self._segment_offsets)
        for shard_index in np.flatnonzero(np.diff(boundaries)):
            selection = slice(boundaries[shard_index], boundaries[shard_index + 1])
            dequantize_rows(packed_rows[selection], self._statistics[shard_index], out[selection])
