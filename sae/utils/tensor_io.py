"""Safetensors files with a JSON header and checksums that detect corruption.

The header is stored under one metadata key. Its `checksums` entry holds the checksum of each tensor, and its `seal`
entry holds the checksum of the rest of the header. The header checksum therefore identifies the entire file.
"""

import errno
import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from sae.errors import check_format_version, summarize_error
from sae.utils.filesystem import atomic_write
from sae.utils.json_io import JsonDict
from sae.utils.tensors import get_dtype_name

CHECKSUM_MISMATCH_MESSAGE = "checksum mismatch: its contents changed after it was written"
MIN_BYTES_FOR_THREADS = 2**23
"""Above this file size, checksums are computed in a thread pool."""
READ_BLOCK_BYTES = 2**18
"""A block of this size is still in L2 cache when its checksum is computed."""
SAFETENSORS_LENGTH_PREFIX_BYTES = 8
"""A safetensors file starts with the length of its JSON header, as a little-endian integer of this size."""

T = TypeVar("T")


def compute_tensor_checksum(tensor: Tensor) -> str:
    """Return the dtype, shape and CRC-32 of `tensor`, as in "float32 [4, 8] 99ec5efb". This format is stored."""
    raw_bytes = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return _format_tensor_checksum(tensor, crc32(raw_bytes.data))


def compute_json_checksum(value: Any) -> str:
    """Return the CRC-32 of `value` serialized as JSON, in hexadecimal. It depends on the order of keys."""
    return f"{crc32(json.dumps(value).encode()):08x}"


def read_tensor_offsets(path: Path) -> dict[str, int]:
    """Return each tensor's byte offset in its file. safetensors validates the header, but does not expose offsets."""
    with path.open("rb") as file:
        header_length = int.from_bytes(file.read(SAFETENSORS_LENGTH_PREFIX_BYTES), "little")
        header = json.loads(file.read(header_length))
        header.pop("__metadata__", None)
        return {name: file.tell() + entry["data_offsets"][0] for name, entry in header.items()}


