"""Datasets of contiguous rows in files, read directly into the output tensor, which is faster than memory mapping."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from sae.data.arrays import Array, get_torch_dtype, validate_activations
from sae.data.dataset import Activations, Segment
from sae.data.file_stamp import FileStamp
from sae.errors import UserError, translate_read_errors
from sae.utils.tensor_io import read_tensor_offsets

MAX_MEAN_GAP_BYTES = 2**12
"""Reading and discarding this many bytes costs less than another system call."""
MAX_SPAN_BYTES = 2**25
"""The most that is read at once with its gaps."""


@dataclass(frozen=True)
class FileSegment(Segment):
    """A C-contiguous array in native byte order that starts at `byte_offset` in a file."""

    stamp: FileStamp
    byte_offset: int

    @property
    def path(self) -> Path:
        return self.stamp.path

    @classmethod
    def from_mapped_array(cls, array: Array, path: Path, byte_offset: int) -> "FileSegment":
        """Describe `array`, which is stored in `path`, without keeping a reference to it."""
        return cls(tuple(array.shape), get_torch_dtype(array), FileStamp.from_path(path), byte_offset)

    def read_into(self, indices: np.ndarray, out: Tensor) -> None:
        # Only a dataset that mixes segment classes or dtypes calls this. The copy converts the dtype.
        out.copy_(FileDataset([self], str(self.path)).read_rows(indices))


class FileDataset(Activations):
    """A dataset whose segments are all `FileSegment`s of one dtype."""

    segments: Sequence[FileSegment]

    def _read_into(self, indices: np.ndarray, out: Tensor) -> None:
        if len(indices) == 0:
            return
        span = int(indices[-1] - indices[0]) + 1
        gap_count = np.count_nonzero(np.diff(indices) > 1)
        has_small_gaps = 0 < (span - len(indices)) * self.row_bytes <= MAX_MEAN_GAP_BYTES * gap_count
        if has_small_gaps and span * self.row_bytes <= MAX_SPAN_BYTES:
            span_rows = out.new_empty(span, out.shape[1])
            self._read_ranges(np.arange(indices[0], indices[0] + span), span_rows)
            torch.index_select(span_rows, 0, torch.from_numpy(indices - indices[0]), out=out)
        else:
            self._read_ranges(indices, out)

    def _read_ranges(self, indices: np.ndarray, out: Tensor) -> None:
        """Fill `out` with one read for each range of consecutive `indices`."""
        out_bytes = out.view(torch.uint8).numpy().reshape(-1).data
        for segment_index, reads in itertools.groupby(self._plan_reads(indices), itemgetter(0)):
            segment = self.segments[segment_index]
            with segment.path.open("rb", buffering=0) as file:
                for _, source_offset, out_start, out_stop in reads:
                    file.seek(segment.byte_offset + source_offset)
                    while out_start < out_stop:
                        byte_count = file.readinto(out_bytes[out_start:out_stop])
                        if not byte_count:
                            raise UserError(f"{segment.path} was truncated while in use.", "Write the file again.")
                        out_start += byte_count
            self._check_unchanged(segment_index)

    def _check_unchanged(self, segment_index: int) -> None:
        """Raise `UserError` if the file of a segment that has just been read changed since it was opened."""
        self.segments[segment_index].stamp.check_unchanged()

    def _plan_reads(self, indices: np.ndarray) -> list[list[int]]:
        """Merge consecutive `indices` into reads of `[segment_index, source_offset, out_start, out_stop]`, in bytes.

        This is vectorized over all files, because Python overhead per read limits the throughput of reader threads.
        """
        gap_boundaries = np.flatnonzero(np.diff(indices) != 1) + 1
        segment_boundaries = np.searchsorted(indices, self._segment_offsets)
        boundaries = np.union1d(gap_boundaries, segment_boundaries)
        segment_indices, local_indices = self._locate_rows(indices[boundaries[:-1]])
        out_offsets = boundaries * self.row_bytes
        columns = [segment_indices, local_indices * self.row_bytes, out_offsets[:-1], out_offsets[1:]]
        return np.stack(columns, axis=1).tolist()


def open_safetensors_segment(path: Path, raw_name: str | None = None) -> FileSegment:
    """Locate a tensor in a safetensors file.

    Args:
        path: The file.
        raw_name: The name of a tensor of any dtype. A one-dimensional tensor is opened as rows of width 1. By default,
            the file's only tensor is opened as activations, or the one named "activations".
    """
    with (
        translate_read_errors(f"Cannot read activations from {path}", "Write the file again."),
        safe_open(path, "pt") as file,
    ):
        if raw_name is None:
            names = list(file.keys())
            name = names[0] if len(names) == 1 else "activations"
            array = validate_activations(file.get_tensor(name), str(path))
        else:
            name = raw_name
            tensor = file.get_tensor(name)
            array = tensor[:, None] if tensor.ndim == 1 else tensor
        return FileSegment.from_mapped_array(array, path, read_tensor_offsets(path)[name])
