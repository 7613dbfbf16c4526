"""Access to a `datasets` dataset as a list of shards. `datasets` is imported lazily, because it is optional."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sae.errors import UserError, translate_read_errors
from sae.lm.columns import ColumnReader, Document
from sae.lm.record_readers import Record
from sae.lm.shuffling import TextShard, generate_permutation

DEFAULT_SPLIT = "train"
SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")
MIN_BLOCK_ROWS = 16
MAX_BLOCK_COUNT = 2**18
"""A saved dataset is shuffled as at most this many blocks of consecutive rows."""
READ_BATCH_ROWS = 64


@dataclass(frozen=True)
class DatasetShards:
    """The shards of a dataset, and the number of files that it has. A saved dataset is always one shard."""

    shards: list[TextShard]
    file_count: int


def open_dataset_shards(name: str, subset: str | None, split: str | None, column_reader: ColumnReader) -> DatasetShards:
    """Open a `save_to_disk` directory, or stream anything that `load_dataset` accepts."""

    def read_documents(dataset: Any, shard_index: int | None, seed: int | None) -> Iterator[Document]:
        with _translate_dataset_errors(name):
            if shard_index is None:
                records = _read_saved_records(dataset, seed)
            else:
                records = dataset.shard(dataset.num_shards, shard_index)
            yield from column_reader.read_documents(records, name)

    with _translate_dataset_errors(name):
        import datasets

        if _is_saved_dataset(name):
            saved = _select_saved_split(datasets.load_from_disk(name), name, subset, split)
            # SAELens and sparsify save the torch format, in which a row is a tensor instead of a list.
            shard = TextShard(partial(read_documents, saved.with_format(None), None))
            return DatasetShards([shard], len(saved.cache_files))

        streamed = datasets.load_dataset(name, subset, split=split or DEFAULT_SPLIT, streaming=True)
        shards = [TextShard(partial(read_documents, streamed, index)) for index in range(streamed.num_shards)]
        return DatasetShards(shards, len(shards))


def list_dataset_splits(name: str, subset: str | None) -> list[str]:
    """Return the names of a dataset's splits."""
    with _translate_dataset_errors(name):
        import datasets

        if _is_saved_dataset(name):
            return list(_get_saved_splits(datasets.load_from_disk(name)))
        return list(datasets.load_dataset(name, subset, streaming=True))


def _is_saved_dataset(name: str) -> bool:
    return any(Path(name, filename).exists() for filename in SAVED_DATASET_FILES)


def _get_saved_splits(saved: Any) -> dict[str, Any]:
    return dict(saved) if isinstance(saved, dict) else {str(saved.split or DEFAULT_SPLIT): saved}


def _select_saved_split(saved: Any, name: str, subset: str | None, split: str | None) -> Any:
    """Return the requested split of a `Dataset` or a `DatasetDict`, or raise UserError if it was not saved."""
    splits = _get_saved_splits(saved)
    split = split or (DEFAULT_SPLIT if isinstance(saved, dict) else next(iter(splits)))
    if split not in splits:
        raise UserError(f"The saved dataset {name} has no split {split!r}.", f"Set --split to: {', '.join(splits)}.")
    if subset is not None and subset != splits[split].config_name:
        raise UserError(f"The saved dataset {name} has no subset {subset!r}.", "Omit --subset.")
    return splits[split]


def _read_saved_records(dataset: Any, seed: int | None) -> Iterator[Record]:
    block_rows = max(MIN_BLOCK_ROWS, len(dataset) // MAX_BLOCK_COUNT + 1)
    block_starts = list(range(0, len(dataset), block_rows))
    if seed is not None:
        block_starts = [block_starts[index] for index in generate_permutation(len(block_starts), seed)]
    for block_start in block_starts:
        block_end = min(block_start + block_rows, len(dataset))
        for start in range(block_start, block_end, READ_BATCH_ROWS):
            columns = dataset[start : min(start + READ_BATCH_ROWS, block_end)]
            for values in zip(*columns.values(), strict=True):
                yield dict(zip(columns, values, strict=True))


def _translate_dataset_errors(name: str) -> AbstractContextManager[None]:
    return translate_read_errors(f"Cannot read the dataset {name}", "Check --dataset, --subset and --split.")
