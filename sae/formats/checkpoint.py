"""The files of a checkpoint. `sae.runs` decides when they are written and read.

    checkpoints/step-000000044/
        position.safetensors            the data loader's state, and the checksum of each state file
        state.safetensors               a trainer's replicated state, and the checksum of each row file
        latents-000000000.safetensors   row files: the weight matrices and their optimizer state, from that latent on

A cross-layer transcoder's decoder has more rows than latents, so its row files follow those of the encoder.
A sweep has one subdirectory of state and row files per run. The chain of checksums detects a file that belongs to
another checkpoint. A directory gets its final name only when it is complete.
"""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sae.errors import translate_read_errors
from sae.formats import native
from sae.models import SAE, WEIGHT_MATRIX_NAMES
from sae.utils.filesystem import PARTIAL_SUFFIX
from sae.utils.tensor_io import ChecksummedFile, write_checksummed_file

DIRECTORY_NAME = "checkpoints"
POSITION_FILE_NAME = "position.safetensors"
STATE_FILE_NAME = "state.safetensors"
HEADER_KEY = "checkpoint"
FORMAT_VERSION = 2
"""Version 2 added `normaliser.column_gains`, without which the weights would be converted to the wrong units."""
CHECKPOINTS_TO_KEEP = 2
MAX_ROW_FILE_BYTES = 2**27
"""Bounds host memory, because a row file is read and written in one piece."""

RowFile = tuple[int, int, str]
"""The first latent of a row file, its end (exclusive), and its checksum."""


def get_checkpoint_directory(run_directory: Path, step: int) -> Path:
    """Return the path of the checkpoint at `step`."""
    return run_directory / DIRECTORY_NAME / f"step-{step:09}"


def list_checkpoints(run_directory: Path) -> list[Path]:
    """Return the directories of the run's complete checkpoints, oldest first."""
    candidates = (run_directory / DIRECTORY_NAME).glob("step-*")
    checkpoints = [path for path in candidates if re.fullmatch(r"step-\d+", path.name)]
    return sorted(checkpoints, key=lambda path: int(path.name.removeprefix("step-")))


def prune_checkpoints(run_directory: Path, keep_count: int) -> None:
    """Delete all partial checkpoints, and all complete ones except the latest `keep_count`."""
    newest_first = list_checkpoints(run_directory)[::-1]
    for path in newest_first[keep_count:]:
        # Rename first, so that an interrupted deletion leaves nothing that looks complete.
        partial_path = path.with_name(path.name + PARTIAL_SUFFIX)
        shutil.rmtree(partial_path, ignore_errors=True)
        path.replace(partial_path)
    for partial_path in (run_directory / DIRECTORY_NAME).glob(f"step-*{PARTIAL_SUFFIX}"):
        shutil.rmtree(partial_path, ignore_errors=True)


def write_state(path: Path, state: Mapping[str, Any]) -> str:
    """Write `state`, whose values are tensors or JSON values, and return the file's checksum."""
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    json_values = {name: value for name, value in state.items() if name not in tensors}
    # Stored as a tensor, because the log of a long run can exceed the safetensors limit on header size.
    tensors["json"] = torch.frombuffer(bytearray(json.dumps(json_values).encode()), dtype=torch.uint8)
    return write_checksummed_file(path, HEADER_KEY, {"version": FORMAT_VERSION}, tensors)


def read_state(path: Path, expected_checksum: str | None = None) -> dict[str, Any]:
    """Read a file from `write_state`. Raise UserError if it is corrupt or does not have `expected_checksum`."""
    with translate_checkpoint_errors(path):
        file = ChecksummedFile(path, HEADER_KEY, FORMAT_VERSION, expected_checksum=expected_checksum)
        tensors = file.read_tensors()
        json_tensor = tensors.pop("json")
        return json.loads(json_tensor.numpy().tobytes()) | tensors


def write_latent_rows(directory: Path, tensors: Mapping[str, Tensor], first_latent: int) -> list[RowFile]:
    """Write `tensors`, whose row i belongs to latent `first_latent + i`, as row files in `directory`."""
    row_count = _get_row_count(tensors)
    total_bytes = sum(tensor.nbytes for tensor in tensors.values())
    rows_per_file = max(1, MAX_ROW_FILE_BYTES * row_count // total_bytes)
    row_files = []
    for start in range(0, row_count, rows_per_file):
        end = min(row_count, start + rows_per_file)
        rows = {name: tensor[start:end] for name, tensor in tensors.items()}
        checksum = write_state(_get_row_file_path(directory, first_latent + start), rows)
        row_files.append((first_latent + start, first_latent + end, checksum))
    return row_files


def read_latent_rows(
    directory: Path, row_files: Sequence[RowFile], destinations: Mapping[str, Tensor], first_latent: int
) -> None:
    """Fill `destinations`, whose row i belongs to latent `first_latent + i`, from the row files that overlap them.

    The files may have been written with any world size.
    """
    end_latent = first_latent + _get_row_count(destinations)
    for file_start, file_end, checksum in row_files:
        overlap_start = max(first_latent, file_start)
        overlap_end = min(end_latent, file_end)
        if overlap_start >= overlap_end:
            continue
        stored = read_state(_get_row_file_path(directory, file_start), checksum)
        source_rows = slice(overlap_start - file_start, overlap_end - file_start)
        destination_rows = slice(overlap_start - first_latent, overlap_end - first_latent)
        for name, destination in destinations.items():
            destination[destination_rows] = stored[name][source_rows]


def read_sae(directory: Path) -> SAE:
    """Return the SAE of a checkpoint, with the input normalization folded in so that it takes raw activations."""
    state = read_state(directory / STATE_FILE_NAME)
    state |= _read_weight_matrices(directory, state["rows"])
    tensors = {name: state[f"model.{name}"] for name in state["sae_tensors"]}
    model = native.build_sae(state["sae"], tensors)
    if "normaliser.column_gains" in state:
        model.fold_column_gains(state["normaliser.column_gains"])
    model.fold_input_normalization(state["normaliser.centre"], state["normaliser.scales"])
    return model


def translate_checkpoint_errors(path: Path) -> AbstractContextManager[None]:
    """Return a context that converts errors in reading `path` to a UserError that names its checkpoint."""
    step_directories = (directory for directory in (path, *path.parents) if directory.parent.name == DIRECTORY_NAME)
    step_directory = next(step_directories, path.parent)
    return translate_read_errors(
        f"Cannot read {path}", f"Copy it again, or remove {step_directory} to resume from the previous checkpoint."
    )


def _read_weight_matrices(directory: Path, row_files: Sequence[RowFile]) -> dict[str, Tensor]:
    """Return the unsharded weight matrices under their checkpoint keys. A tied SAE has no `model.w_enc`."""
    chunks: dict[str, list[Tensor]] = {f"model.{name}": [] for name in WEIGHT_MATRIX_NAMES}
    for start, _, checksum in sorted(row_files):
        stored = read_state(_get_row_file_path(directory, start), checksum)
        for key in chunks.keys() & stored.keys():
            chunks[key].append(stored[key])
    return {key: torch.cat(key_chunks) for key, key_chunks in chunks.items() if key_chunks}


def _get_row_count(tensors: Mapping[str, Tensor]) -> int:
    return len(next(iter(tensors.values())))


def _get_row_file_path(directory: Path, first_latent: int) -> Path:
    return directory / f"latents-{first_latent:09}.safetensors"