def write_safetensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write `tensors` atomically, without checksums and without serializing the file in memory first."""
    unshared_tensors = _clone_shared_tensors(tensors)
    with atomic_write(path) as temporary_path:
        # safetensors makes its file readable by the owner only, so record the mode that the umask gives.
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        try:
            safetensors.torch.save_file(unshared_tensors, temporary_path, metadata)
        except SafetensorError as error:
            raise OSError(errno.EIO, summarize_error(error)) from error
        temporary_path.chmod(default_mode)


def write_checksummed_file(
    path: Path, header_key: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> str:
    """Write `tensors` atomically, with `header` under the metadata key `header_key`. Return the header checksum."""
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    total_bytes = sum(tensor.nbytes for tensor in cpu_tensors.values())
    checksums = _map_tensor_names(
        lambda name: compute_tensor_checksum(cpu_tensors[name]), list(cpu_tensors), total_bytes
    )
    full_header = {**header, "checksums": checksums}
    header_checksum = compute_json_checksum(full_header)
    full_header["seal"] = header_checksum
    # safetensors writes several metadata keys in random order. With one key, equal runs produce identical files.
    write_safetensors(path, cpu_tensors, {header_key: json.dumps(full_header)})
    return header_checksum


class ChecksummedFile:
    """A file from `write_checksummed_file`, open for reading.

    The header is verified on opening, and each tensor when it is read. Corruption raises `ValueError` or an error
    from safetensors, which callers convert with `translate_read_errors`.

    Args:
        path: The file to open.
        header_key: The metadata key that holds the header.
        latest_version: The highest format version to accept.
        first_checksummed_version: Files of lower versions may have no checksums.
        expected_checksum: The header checksum that another file records for this one, if any.
    """

    def __init__(
        self,
        path: Path,
        header_key: str,
        latest_version: int,
        first_checksummed_version: int = 1,
        expected_checksum: str | None = None,
    ) -> None:
        self._path = path
        self._file = safe_open(path, "pt")
        self._file_size = path.stat().st_size
        metadata = self._file.metadata() or {}
        self.header: JsonDict = dict(json.loads(metadata[header_key]))
        self.header_checksum: str = self.header.pop("seal", "")

        check_format_version(path, self.header["version"], latest_version)
        if self.header_checksum or self.header["version"] >= first_checksummed_version:
            self._verify_header(expected_checksum)

    def read_tensor(self, name: str) -> Tensor:
        """Return the tensor `name`, which is memory-mapped, after verifying its checksum."""
        tensor = self._file.get_tensor(name)
        self._verify_tensor(name, compute_tensor_checksum(tensor))
        return tensor

    def read_tensors(self) -> dict[str, Tensor]:
        """Apply `read_tensor` to every tensor."""
        return _map_tensor_names(self.read_tensor, list(self._file.keys()), self._file_size)

    def copy_tensors(self) -> dict[str, Tensor]:
        """Read every tensor into new memory and verify it, in one pass. The results do not depend on the file."""
        offsets = read_tensor_offsets(self._path)
        return _map_tensor_names(lambda name: self._copy_tensor(name, offsets[name]), list(offsets), self._file_size)

    def _copy_tensor(self, name: str, offset: int) -> Tensor:
        mapped_tensor = self._file.get_tensor(name)  # For its dtype and shape. None of its pages is accessed.
        raw_bytes = np.empty(mapped_tensor.nbytes, np.uint8)  # NumPy requests huge pages, and torch does not.
        crc = 0
        with self._path.open("rb") as file:
            file.seek(offset)
            for start in range(0, len(raw_bytes), READ_BLOCK_BYTES):
                block = raw_bytes[start : start + READ_BLOCK_BYTES].data
                if file.readinto(block) < len(block):
                    raise ValueError("it was truncated while it was being read")
                crc = crc32(block, crc)
        self._verify_tensor(name, _format_tensor_checksum(mapped_tensor, crc))
        storage = torch.from_numpy(raw_bytes).untyped_storage()
        return mapped_tensor.new_empty(0).set_(storage, 0, mapped_tensor.shape)

    def _verify_tensor(self, name: str, checksum: str) -> None:
        if self.header_checksum and checksum != self.header["checksums"][name]:
            raise ValueError(CHECKSUM_MISMATCH_MESSAGE)

    def _verify_header(self, expected_checksum: str | None) -> None:
        if self.header_checksum != compute_json_checksum(self.header):
            raise ValueError(CHECKSUM_MISMATCH_MESSAGE)
        if self.header["checksums"].keys() != set(self._file.keys()):
            raise ValueError(CHECKSUM_MISMATCH_MESSAGE)
        if expected_checksum is not None and self.header_checksum != expected_checksum:
            raise ValueError(
                f"it was replaced by another file (header checksum {self.header_checksum}, "
                f"expected {expected_checksum})"
            )


def _format_tensor_checksum(tensor: Tensor, crc: int) -> str:
    return f"{get_dtype_name(tensor.dtype)} {list(tensor.shape)} {crc:08x}"


def _clone_shared_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous tensors of which no two share storage, as safetensors requires."""
    owner_by_storage = {tensor.untyped_storage().data_ptr(): name for name, tensor in tensors.items()}
    owner_names = set(owner_by_storage.values())
    return {name: (tensor if name in owner_names else tensor.clone()).contiguous() for name, tensor in tensors.items()}


def _map_tensor_names(function: Callable[[str], T], names: list[str], total_bytes: int) -> dict[str, T]:
    """Return `{name: function(name)}`, computed in a thread pool if `total_bytes` is large."""
    if total_bytes <= MIN_BYTES_FOR_THREADS:
        return {name: function(name) for name in names}
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        return dict(zip(names, executor.map(function, names), strict=True))
