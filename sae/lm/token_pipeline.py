"""The token pipeline of a capture: documents -> sequences -> batches, produced by a background thread.

The pipeline never touches the model, so its consumer may skip batches.

The shard boundaries of a cache follow from the batch boundaries. Changing BATCH_TOKENS or MIN_BATCH_SEQUENCES
therefore makes unfinished captures impossible to resume. The other constants affect only speed and memory.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sae.lm.columns import Document
from sae.lm.sequences import Chunk, SequenceChunker
from sae.utils.prefetch import Prefetcher

BATCH_TOKENS = {"cpu": 2**13, "accelerator": 2**16}
"""The token budget of one batch, including padding. A batch may take several forward passes."""
MIN_BATCH_SEQUENCES = 8
MIN_GROUP_LENGTH = 2**13
MAX_GROUP_LENGTH = 2**20
"""Documents are tokenized in groups, whose size in characters doubles from the minimum, so that the start is quick."""
MAX_GROUP_DOCUMENTS = 2**12
TYPICAL_CHARACTERS_PER_TOKEN = 4
PREFETCH_BATCH_COUNT = 64


class PipelineState(NamedTuple):
    """The position of the next sequence in the text."""

    document_index: int = 0
    sequence_index: int = 0
    """The number of that document's sequences that precede the position."""
    row_count: int = 0
    """The number of rows that precede the position."""


@dataclass(frozen=True)
class SequenceBatch:
    """Consecutive sequences of the text: the unit that a capture computes or skips."""

    token_ids: np.ndarray
    """[sequences, positions], with PADDING_ID after the end of each sequence."""
    kept_mask: np.ndarray
    """[sequences, positions]. Each True becomes one row, in row-major order."""
    row_count: int
    end_state: dict[str, int]
    """The iterator's `state_dict()` after this batch."""

    def get_token_ids(self) -> Tensor:
        """Return the token id of each row, [rows]."""
        return torch.from_numpy(self.token_ids[self.kept_mask])

    def get_positions(self) -> Tensor:
        """Return the position of each row in its sequence, [rows]."""
        positions = np.broadcast_to(np.arange(self.kept_mask.shape[1]), self.kept_mask.shape)
        return torch.from_numpy(positions[self.kept_mask])


class _PaddedSequence(NamedTuple):
    token_ids: np.ndarray
    kept_mask: np.ndarray
    end_state: PipelineState


class BatchIterator:
    """A resumable iterator over batches. Its background thread starts with the first call to `next`."""

    def __init__(self, generate_batches: Callable[[PipelineState], Iterator[SequenceBatch]]) -> None:
        self._generate_batches = generate_batches
        self._state = PipelineState()
        self._prefetcher: Prefetcher[SequenceBatch] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> SequenceBatch:
        if self._prefetcher is None:
            self._prefetcher = Prefetcher(self._generate_batches(self._state), PREFETCH_BATCH_COUNT)
        batch = next(self._prefetcher)
        self._state = PipelineState(**batch.end_state)
        return batch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception_info: object) -> None:
        self.close()

    def state_dict(self) -> dict[str, int]:
        """Return the position after the last batch that `next` returned."""
        return self._state._asdict()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Continue from a position in the same text. The documents before it are read, but not tokenized."""
        self.close()
        self._state = PipelineState(**state)

    def close(self) -> None:
        """Stop the background thread."""
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._prefetcher = None


class TokenPipeline:
    """Converts documents to batches that are sized for `device`."""

    def __init__(self, chunker: SequenceChunker, device: torch.device) -> None:
        self.chunker = chunker
        batch_tokens = BATCH_TOKENS["cpu" if device.type == "cpu" else "accelerator"]
        self.batch_size = max(MIN_BATCH_SEQUENCES, batch_tokens // chunker.context_length)

    def iterate_batches(self, documents: Iterable[Document], *, max_rows: int | None = None) -> BatchIterator:
        """Return an iterator over the batches of `documents`, in order.

        Args:
            documents: Iterated from the start whenever the iterator loads a state.
            max_rows: The maximum number of rows in total.
        """
        return BatchIterator(partial(self._generate_batches, documents, max_rows or math.inf))

    def _generate_batches(
        self, documents: Iterable[Document], max_rows: float, state: PipelineState
    ) -> Iterator[SequenceBatch]:
        unread_documents = itertools.islice(self.chunker.split_long_texts(documents), state.document_index, None)
        sequences = self._iterate_sequences(unread_documents, max_rows, state)
        while batch_sequences := list(itertools.islice(sequences, self.batch_size)):
            end_state = batch_sequences[-1].end_state
            yield SequenceBatch(
                token_ids=np.stack([sequence.token_ids for sequence in batch_sequences]),
                kept_mask=np.stack([sequence.kept_mask for sequence in batch_sequences]),
                row_count=end_state.row_count - state.row_count,
                end_state=end_state._asdict(),
            )
            state = end_state

    def _iterate_sequences(
        self, documents: Iterator[Document], max_rows: float, state: PipelineState
    ) -> Iterator[_PaddedSequence]:
        """Yield the sequences that have a kept position. `documents` starts with that of `state`."""
        document_index, skipped_sequence_count, row_count = state
        group_length = MIN_GROUP_LENGTH
        while row_count < max_rows:
            expected_length = TYPICAL_CHARACTERS_PER_TOKEN * (max_rows - row_count)
            group = _read_group(documents, min(group_length, expected_length))
            if not group:
                return
            group_length = min(2 * group_length, MAX_GROUP_LENGTH)

            chunks: list[Chunk] = []
            end_positions: list[tuple[int, int]] = []
            for document_chunks in self.chunker.chunk_documents(group):
                chunks += document_chunks[skipped_sequence_count:]
                end_positions += (
                    (document_index, index + 1) for index in range(skipped_sequence_count, len(document_chunks))
                )
                document_index += 1
                skipped_sequence_count = 0

            for offset in range(0, len(chunks), self.batch_size):
                token_ids, kept_mask = self.chunker.stack_chunks(chunks[offset : offset + self.batch_size])
                for index, kept_count in enumerate(kept_mask.sum(1).tolist()):
                    if row_count + kept_count > max_rows:
                        kept_count = int(max_rows - row_count)
                        kept_mask[index] &= kept_mask[index].cumsum() <= kept_count
                    if kept_count:
                        row_count += kept_count
                        end_state = PipelineState(*end_positions[offset + index], row_count)
                        yield _PaddedSequence(token_ids[index], kept_mask[index], end_state)
                    if row_count == max_rows:
                        return


def _read_group(documents: Iterator[Document], min_length: float) -> list[Document]:
    """Read documents until they have `min_length` characters or token ids, or number MAX_GROUP_DOCUMENTS."""
    group = []
    length = 0
    for document in itertools.islice(documents, MAX_GROUP_DOCUMENTS):
        group.append(document)
        length += len(document)
        if length >= min_length:
            break
    return group
