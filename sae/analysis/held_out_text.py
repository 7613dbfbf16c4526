"""The text of `sae eval`. From a dataset, the default is text that the SAE was not trained on."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from sae.config.schemas import CaptureConfig
from sae.lm.columns import Document
from sae.lm.dataset_shards import list_dataset_splits
from sae.lm.documents import TextSource
from sae.lm.sequences import SequenceChunker
from sae.origin import SiteOrigin
from sae.utils.console import ConsoleOutput

HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "test")
"""In order of preference."""
SKIP_BATCH_DOCUMENTS = 128
UNKNOWN_TRAINING_TEXT_SEED = 1
"""Differs from the default seed of training, so that the sample is independent of the training order."""
SPLIT_REMEDY = "Pass a --split or --text that the SAE was not trained on."


class EvaluationText:
    """The documents to evaluate on. The constructor validates the source, so that errors precede the model's loading.

    Text files and an explicit split are used as given. Otherwise a held-out split is used if the dataset has one,
    and else the documents that follow those of training.

    Args:
        config: The text settings.
        origin: The origin of the SAE's training data.
    """

    def __init__(self, config: CaptureConfig, origin: SiteOrigin, console: ConsoleOutput) -> None:
        self._origin = origin
        self._console = console
        self._is_training_source = False
        if config.dataset is None or config.split is not None:
            self._source = TextSource(config)
            return

        splits = list_dataset_splits(config.dataset, config.subset)
        for split in (split for split in HELD_OUT_SPLITS if split in splits):
            self._source = self._open_in_training_order(replace(config, split=split))
            if self._source.compute_checksum() != origin.text_checksum:
                console.info(f"Evaluating on the split {split!r}.")
                return

        if origin.text_checksum is None:
            console.warn(
                f"{config.dataset} has no validation or test split, and the SAE does not record its training text, "
                f"so the two may overlap. {SPLIT_REMEDY}"
            )
            self._source = TextSource(replace(config, shuffle=True, shuffle_seed=UNKNOWN_TRAINING_TEXT_SEED))
            return
        self._source = self._open_in_training_order(config)
        self._is_training_source = self._source.compute_checksum() == origin.text_checksum

    def read_documents(self, chunker: SequenceChunker) -> Iterator[Document]:
        """Return the documents. `chunker` must tokenize as training did, to count the documents that it read."""
        if not self._is_training_source:
            return iter(self._source)
        if self._origin.token_count is not None:
            documents = self._skip_training_documents(chunker, self._origin.token_count)
            first_document = next(documents, None)
            if first_document is not None:
                return itertools.chain([first_document], documents)
        self._console.warn(f"The SAE was trained on all of this text, so the metrics are optimistic. {SPLIT_REMEDY}")
        return iter(self._source)

    def _open_in_training_order(self, config: CaptureConfig) -> TextSource:
        seed = self._origin.shuffle_seed
        return TextSource(replace(config, shuffle=seed is not None, shuffle_seed=seed))

    def _skip_training_documents(self, chunker: SequenceChunker, row_count: int) -> Iterator[Document]:
        """Return the documents after the one in which the first `row_count` rows end."""
        documents = chunker.split_long_texts(self._source)
        with self._console.progress_bar("Skipping the training text", row_count) as progress_bar:
            while batch := list(itertools.islice(documents, SKIP_BATCH_DOCUMENTS)):
                for index, chunks in enumerate(chunker.chunk_documents(batch)):
                    _, kept_mask = chunker.stack_chunks(chunks)
                    skipped_count = min(row_count, int(kept_mask.sum()))
                    progress_bar.advance(skipped_count)
                    row_count -= skipped_count
                    if row_count == 0:
                        return itertools.chain(batch[index + 1 :], documents)
        return iter(())
