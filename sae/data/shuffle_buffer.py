"""The interface of shuffle buffers: seeded, resumable batches of training rows, and the evaluation rows.

A buffer loads one *chunk* of rows at a time and serves it in a random order.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sae.data.dataset import Activations
from sae.data.device_transfer import DeviceTransfer
from sae.data.ground_truth import GroundTruth
from sae.data.token_spans import TokenSpan
from sae.layout import Layout
from sae.origin import Origin

INITIALIZATION_SAMPLE_ROWS = 2**13
"""The number of rows from which the input normalization and the initial weights are estimated."""

BufferState = dict[str, Any]
"""Tensors and JSON values from which the batch order resumes. The keys are stored in position.safetensors."""


class ShuffleChunk(NamedTuple):
    """Rows that are shuffled together."""

    rows: Tensor
    """[rows, width], on the training device."""
    order: Tensor | None
    """The indices into `rows` to serve, in order. None while `rows` is still being computed."""
    state: BufferState
    """The state that reproduces this chunk. Consecutive chunks that share one state object are counted as one."""


class ShuffleBuffer(ABC):
    """The source of training batches and evaluation rows for one run or sweep.

    Attributes:
        name: What messages call the data.
        layout: The sites in a row.
        origin_record: How the activations were produced.
        eval_row_count: The number of evaluation rows, which are never served for training.
        training_row_count: The number of distinct training rows. None for a stream, whose length is unknown.
        eval_indices: The dataset indices of the evaluation rows. None for a stream.
        truth: The ground-truth features, if the data is synthetic.
    """

    training_row_count: int | None = None
    eval_indices: np.ndarray | None = None
    truth: GroundTruth | None = None

    def __init__(self, name: str, layout: Layout, origin: Origin, eval_row_count: int) -> None:
        self.name = name
        self.layout = layout
        self.origin_record = origin
        self.eval_row_count = eval_row_count
        self._state: BufferState = {}
        self._resume_state: BufferState | None = None

    @property
    def is_streaming(self) -> bool:
        """Whether the data is read sequentially, and can end at any batch."""
        return self.training_row_count is None

    @property
    def is_waiting_for_data(self) -> bool:
        """Whether the buffer is inside a call to the user's source, which can block indefinitely."""
        return False

    @property
    def shared_buffer(self) -> "ShuffleBuffer":
        """The buffer whose batches the training loop reads. It is another one only for a member of a set."""
        return self

    def select_columns(self, batch: Tensor) -> Tensor:
        """Return this buffer's sites of a batch of `shared_buffer`."""
        return batch

    def describe_passes(self, sample_count: int) -> str:
        """Return a phrase that says how often `sample_count` samples use each row."""
        if self.training_row_count is None:
            return "one pass over a stream"
        return f"{sample_count / self.training_row_count:.3g} passes over {self.training_row_count:,} rows"

    def read_eval_spans(self) -> list[TokenSpan]:
        """Return the text of the evaluation rows. The list is empty if their tokens are unknown."""
        return []

    def read_training_spans(self, row_count: int) -> list[TokenSpan]:
        """Return the text of about `row_count` training rows, or of all whose tokens are known if those are fewer."""
        return []

    @abstractmethod
    def compute_fingerprint(self) -> str:
        """Return a description that identifies the data. `--resume` compares it with the one in run.json."""

    @abstractmethod
    def sample_rows(self, rng: np.random.Generator) -> Tensor:
        """Return up to `INITIALIZATION_SAMPLE_ROWS` random training rows, on the CPU. Call it before training."""

    @abstractmethod
    def iterate_eval_batches(self, batch_size: int) -> Iterator[Tensor]:
        """Yield the evaluation rows in order, on the CPU."""

    @abstractmethod
    def get_report_dataset(self) -> Activations:
        """Return the rows that can be read again after training: the dataset, or a part of a stream."""

    @abstractmethod
    def iterate_chunks(
        self,
        batch_size: int,
        rng: np.random.Generator,
        transfer: DeviceTransfer,
        resume_state: BufferState | None = None,
    ) -> Generator[ShuffleChunk, None, None]:
        """Yield chunks of training rows, from the beginning or from the chunk that has `resume_state`."""

    def state_dict(self) -> BufferState:
        """Return the position after the last batch served: its chunk's state, and "used", the rows served from it.

        "pending", if present, holds the rows that earlier chunks contribute to the next batch. The dictionary is
        empty before the first batch.
        """
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next call of `iterate_batches` continue from `state`."""
        self._state = dict(state)
        self._resume_state = dict(state) or None

    def iterate_batches(
        self, batch_size: int, rng: np.random.Generator, transfer: DeviceTransfer | None = None
    ) -> Generator[Tensor, None, None]:
        """Yield shuffled training batches, [batch_size, width], in the stored dtype.

        A dataset is repeated indefinitely. The last batch of a stream may be smaller. While a chunk is being computed,
        empty batches let the caller save a checkpoint and handle signals.

        Args:
            batch_size: Rows per batch. A batch may span chunks.
            rng: Determines the order. After `load_state_dict`, its state is overwritten.
            transfer: Moves the rows to the training device. By default they stay on the host.
        """
        resume_state = self._resume_state
        self._resume_state = None
        rows_to_skip = resume_state["used"] if resume_state else 0
        transfer = transfer or DeviceTransfer()
        chunks = self.iterate_chunks(batch_size, rng, transfer, resume_state)

        batch_parts: list[Tensor] = []
        if resume_state and "pending" in resume_state:
            batch_parts.append(transfer.send_tensor(resume_state["pending"]))
        missing_count = batch_size - sum(map(len, batch_parts))
        chunk_state: BufferState = {}
        used_count = 0
        with closing(chunks):
            for rows, order, state in chunks:
                if state is not chunk_state:
                    chunk_state = state
                    used_count = 0
                if order is None:
                    self._state = chunk_state | {"used": used_count + rows_to_skip}
                    if batch_parts:
                        self._state["pending"] = torch.cat(batch_parts)
                    yield rows[:0]
                    continue
                skipped_count = min(rows_to_skip, len(order))
                order = order[skipped_count:]
                rows_to_skip -= skipped_count
                used_count += skipped_count

                while len(order):
                    indices = order[:missing_count]
                    order = order[missing_count:]
                    batch_parts.append(rows.index_select(0, indices))
                    missing_count -= len(indices)
                    used_count += len(indices)
                    if missing_count == 0:
                        self._state = chunk_state | {"used": used_count}
                        yield batch_parts[0] if len(batch_parts) == 1 else torch.cat(batch_parts)
                        batch_parts = []
                        missing_count = batch_size
                # Free this chunk before the loader starts on the chunk after the next, or three would be in memory.
                del rows
        if batch_parts:
            self._state = chunk_state | {"used": used_count}
            yield torch.cat(batch_parts)


def draw_sample_indices(row_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return up to `INITIALIZATION_SAMPLE_ROWS` distinct random indices below `row_count`, in ascending order."""
    return np.sort(rng.choice(row_count, min(row_count, INITIALIZATION_SAMPLE_ROWS), replace=False))
