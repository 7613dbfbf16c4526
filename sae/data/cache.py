"""Writing and opening an activation cache: a directory of shards, and a manifest that is written last."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch import Tensor

from sae.data.cache_dataset import CacheDataset, Int8CacheDataset
from sae.data.cache_shard import (
    COLUMN_DTYPES,
    CORRUPT_SHARD_REMEDY,
    INT8_ROWS_KEY,
    open_shard,
    to_storage_dtypes,
    translate_shard_errors,
    write_shard,
)
from sae.data.dataset import Activations
from sae.data.file_dataset import FileDataset, FileSegment, open_safetensors_segment
from sae.data.int8_rows import get_packed_width
from sae.data.multi_site import join_sites
from sae.data.token_index import TOKENIZER_FILE, CacheTokenIndex
from sae.errors import UserError, check_format_version, translate_read_errors
from sae.origin import Origin, SiteOrigin
from sae.utils.filesystem import write_bytes_atomic
from sae.utils.json_io import read_json
from sae.utils.tensor_io import compute_json_checksum, compute_tensor_checksum

FORMAT_NAME = "sae-cache"
MANIFEST_FILE = "manifest.json"
CAPTURE_FILE = "capture.json"

# A manifest's version also identifies its kind.
NO_CHECKSUM_VERSION = 1
MULTI_SITE_VERSION = 2
SINGLE_SITE_VERSION = 3
INT8_VERSION = 4
LATEST_VERSION = INT8_VERSION

SHARD_BYTES = 2**26
MAX_EAGER_VERIFICATION_BYTES = 2**27
"""A cache up to this size is verified completely when it is opened. A larger one is verified as it is read."""


def get_rows_per_shard(width: int) -> int:
    """Return the row count at which a shard is written. Batches are not split, so a shard may exceed it."""
    return math.ceil(SHARD_BYTES / (width * COLUMN_DTYPES["activations"].itemsize))


def get_shard_path(cache_directory: Path, shard_index: int) -> Path:
    return cache_directory / f"shard-{shard_index:05}.safetensors"


class CacheWriter:
    """Writes the cache of one site.

    Args:
        cache_directory: Created when the first shard is written.
        model_fingerprint: Identifies the weights and the device type. It is stored in every shard.
        dtype: The stored dtype: "int8", or by default "bfloat16".

    Attributes:
        shard_count: The number of shards written or skipped, which is also the index of the next one.
    """

    def __init__(self, cache_directory: Path, model_fingerprint: str | None = None, dtype: str | None = None) -> None:
        self.cache_directory = cache_directory
        self.is_int8 = dtype == "int8"
        self.model_fingerprint = model_fingerprint
        self.shard_count = 0
        self._pending_batches: list[dict[str, Tensor]] = []
        self._pending_row_count = 0

    def add_batch(self, batch: Mapping[str, Tensor]) -> None:
        """Append rows, and write a shard if enough are pending.

        Args:
            batch: "activations", [rows, width], and optionally "token_ids" and "positions", each [rows].
        """
        row_count, width = batch["activations"].shape
        if row_count:
            self._pending_batches.append(to_storage_dtypes(batch))
        self._pending_row_count += row_count
        if self._pending_row_count >= get_rows_per_shard(width):
            self.flush()

    def flush(self) -> None:
        """Write the pending rows, if there are any, as the next shard."""
        if not self._pending_batches:
            return
        self.cache_directory.mkdir(exist_ok=True)
        path = get_shard_path(self.cache_directory, self.shard_count)
        write_shard(path, self._pending_batches, self.model_fingerprint, self.is_int8)
        self._pending_batches = []
        self._pending_row_count = 0
        self.shard_count += 1

    def skip_shard(self) -> None:
        """Advance past the next shard, because it exists or another rank writes it."""
        self.shard_count += 1

    def has_shard(self, shard_index: int, token_ids: Tensor) -> bool:
        """Return whether an interrupted capture already wrote the shard `shard_index`.

        Raises:
            UserError: The shard exists, but is from another model or holds other tokens than `token_ids`.
        """
        path = get_shard_path(self.cache_directory, shard_index)
        if not path.exists():
            return False
        header = open_shard(path).header
        if header["model"] != self.model_fingerprint:
            raise UserError(
                f"Cannot resume the cache: {path} has model fingerprint {header['model']!r}, "
                f"but the current model has {self.model_fingerprint!r}.",
                "Use the original --model and --device type, or pass a new --out directory.",
            )
        token_checksum = compute_tensor_checksum(token_ids.to(COLUMN_DTYPES["token_ids"]))
        if header["checksums"].get("token_ids") != token_checksum:
            raise UserError(
                f"Cannot resume the cache: the text no longer produces the tokens in {path}.",
                "Restore the original text, or pass a new --out directory.",
            )
        return True

    def finalize(self, site_origin: SiteOrigin, tokenizer_json: str | None = None) -> None:
        """Write the last shard and the manifest, which marks the cache as complete.

        Args:
            site_origin: How the activations were produced.
            tokenizer_json: The serialized tokenizer, with which reports decode tokens without the model.
        """
        self.flush()
        if self.shard_count == 0:
            raise UserError("The text produced no tokens to cache.", "Pass longer text, or see --keep-special.")
        if tokenizer_json:
            write_bytes_atomic(self.cache_directory / TOKENIZER_FILE, tokenizer_json.encode())
        shard_entries = []
        for shard_index in range(self.shard_count):
            path = get_shard_path(self.cache_directory, shard_index)
            shard = open_shard(path)
            row_count, width = shard.header["shape"]
            shard_entries.append({"file": path.name, "rows": row_count, "seal": shard.header_checksum})
        contents = {
            "origin": site_origin.to_dict(),
            "width": width,
            "shards": shard_entries,
            "seal": _compute_manifest_checksum(shard_entries),
        }
        _write_manifest(self.cache_directory, INT8_VERSION if self.is_int8 else SINGLE_SITE_VERSION, contents)


def write_multi_site_manifest(cache_directory: Path, inputs: Sequence[str], targets: Sequence[str]) -> None:
    """Combine the single-site caches in the subdirectories named by `inputs` and `targets` into one cache."""
    _write_manifest(cache_directory, MULTI_SITE_VERSION, {"inputs": inputs, "targets": targets})


def is_cache_complete(cache_directory: Path) -> bool:
    """Return whether the cache has all of its manifests and every shard that they list."""
    manifest_path = cache_directory / MANIFEST_FILE
    if not manifest_path.exists():
        return False
    with _translate_manifest_errors(manifest_path):
        manifest = read_json(manifest_path)
        shard_paths = [cache_directory / entry["file"] for entry in manifest.get("shards", ())]
        if not all(path.exists() for path in shard_paths):
            return False
        site_names = [*manifest.get("inputs", ()), *manifest.get("targets", ())]
        return all(is_cache_complete(cache_directory / name) for name in site_names)


def open_cache(cache_directory: Path, allow_multi_site: bool = True) -> Activations:
    """Open a complete cache. The sites of a multi-site cache cannot be multi-site caches themselves."""
    manifest_path = cache_directory / MANIFEST_FILE
    if not manifest_path.exists():
        raise UserError(
            f"{cache_directory} has no {MANIFEST_FILE}, so it is not a cache or its capture never finished.",
            "Pass an array file or a complete cache. `sae cache --resume` completes an interrupted capture.",
        )
    with _translate_manifest_errors(manifest_path):
        manifest = read_json(manifest_path)
        check_format_version(manifest_path, manifest["version"], LATEST_VERSION)
        if manifest["version"] == MULTI_SITE_VERSION and allow_multi_site:
            inputs = [open_cache(cache_directory / name, allow_multi_site=False) for name in manifest["inputs"]]
            targets = [open_cache(cache_directory / name, allow_multi_site=False) for name in manifest["targets"]]
            return join_sites(inputs, targets, str(cache_directory))
        return _open_single_site_cache(cache_directory, manifest)


def _open_single_site_cache(cache_directory: Path, manifest: dict[str, Any]) -> Activations:
    shard_paths = [cache_directory / entry["file"] for entry in manifest["shards"]]
    origin = Origin.from_dict(manifest["origin"])
    is_int8 = manifest["version"] == INT8_VERSION
    segments = [open_safetensors_segment(path, INT8_ROWS_KEY if is_int8 else None) for path in shard_paths]
    _check_shapes_and_dtypes(segments, manifest, get_packed_width(manifest["width"]) if is_int8 else manifest["width"])
    dataset: Activations
    if manifest["version"] == NO_CHECKSUM_VERSION:
        dataset = FileDataset(segments, str(cache_directory), origin)
    else:
        _verify_checksums(shard_paths, manifest)
        shard_checksums = [entry["seal"] for entry in manifest["shards"]]
        stored_rows = CacheDataset(segments, str(cache_directory), origin, shard_checksums)
        dataset = Int8CacheDataset(stored_rows, manifest["width"]) if is_int8 else stored_rows
    if origin.inputs[0].tokens is not False:
        dataset.tokens = CacheTokenIndex(cache_directory, shard_paths, [len(segment) for segment in segments])
    return dataset


def _check_shapes_and_dtypes(segments: Sequence[FileSegment], manifest: dict[str, Any], stored_width: int) -> None:
    for segment, entry in zip(segments, manifest["shards"], strict=True):
        expected_shape = (entry["rows"], stored_width)
        if segment.shape != expected_shape:
            raise UserError(
                f"{segment.path} has shape {segment.shape}, but the manifest lists {expected_shape}.",
                CORRUPT_SHARD_REMEDY,
            )
        if segment.dtype != segments[0].dtype:
            raise UserError(
                f"{segment.path} has dtype {segment.dtype}, but the first shard has {segments[0].dtype}.",
                CORRUPT_SHARD_REMEDY,
            )


def _verify_checksums(shard_paths: Sequence[Path], manifest: dict[str, Any]) -> None:
    """Verify the manifest and the shards' headers, and for a small cache also their tensors."""
    if manifest["seal"] != _compute_manifest_checksum(manifest["shards"]):
        raise ValueError("its list of shards does not match its checksum")
    total_bytes = sum(path.stat().st_size for path in shard_paths)
    for path, entry in zip(shard_paths, manifest["shards"], strict=True):
        shard = open_shard(path, expected_checksum=entry["seal"])
        if total_bytes <= MAX_EAGER_VERIFICATION_BYTES:
            with translate_shard_errors(path):
                shard.read_tensors()


def _compute_manifest_checksum(shard_entries: Sequence[Mapping[str, Any]]) -> str:
    return compute_json_checksum([entry["seal"] for entry in shard_entries])


def _write_manifest(cache_directory: Path, version: int, contents: Mapping[str, Any]) -> None:
    manifest = {"format": FORMAT_NAME, "version": version, **contents}
    write_bytes_atomic(cache_directory / MANIFEST_FILE, json.dumps(manifest, indent=1).encode())


def _translate_manifest_errors(manifest_path: Path) -> AbstractContextManager[None]:
    return translate_read_errors(f"{manifest_path} is not a valid cache manifest", "Run `sae cache` again.")
