"""Datasets of array files: .npy, .safetensors, .pt, .npz and HDF5."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from sae.data.array_archives import open_hdf5_segment, open_npz_segment
from sae.data.arrays import Array, validate_activations
from sae.data.dataset import Activations, ArraySegment, Segment
from sae.data.file_dataset import FileDataset, FileSegment, open_safetensors_segment
from sae.data.file_stamp import FileStamp
from sae.errors import UserError, translate_read_errors
from sae.utils.torch_pickle import load_torch_file

MAX_NUMBER_DIGITS = 20
"""Numbers in file names are padded to this length for sorting."""


def _open_npy_segment(path: Path) -> Segment:
    load_array = partial(np.load, path, mmap_mode="r")
    array = load_array()
    validate_activations(array, str(path))
    if array.flags.c_contiguous and array.dtype.isnative:
        return FileSegment.from_mapped_array(array, path, array.offset)
    return _open_mapped_segment(path, load_array)


def _open_pt_segment(path: Path) -> Segment:
    return _open_mapped_segment(path, partial(load_torch_file, path, mmap=True))


def _open_mapped_segment(path: Path, load_array: Callable[[], Array]) -> Segment:
    stamp = FileStamp.from_path(path)

    def load_unchanged_array() -> Array:
        stamp.check_unchanged()
        return load_array()

    return ArraySegment.from_loader(load_unchanged_array, str(path))


SEGMENT_READERS: dict[str, Callable[[Path], Segment]] = {
    ".npy": _open_npy_segment,
    ".safetensors": open_safetensors_segment,
    ".pt": _open_pt_segment,
}
ARCHIVE_READERS: dict[str, Callable[[Path, str | None], Segment]] = {
    ".npz": open_npz_segment,
    ".h5": open_hdf5_segment,
    ".hdf5": open_hdf5_segment,
}
"""These also take the name of an array. The two tables cover `sae.config.schemas.ARRAY_SUFFIXES`."""


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in SEGMENT_READERS or is_archive_file(path)


def is_archive_file(path: Path) -> bool:
    return path.suffix.lower() in ARCHIVE_READERS


def list_array_files(directory: Path) -> list[Path]:
    """Return the array files in `directory`, except hidden ones, in natural order: part-9 precedes part-10."""
    paths = [path for path in directory.iterdir() if is_array_file(path) and not path.name.startswith(".")]
    # Archives beside plain arrays usually hold their metadata.
    paths = [path for path in paths if not is_archive_file(path)] or paths
    return sorted(paths, key=_get_natural_sort_key)


def _get_natural_sort_key(path: Path) -> str:
    return re.sub(r"\d+", lambda match: match[0].zfill(MAX_NUMBER_DIGITS), path.name.lower())


def open_array_files(paths: Sequence[Path], name: str, array_name: str | None = None) -> Activations:
    """Concatenate the rows of the files `paths`, which must have equal widths. Archives provide `array_name`."""
    segments: list[Segment] = []
    for path in paths:
        with translate_read_errors(f"Cannot read {path}", "Save it again as a single array of floats."):
            suffix = path.suffix.lower()
            segment = (
                ARCHIVE_READERS[suffix](path, array_name) if is_archive_file(path) else SEGMENT_READERS[suffix](path)
            )
        if segments and segment.width != segments[0].width:
            raise UserError(
                f"{path} has width {segment.width}, but {paths[0]} has width {segments[0].width}.",
                "Pass the files of a single site.",
            )
        segments.append(segment)
    if all(isinstance(segment, FileSegment) and segment.dtype == segments[0].dtype for segment in segments):
        return FileDataset(segments, name)
    return Activations(segments, name)
