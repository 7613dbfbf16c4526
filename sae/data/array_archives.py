"""Segments of .npz and HDF5 files, which can hold several named arrays."""

import math
import struct
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from sae.data.arrays import get_torch_dtype, to_tensor, validate_activations
from sae.data.dataset import ArraySegment, Segment
from sae.data.file_dataset import FileSegment
from sae.data.file_stamp import FileStamp
from sae.errors import UserError

DEFAULT_ARRAY_NAME = "activations"
ZIP_LOCAL_HEADER = struct.Struct("<26xHH")
"""The fixed part of a zip member's local header. It ends with the lengths of the name and of the extra field."""


@dataclass(frozen=True)
class Hdf5Segment(Segment):
    """The dataset `name` of an HDF5 file, which is read lazily."""

    stamp: FileStamp
    name: str

    def read_into(self, indices: np.ndarray, out: Tensor) -> None:
        import h5py

        self.stamp.check_unchanged()
        rows_per_item = math.prod(self.shape[1:-1])
        item_indices, inverse_indices = np.unique(indices // rows_per_item, return_inverse=True)
        # HDF5 reads slices much faster than lists of indices.
        ranges = np.split(item_indices, np.flatnonzero(np.diff(item_indices) != 1) + 1)
        with h5py.File(self.stamp.path, "r") as file:
            dataset = file[self.name]
            items = np.concatenate([dataset[run[0] : run[-1] + 1] for run in ranges])
        rows = items.reshape(-1, self.width)
        out.copy_(to_tensor(rows[inverse_indices * rows_per_item + indices % rows_per_item]))


def open_hdf5_segment(path: Path, name: str | None) -> Segment:
    """Open the dataset `name`, which may be a path through groups. `_select_array` describes the default."""
    import h5py

    stamp = FileStamp.from_path(path)
    with h5py.File(path, "r") as file:
        names: list[str] = []
        file.visit(names.append)
        datasets = {key: file[key] for key in names if isinstance(file[key], h5py.Dataset)}
        name = _select_array(path, {key: (value.ndim, value.dtype) for key, value in datasets.items()}, name)
        dataset = datasets[name]
        placeholder = np.broadcast_to(np.zeros((), dataset.dtype), dataset.shape)
    validate_activations(placeholder, str(path))
    return Hdf5Segment(placeholder.shape, get_torch_dtype(placeholder), stamp, name)


def open_npz_segment(path: Path, name: str | None) -> Segment:
    """Open the array `name`. It is read lazily, unless it is compressed or in another memory layout than C's."""
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        headers = {key: _read_npy_header(archive, member) for key, member in members.items()}
        name = _select_array(path, {key: (len(shape), dtype) for key, (shape, _, dtype, _) in headers.items()}, name)
        member = members[name]
        shape, is_fortran_order, dtype, header_bytes = headers[name]
        placeholder = validate_activations(np.broadcast_to(np.zeros((), dtype), shape), str(path))
        if member.compress_type != zipfile.ZIP_STORED or is_fortran_order or not dtype.isnative:
            with archive.open(member) as member_file:
                return ArraySegment.from_array(np.lib.format.read_array(member_file), str(path))

    with path.open("rb") as file:
        file.seek(member.header_offset)
        variable_bytes = sum(ZIP_LOCAL_HEADER.unpack(file.read(ZIP_LOCAL_HEADER.size)))
        return FileSegment.from_mapped_array(placeholder, path, file.tell() + variable_bytes + header_bytes)


def _read_npy_header(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """Return a member's shape, whether it is in Fortran order, its dtype, and the size of its header."""
    with archive.open(member) as file:
        major_version, _ = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if major_version == 1 else np.lib.format.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(file)
        return shape, is_fortran_order, dtype, file.tell()


def _select_array(path: Path, arrays: Mapping[str, tuple[int, np.dtype]], name: str | None) -> str:
    """Return `name`. The default is DEFAULT_ARRAY_NAME, or else the only array of float vectors.

    Args:
        arrays: The number of dimensions and the dtype of each array in the file.
    """
    if (name or DEFAULT_ARRAY_NAME) in arrays:
        return name or DEFAULT_ARRAY_NAME
    candidates = [key for key, (ndim, dtype) in arrays.items() if ndim >= 2 and dtype.kind == "f"]
    if not candidates:
        raise UserError(f"{path} has no array of floats of shape [rows, width].", "Save the activations in it.")
    if name is None and len(candidates) == 1:
        return candidates[0]
    problem = f"{path} has several arrays of activations." if name is None else f"{path} has no array {name!r}."
    raise UserError(problem, f"Open it with sae.open_activations(path, column=...), one of: {', '.join(candidates)}.")
