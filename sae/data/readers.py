"""Conversion of the paths and objects that users pass as data into a dataset or a stream."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae.config.fields import StrPath
from sae.config.schemas import ARRAY_SUFFIXES
from sae.config.toml_io import read_world_config
from sae.data import arrow
from sae.data.array_files import is_archive_file, is_array_file, list_array_files, open_array_files
from sae.data.arrays import Array, is_float_array, to_tensor, validate_activations
from sae.data.cache import CAPTURE_FILE, MANIFEST_FILE, get_shard_path, open_cache
from sae.data.dataset import Activations
from sae.data.ground_truth import GroundTruth
from sae.data.multi_site import join_sites
from sae.data.synthetic.toy_dataset import ToyDataset
from sae.data.synthetic.toy_model import TOY_FILE, Toy, is_toy_directory
from sae.data.synthetic.world import World
from sae.errors import UserError, translate_read_errors
from sae.utils.filesystem import LOCK_FILE_NAME

ActivationSource = StrPath | Activations | Array | Toy
"""The activations of one site, with random access."""
Data = ActivationSource | Iterable[Array] | Sequence[StrPath | Activations] | Mapping[str, ActivationSource]
"""Everything that a `data` or `target` argument accepts."""

NON_ARRAY_DIRECTORY_MARKERS = (
    MANIFEST_FILE,
    CAPTURE_FILE,
    LOCK_FILE_NAME,
    "config.json",
    "cfg.json",
    "sae.safetensors",
)
"""Files that identify a cache, a model or a run, whose tensor files must not be read as plain arrays."""


def open_activations(path: StrPath, column: str | None = None) -> Activations:
    """Open stored activations. Rows are read lazily.

    Args:
        path: A cache, an array file, a directory of array files, a saved `datasets` dataset, a toy model's
            directory, or the TOML file of a `World`.
        column: The column to read from a saved dataset that has several columns of float vectors, or the array
            to read from .npz or HDF5 files that have several.

    Returns:
        A dataset with `len()`, `width` and `origin`, whose slices are float32 tensors of shape [rows, width].
    """
    path = Path(path).expanduser().absolute()
    if not path.exists():
        raise UserError(f"{path} does not exist.", "Pass a directory written by `sae cache`, or an array file.")

    toy_directory = path.parent if path.name == TOY_FILE else path
    if is_toy_directory(toy_directory):
        return ToyDataset(Toy.load(toy_directory), str(toy_directory))
    toy_subdirectories = sorted(path.glob("sparsity=*"))
    if toy_subdirectories:
        raise UserError(f"{path} contains several toy models.", f"Pass one of them, such as {toy_subdirectories[0]}.")

    if (path / arrow.STATE_FILE).exists():
        return arrow.open_saved_arrow_dataset(path, column)
    if column:
        array_paths = list_array_files(path) if path.is_dir() else [path]
        if array_paths and is_archive_file(array_paths[0]):
            return open_array_files(array_paths, str(path), column)
        raise UserError(
            f"{path} is not a saved dataset, .npz or HDF5 file, so it has no columns.", f"Omit column={column!r}."
        )

    if path.is_dir():
        return _open_directory(path)
    if path.suffix.lower() == ".toml":
        return World(**read_world_config(path))
    if not is_array_file(path):
        raise UserError(
            f"{path} is not a {', '.join(ARRAY_SUFFIXES)} or .toml file.",
            "Pass such a file, or create a cache with `sae cache`.",
        )
    return open_array_files([path], str(path))


def open_data(data: Data, target: Data | None = None) -> Activations | Iterator[Tensor]:
    """Return a dataset if `data` allows random access, and otherwise an iterator of batches, [rows, width].

    Args:
        data: The input. A list of paths or a dictionary is several sites of the same tokens.
        target: The sites that a transcoder predicts, in the same forms.
    """
    inputs = _open_sites(data, "The data")
    targets = [] if target is None else _open_sites(target, "The target")
    if len(inputs) + len(targets) == 1:
        return inputs[0]
    return join_sites([_require_joinable(site) for site in inputs], [_require_joinable(site) for site in targets])


def select_column(data: Data, column: str | None) -> Data:
    """Open the column `column` of the saved dataset at the path `data`. Without `column`, return `data` as it is."""
    if column is None:
        return data
    if not isinstance(data, str | os.PathLike):
        raise UserError("--column applies only to the path of one saved dataset.", "Omit --column.")
    return open_activations(data, column)


def open_dataset(data: Data) -> Activations:
    """Like `open_data`, but raise UserError for a stream."""
    source = open_data(data)
    if not isinstance(source, Activations):
        raise UserError(
            "This operation needs random access to the data, which a stream does not allow.",
            "Pass a path or an array.",
        )
    return source


def to_finite_rows(array: Any, name: str) -> Tensor:
    """Convert an array or nested lists to float32, [rows, width], on the CPU. Reject empty or non-finite input."""
    try:
        rows = torch.as_tensor(array).detach().to("cpu", torch.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{name} has type {type(array).__name__}.", "Pass an array of shape [rows, width].") from error
    validate_activations(rows, name)
    if rows.numel() == 0 or not rows.isfinite().all():
        raise UserError(f"{name} is empty, or contains NaN or infinity.", "Pass at least one row, all finite.")
    return rows.flatten(0, -2)


def open_ground_truth(
    directions: ActivationSource | None, firing: StrPath | Array | None = None, row_count: int = 0
) -> GroundTruth | None:
    """Open the ground-truth features that the user passed, or return None if there are none.

    Args:
        directions: Feature directions with any nonzero norms, [features, width].
        firing: Feature activations, [row_count, features], or the path of a .npy file of them.
        row_count: The number of rows of the evaluated data.
    """
    if directions is None:
        if firing is not None:
            raise UserError("--firing requires the directions of the features.", "Pass them with --truth.")
        return None
    source = _open_source(directions, "The ground truth")
    if not isinstance(source, Activations) or source.truth is not None:
        raise UserError(
            "--truth must be an array of shape [features, width].",
            "Pass a World or a toy model as the data: it provides its own ground truth.",
        )
    features = source[:].double()
    norms = features.norm(dim=1, keepdim=True)
    invalid_indices = (~(norms.isfinite() & (norms > 0))).nonzero()
    if len(invalid_indices):
        raise UserError(
            f"Row {int(invalid_indices[0, 0])} of the ground truth is zero or not finite.",
            "Pass a finite, nonzero direction for every feature.",
        )
    strengths = None if firing is None else _open_strengths(firing, (row_count, len(features)))
    return GroundTruth((features / norms).float(), strengths)


def _open_strengths(firing: StrPath | Array, expected_shape: tuple[int, int]) -> Callable[[np.ndarray], Tensor]:
    strengths: Any = firing
    if isinstance(firing, str | os.PathLike):
        with translate_read_errors(f"Cannot read {firing}", "Pass a single .npy array."):
            strengths = np.load(Path(firing).expanduser(), mmap_mode="r")
    shape = tuple(getattr(strengths, "shape", ()))
    if shape != expected_shape:
        raise UserError(
            f"--firing has shape {shape}.", f"Pass an array of shape [rows, features], which is {expected_shape}."
        )
    return lambda indices: to_tensor(strengths[indices]).cpu()


def _open_directory(directory: Path) -> Activations:
    marker_paths = [directory / name for name in NON_ARRAY_DIRECTORY_MARKERS] + [get_shard_path(directory, 0)]
    array_paths = list_array_files(directory)
    if array_paths and not any(path.exists() for path in marker_paths):
        return open_array_files(array_paths, str(directory))
    return open_cache(directory)


def _open_sites(data: Any, name: str) -> list[Activations | Iterator[Tensor]]:
    if isinstance(data, Mapping) and data:
        return [_open_source(site, str(key)) for key, site in data.items()]
    # A list of arrays is the batches of one site, so only paths and datasets count as separate sites.
    if isinstance(data, list | tuple) and data and all(isinstance(x, str | os.PathLike | Activations) for x in data):
        return [_open_source(site, name) for site in data]
    return [_open_source(data, name)]


def _require_joinable(site: Activations | Iterator[Tensor]) -> Activations:
    if not isinstance(site, Activations):
        raise UserError("The rows of several sites cannot be aligned in streams.", "Pass arrays or caches.")
    return site


def _open_source(data: Any, name: str) -> Activations | Iterator[Tensor]:
    if isinstance(data, Activations):
        return data
    if arrow.is_arrow_dataset(data):
        return arrow.wrap_arrow_dataset(data, name)
    if isinstance(data, Toy):
        return ToyDataset(data)
    if isinstance(data, str | os.PathLike):
        return open_activations(data)
    if isinstance(data, Tensor | np.ndarray):
        return Activations.from_arrays([data], name)
    if isinstance(data, list | tuple):
        return Activations.from_arrays(_validate_batches(data), name)
    if isinstance(data, Iterable):
        return _stream_batches(data)
    raise UserError(f"{name} has type {type(data).__name__}.", "Pass a path, an array or an iterable of batches.")


def _validate_batches(batches: Iterable[object]) -> Iterator[Array]:
    """Yield `batches`, after checking that each holds floats and has the width of the first."""
    width = None
    for batch_index, batch in enumerate(batches):
        name = f"Batch {batch_index}"
        array = validate_activations(_unwrap_batch(batch, name), name, width)
        width = array.shape[-1]
        yield array


def _unwrap_batch(batch: object, name: str) -> object:
    """Return the activations in a `DataLoader`'s batch: its only array of float vectors, beside any labels."""
    if not isinstance(batch, list | tuple | Mapping):
        return batch
    fields = batch.values() if isinstance(batch, Mapping) else batch
    arrays = [field for field in fields if is_float_array(field) and field.ndim >= 2]
    if len(arrays) > 1:
        raise UserError(
            f"{name} has {len(arrays)} arrays of float vectors.",
            "Yield only the activations, as in (batch[0] for batch in loader).",
        )
    return arrays[0] if arrays else batch


def _stream_batches(batches: Iterable[object]) -> Iterator[Tensor]:
    for array in _validate_batches(batches):
        # Copy, because the source may overwrite its buffer while the batch is still in use.
        yield to_tensor(array).flatten(0, -2).to("cpu", copy=True)
