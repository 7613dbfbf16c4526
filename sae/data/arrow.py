"""Activations in a column of a Hugging Face `datasets` dataset, such as a SAELens cache."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sae.data.dataset import Activations
from sae.data.file_dataset import FileDataset, FileSegment
from sae.data.saelens_cache import set_saelens_origin
from sae.errors import UserError, translate_read_errors
from sae.utils.json_io import read_json

STATE_FILE = "state.json"
"""The file in which `Dataset.save_to_disk` lists its Arrow files."""
ARROW_BATCH_SIZE = 4096
ORIGIN_SAMPLE_SIZE = 64


def is_arrow_dataset(data: object) -> bool:
    """Return whether `data` is a `datasets.Dataset` or `datasets.Column`, without importing `datasets`."""
    data_type = type(data)
    return data_type.__module__.startswith("datasets.") and data_type.__name__ in ("Dataset", "Column")


def wrap_arrow_dataset(data: Any, name: str) -> Activations:
    """Wrap a `datasets.Column`, or a `datasets.Dataset` that has exactly one column of float vectors."""
    dataset = data
    column = None
    if hasattr(data, "column_name"):
        dataset = data.source
        column = data.column_name
    arrays: list[np.ndarray] = []
    for table in dataset.with_format("arrow").iter(ARROW_BATCH_SIZE):
        arrays.extend(_iterate_arrays(table.to_batches(), column, name))
    activations = Activations.from_arrays(arrays, name)
    _set_origin(activations, dataset.with_format("arrow")[:ORIGIN_SAMPLE_SIZE], column)
    return activations


def open_saved_arrow_dataset(directory: Path, column: str | None) -> Activations:
    """Open a directory that `Dataset.save_to_disk` wrote. `column` may be None if only one holds float vectors."""
    import pyarrow as pa

    segments: list[FileSegment] = []
    with translate_read_errors(f"Cannot read the dataset {directory}", "Write it again with save_to_disk."):
        paths = [directory / entry["filename"] for entry in read_json(directory / STATE_FILE)["_data_files"]]
        for path in paths:
            segments.extend(_locate_segments(path, column, str(directory)))
    if len({(segment.width, segment.dtype) for segment in segments}) > 1:
        raise UserError(f"The rows of {directory} differ in width or dtype.", "Pass the activations of a single site.")
    dataset = FileDataset(segments, str(directory))
    with pa.memory_map(str(paths[0])) as file:
        _set_origin(dataset, pa.ipc.open_stream(file).read_all()[:ORIGIN_SAMPLE_SIZE], column)
    return dataset


def _set_origin(dataset: Activations, sample_table: Any, column: str | None) -> None:
    column_name, _ = _select_column(sample_table.schema, column, dataset.name)
    set_saelens_origin(dataset, sample_table, column_name)


def _locate_segments(path: Path, column: str | None, name: str) -> list[FileSegment]:
    """Return one segment per record batch. Arrow stores a column's values contiguously, like a plain array."""
    import pyarrow as pa

    segments = []
    with pa.memory_map(str(path)) as file:
        file_buffer = file.read_buffer()
        for array in _iterate_arrays(pa.ipc.open_stream(file_buffer), column, name):
            byte_offset = array.ctypes.data - file_buffer.address
            # Decompressed values lie outside the mapped file.
            if not 0 <= byte_offset < file_buffer.size:
                raise ValueError("compressed Arrow files are not supported")
            segments.append(FileSegment.from_mapped_array(array, path, byte_offset))
    return segments


def _iterate_arrays(record_batches: Any, column: str | None, name: str) -> Iterator[np.ndarray]:
    """Yield a zero-copy view, [rows, width], of the column in each non-empty record batch."""
    import pyarrow.compute

    for batch in record_batches:
        column_name, list_depth = _select_column(batch.schema, column, name)
        vectors = batch[column_name]
        vectors = getattr(vectors, "storage", vectors)  # Unwraps extension types such as `Array2D`.
        for _ in range(list_depth - 1):
            vectors = vectors.flatten()
        if len(vectors) == 0:
            continue
        widths = pyarrow.compute.list_value_length(vectors).unique()
        values = vectors.flatten()
        if len(widths) > 1 or vectors.null_count or values.null_count:
            raise UserError(
                f"The vectors in column {column_name!r} of {name} differ in width or contain nulls.",
                "Pass complete vectors of one width.",
            )
        yield values.to_numpy().reshape(len(vectors), -1)


def _select_column(schema: Any, column: str | None, name: str) -> tuple[str, int]:
    """Return the name and list depth of `column`, or by default of the only column of float vectors."""
    all_depths = {field.name: _get_float_list_depth(field.type) for field in schema}
    depths = {field_name: depth for field_name, depth in all_depths.items() if depth > 0}
    if not column and len(depths) == 1:
        column = next(iter(depths))
    if column is None or column not in depths:
        raise UserError(
            f"{name} has these columns of float vectors: {', '.join(depths) or 'none'}.", "Select one with column=."
        )
    return column, depths[column]


def _get_float_list_depth(arrow_type: Any) -> int:
    """Return how many list levels enclose a float type, or 0 if the innermost type is not a float."""
    import pyarrow as pa

    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    depth = 0
    while hasattr(arrow_type, "value_type"):
        arrow_type = arrow_type.value_type
        depth += 1
    return depth if pa.types.is_floating(arrow_type) else 0
