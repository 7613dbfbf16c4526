"""The text of a capture: a repeatable sequence of documents, from files or from a dataset."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from sae.config.schemas import CaptureConfig
from sae.errors import UserError
from sae.lm.chat import Conversation, check_roles
from sae.lm.columns import ColumnReader, Document
from sae.lm.dataset_shards import open_dataset_shards
from sae.lm.record_readers import READERS_BY_SUFFIX, get_format_suffix, is_record_file
from sae.lm.shuffling import TextShard, shuffle_shards
from sae.lm.text_files import TextFile
from sae.utils.tensor_io import compute_json_checksum

MAX_CHARACTERS_PER_TOKEN = 8
"""An upper bound for ordinary text. It limits how much of the input is validated before a capture."""
MAX_VALIDATED_CHARACTERS = 2**30
MAX_OPEN_FILES = 64
MAX_OPEN_DATASET_SHARDS = 16
"""Lower than for files, because `datasets` buffers tens of megabytes per shard."""
SETTINGS_AFTER_LEGACY = ("roles", "shuffle", "revision", "model_dtype")
"""Settings that change the activations, and that release 0.5 did not have."""


class TextSource:
    """The non-blank documents of `config.text` or `config.dataset`. Every iteration has the same order.

    The constructor validates the source, so that errors precede the model's loading. A pipe can be iterated once.

    Args:
        config: The text settings.
        legacy: Reproduce the documents of release 0.5, to resume a capture that it started.

    Attributes:
        is_shuffled: `config.shuffle`, with its default resolved.
        first_document: Shows whether the source holds texts, token ids or conversations.
    """

    def __init__(self, config: CaptureConfig, legacy: bool = False) -> None:
        if legacy:
            _check_legacy_settings(config)
        self.legacy = legacy
        self._seed = config.shuffle_seed or 0
        column_reader = ColumnReader(config.column, prefers_chat=bool(config.roles), applies_attention_mask=not legacy)

        if config.text:
            files = _open_files(config.text, column_reader, legacy)
            self._shards = _build_file_shards(files)
            self._max_open_shards = MAX_OPEN_FILES
            shuffles_by_default = False
        else:
            files = []
            dataset = open_dataset_shards(config.dataset or "", config.subset, config.split, column_reader)
            self._shards = dataset.shards
            self._max_open_shards = MAX_OPEN_DATASET_SHARDS
            shuffles_by_default = dataset.file_count > 1
        self.is_shuffled = not legacy and (shuffles_by_default if config.shuffle is None else config.shuffle)
        _validate_contents(files, config.tokens)

        documents = self._read_documents()
        first_document = next(documents, None)
        if first_document is None:
            source_name = config.dataset or ", ".join(config.text or ())
            raise UserError(f"The text in {source_name} is empty.", "Pass a source that contains text.")
        if config.roles:
            check_roles(config.roles, first_document)
        self.first_document = first_document
        self._first_iterator: Iterator[Document] | None = itertools.chain([first_document], documents)

    def __iter__(self) -> Iterator[Document]:
        documents = self._first_iterator or self._read_documents()
        self._first_iterator = None
        return documents

    def compute_checksum(self) -> str:
        """Identify the source and its order by the first document, so that the source may be moved or renamed."""
        document = self.first_document
        return compute_json_checksum(repr(document.messages) if isinstance(document, Conversation) else document)

    def _read_documents(self) -> Iterator[Document]:
        if self.is_shuffled:
            documents = shuffle_shards(self._shards, self._seed, self._max_open_shards)
        else:
            documents = itertools.chain.from_iterable(shard.read_documents(None) for shard in self._shards)
        return (document for document in documents if not _is_blank(document))


def read_documents(config: CaptureConfig) -> Iterator[Document]:
    """Validate the text source of `config`, and return an iterator over its documents."""
    return iter(TextSource(config))


def _check_legacy_settings(config: CaptureConfig) -> None:
    for name in SETTINGS_AFTER_LEGACY:
        if getattr(config, name):
            raise UserError(
                f"Cannot resume: release 0.5 started this capture, without the setting {name}.",
                "Omit that setting, or pass a new --out directory.",
            )


def _is_blank(document: Document) -> bool:
    return not document or (isinstance(document, str) and document.isspace())


def _open_files(filenames: Sequence[str], column_reader: ColumnReader, legacy: bool) -> list[TextFile]:
    files = []
    for filename in filenames:
        path = Path(filename).expanduser()
        if not path.exists():
            raise UserError(f"{path} does not exist.", "Pass text files to --text.")
        if path.is_dir():
            raise UserError(f"{path} is a directory.", "Pass text files to --text, or the directory to --dataset.")
        file = TextFile(path, column_reader)
        if not is_record_file(path) or (legacy and get_format_suffix(path) == ".json"):
            file = replace(file, column_reader=None)
        files.append(file)
    if column_reader.column and all(file.column_reader is None for file in files):
        raise UserError(
            f"--column applies only to --dataset and to files that end in {', '.join(READERS_BY_SUFFIX)}.",
            "Omit --column.",
        )
    return files


def _build_file_shards(files: Sequence[TextFile]) -> list[TextShard]:
    # The size of a pipe is unknown, so with a pipe all files have equal weight.
    if all(file.path.is_file() for file in files):
        return [TextShard(file.read_documents, file.path.stat().st_size) for file in files]
    return [TextShard(file.read_documents) for file in files]


def _validate_contents(files: Sequence[TextFile], max_tokens: int | None) -> None:
    """Read the files once in advance. That is cheap, and reports corrupt input now instead of hours into a capture."""
    remaining_characters = MAX_VALIDATED_CHARACTERS
    if max_tokens:
        remaining_characters = min(remaining_characters, MAX_CHARACTERS_PER_TOKEN * max_tokens)
    for file in files:
        if not file.path.is_file():  # A pipe can be read only once.
            continue
        for document in file.read_documents():
            remaining_characters -= len(document)
            if remaining_characters < 0:
                return
