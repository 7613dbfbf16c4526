"""`Activations`, the random-access dataset, and the segments that it concatenates."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae.data.arrays import Array, get_torch_dtype, to_tensor, validate_activations
from sae.data.eval_split import get_evenly_spaced_indices
from sae.data.ground_truth import GroundTruth
from sae.data.token_index import TokenIndex
from sae.errors import UserError
from sae.layout import Layout
from sae.origin import Origin

MAPPED_WINDOW_BYTES = 2**25
"""Mapped pages count as resident memory until unmapped, so a file is mapped again for each window of this size."""
FINGERPRINT_BYTES = 2**27
"""The most data that a fingerprint reads."""
FINGERPRINT_BATCH_COUNT = 16


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of a dataset. The leading dimensions of `shape` are flattened into rows."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def __len__(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1]

    def read_into(self, indices: np.ndarray, out: Tensor) -> None:
        """Copy the rows at the ascending, segment-relative `indices` into `out`, [len(indices), width]."""
        raise NotImplementedError


@dataclass(frozen=True)
class ArraySegment(Segment):
    """A tensor or NumPy array with any strides, in memory or memory-mapped."""

    load_array: Callable[[], Array]
    """Called for every read, so that a mapped file is unmapped between reads."""

    @classmethod
    def from_loader(cls, load_array: Callable[[], Any], name: str, expected_width: int | None = None) -> "ArraySegment":
        """Validate the array that `load_array` returns, and keep only the function."""
        array = validate_activations(load_array(), name, expected_width)
        return cls(tuple(array.shape), get_torch_dtype(array), load_array)

    @classmethod
    def from_array(cls, array: Array, name: str, expected_width: int | None = None) -> "ArraySegment":
        """Validate and wrap `array`, without copying it."""
        return cls.from_loader(lambda: array, name, expected_width)

    def read_into(self, indices: np.ndarray, out: Tensor) -> None:
        is_range = len(self.shape) == 2 and len(indices) > 0 and (np.diff(indices) == 1).all()
        # A slice is a view, so its rows are copied only once.
        coordinates = slice(indices[0], indices[-1] + 1) if is_range else np.unravel_index(indices, self.shape[:-1])
        out.copy_(to_tensor(self.load_array()[coordinates]))


class Activations:
    """A random-access dataset of activation vectors, read lazily.

    `len()` is the number of rows. Indexing with an integer or a slice returns a float32 tensor.

    Attributes:
        name: What messages call the dataset.
        width: The number of columns, summed over the sites in `layout`.
        dtype: The stored dtype, or float32 if the segments differ.
        origin_record: How the activations were produced.
        tokens: The token of each row, if the dataset is a cache of a language model.
        bos_interval: In a SAELens cache whose sequences start with BOS, their length.
        truth: The ground-truth features, if the dataset is synthetic.
        default_eval_rows: The dataset's recommended number of evaluation rows, if it has one.
    """

    def __init__(
        self, segments: Sequence[Segment], name: str, origin: Origin | None = None, layout: Layout | None = None
    ) -> None:
        if not any(len(segment) for segment in segments):
            raise UserError(f"{name} has no rows.", "Pass activations of shape [rows, width].")
        self.segments = segments
        self.name = name
        self.width = segments[0].width
        self.dtype = get_common_dtype(segment.dtype for segment in segments)
        self.layout = layout or Layout((self.width,))
        self.origin_record = origin or Origin()
        self.tokens: TokenIndex | None = None
        self.bos_interval: int | None = None
        self.truth: GroundTruth | None = None
        self.default_eval_rows: int | None = None

        self._segment_offsets = np.cumsum([0, *map(len, segments)])
        window_rows = max(1, MAPPED_WINDOW_BYTES // self.row_bytes)
        self._window_offsets = np.union1d(self._segment_offsets, np.arange(0, len(self), window_rows))

    @staticmethod
    def from_arrays(
        arrays: Iterable[Array], name: str, origin: Origin | None = None, layout: Layout | None = None
    ) -> "Activations":
        """Concatenate arrays of equal width, without copying them."""
        segments: list[Segment] = []
        for array in arrays:
            expected_width = segments[0].width if segments else None
            segments.append(ArraySegment.from_array(array, name, expected_width))
        return Activations(segments, name, origin, layout)

    @property
    def origin(self) -> dict[str, Any]:
        """`origin_record` as a read-only dictionary."""
        return self.origin_record.to_read_only_dict()

    @property
    def row_bytes(self) -> int:
        """The size of one row in the stored dtype."""
        return self.width * self.dtype.itemsize

    def __len__(self) -> int:
        return int(self._segment_offsets[-1])

    def __repr__(self) -> str:
        return f"Activations({self.name!r}, rows={len(self)}, width={self.width})"

    def __getitem__(self, index: int | slice) -> Tensor:
        if not isinstance(index, slice):
            row_index = range(len(self))[index]  # Resolves a negative index, and raises IndexError.
            return self.read_rows(np.array([row_index]))[0].float()
        start, stop, step = index.indices(len(self))
        indices = np.arange(start, stop, step)
        if step < 0:
            return self.read_rows(indices[::-1]).float().flip(0)
        return self.read_rows(indices).float()

    def read_rows(self, indices: np.ndarray, out: Tensor | None = None) -> Tensor:
        """Return the rows at the ascending `indices`: [len(indices), width], on the CPU, in the stored dtype."""
        if out is None:
            out = torch.empty(len(indices), self.width, dtype=self.dtype)
        self._read_into(indices, out)
        return out

    def iterate_batches(self, batch_size: int, indices: np.ndarray | None = None) -> Iterator[Tensor]:
        """Yield the rows at the ascending `indices`, or all rows, in order."""
        row_count = len(self) if indices is None else len(indices)
        for start in range(0, row_count, batch_size):
            stop = min(row_count, start + batch_size)
            batch_indices = np.arange(start, stop) if indices is None else indices[start:stop]
            yield self.read_rows(batch_indices)

    def generate_on_device(self, indices: np.ndarray, device: torch.device) -> Tensor | None:
        """Return the rows at `indices` generated on `device`, or None if they must be read on the host."""
        return None

    def compute_fingerprint(self) -> str:
        """Return a checksum that identifies the data: of all rows, or of an evenly spaced sample if there are many."""
        sample_count = max(1, FINGERPRINT_BYTES // self.row_bytes)
        indices = get_evenly_spaced_indices(len(self), sample_count) if sample_count < len(self) else None
        batch_size = math.ceil(sample_count / FINGERPRINT_BATCH_COUNT)
        checksum = 0
        for batch in self.iterate_batches(batch_size, indices):
            checksum = zlib.crc32(batch.view(torch.uint8).numpy().data, checksum)
        return f"{checksum:08x}"

    def _read_into(self, indices: np.ndarray, out: Tensor) -> None:
        """Fill `out` with the rows at `indices`, one window at a time. Subclasses override this."""
        boundaries = np.searchsorted(indices, self._window_offsets)
        for window in np.flatnonzero(np.diff(boundaries)):
            selection = slice(boundaries[window], boundaries[window + 1])
            segment_index = np.searchsorted(self._segment_offsets, self._window_offsets[window], side="right") - 1
            local_indices = indices[selection] - self._segment_offsets[segment_index]
            self.segments[segment_index].read_into(local_indices, out[selection])

    def _locate_rows(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each of `indices`, the index of its segment and its index within that segment."""
        segment_indices = np.searchsorted(self._segment_offsets, indices, side="right") - 1
        return segment_indices, indices - self._segment_offsets[segment_indices]


def get_common_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Return the dtype that all of `dtypes` share, or float32 if they differ."""
    distinct_dtypes = set(dtypes)
    return distinct_dtypes.pop() if len(distinct_dtypes) == 1 else torch.float32
