"""The shuffle buffer of a dataset."""

import math
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sae.data.dataset import Activations
from sae.data.device_transfer import DeviceTransfer
from sae.data.eval_split import EvalSplit, check_split_size, get_default_eval_count
from sae.data.shuffle_buffer import BufferState, ShuffleBuffer, ShuffleChunk, draw_sample_indices
from sae.data.token_spans import TokenSpan, split_into_spans

TEXT_RANGE_LENGTH = 2**13
"""Training text is read in evenly spaced ranges of this many rows, so that few sequences are cut."""


class _ChunkPlan(NamedTuple):
    split_indices: np.ndarray
    """The chunk's rows, as ascending indices within the training split."""
    order: np.ndarray
    state: BufferState


class RandomAccessBuffer(ShuffleBuffer):
    """Shuffles a dataset. Every epoch serves each training row once, and every chunk spans the whole dataset.

    State keys:
        size: Rows per chunk.
        block: Consecutive rows per block.
        pass: The generator's state at the start of the epoch.
        pool: The index of the chunk within the epoch.
        rng: The generator's state before the chunk was shuffled.
    """

    def __init__(self, dataset: Activations, eval_rows: int | None) -> None:
        """Reserve `eval_rows` rows for evaluation: by default a tenth of the data, up to `DEFAULT_EVAL_ROWS`."""
        eval_row_count = eval_rows or dataset.default_eval_rows or get_default_eval_count(len(dataset))
        check_split_size(dataset.name, len(dataset), eval_row_count)
        super().__init__(dataset.name, dataset.layout, dataset.origin_record, eval_row_count)
        self.dataset = dataset
        self.eval_split = EvalSplit(len(dataset), eval_row_count)
        self.training_row_count = self.eval_split.training_count
        self.eval_indices = self.eval_split.eval_indices
        self.truth = dataset.truth

    def compute_fingerprint(self) -> str:
        # Stored format: rewording this makes existing runs unresumable.
        return f"{len(self.dataset):,} rows of width {self.layout} with checksum {self.dataset.compute_fingerprint()}"

    def sample_rows(self, rng: np.random.Generator) -> Tensor:
        split_indices = draw_sample_indices(self.eval_split.training_count, rng)
        return self.dataset.read_rows(self.eval_split.get_training_indices(split_indices))

    def iterate_eval_batches(self, batch_size: int) -> Iterator[Tensor]:
        return self.dataset.iterate_batches(batch_size, self.eval_indices)

    def read_eval_spans(self) -> list[TokenSpan]:
        return self._read_spans(self.eval_split.eval_indices)

    def read_training_spans(self, row_count: int) -> list[TokenSpan]:
        training_count = self.eval_split.training_count
        stride = TEXT_RANGE_LENGTH * max(1, training_count // row_count)
        split_indices = (np.arange(0, training_count, stride)[:, None] + np.arange(TEXT_RANGE_LENGTH)).ravel()
        return self._read_spans(self.eval_split.get_training_indices(split_indices[split_indices < training_count]))

    def get_report_dataset(self) -> Activations:
        return self.dataset

    def iterate_chunks(
        self,
        batch_size: int,
        rng: np.random.Generator,
        transfer: DeviceTransfer,
        resume_state: BufferState | None = None,
    ) -> Generator[ShuffleChunk, None, None]:
        """Yield chunks indefinitely, while a thread loads the next one."""
        chunk_size = transfer.buffer_size.get_row_count(batch_size, self.dataset.row_bytes)
        initial_state = {
            "size": chunk_size,
            "block": transfer.buffer_size.get_block_size(chunk_size),
            "pass": rng.bit_generator.state,
            "pool": 0,
            "rng": None,
        }
        plans = self._iterate_chunk_plans(resume_state or initial_state, rng)
        loader = _ChunkLoader(self.dataset, self.eval_split, transfer)
        with ThreadPoolExecutor(max_workers=1) as executor:
            future = executor.submit(lambda: loader.load_chunk(next(plans)))
            while True:
                # Yielding by `pop` leaves no reference in this frame, so the consumer can free the chunk.
                loaded = [future.result()]
                future = executor.submit(lambda: loader.load_chunk(next(plans)))
                yield loaded.pop()

    def _read_spans(self, indices: np.ndarray) -> list[TokenSpan]:
        tokens = self.dataset.tokens
        return [] if tokens is None else split_into_spans(indices, *tokens.read_tokens(indices))

    def _iterate_chunk_plans(self, start_state: BufferState, rng: np.random.Generator) -> Iterator[_ChunkPlan]:
        """Yield the rows and the order of each chunk, without ever materializing a permutation of all rows.

        The training split is divided into blocks of consecutive rows, and the blocks into groups of `chunk_count`.
        A chunk takes one block from every group. In each epoch, chunk c takes from group g the block
        `(group_shifts[g] + chunk_shifts[c]) % chunk_count`, so every block is in exactly one chunk.
        """
        row_count = self.eval_split.training_count
        chunk_size = start_state["size"]
        block_size = start_state["block"]
        chunk_count = math.ceil(row_count / chunk_size)
        group_offsets = np.arange(0, math.ceil(row_count / block_size), chunk_count)

        first_chunk_index = start_state["pool"]
        chunk_rng_state = start_state["rng"]
        rng.bit_generator.state = start_state["pass"]
        while True:
            epoch_state = {"size": chunk_size, "block": block_size, "pass": rng.bit_generator.state}
            group_shifts = rng.integers(chunk_count, size=len(group_offsets))
            chunk_shifts = rng.permutation(chunk_count)
            if chunk_rng_state is not None:
                rng.bit_generator.state = chunk_rng_state
            for chunk_index in range(first_chunk_index, chunk_count):
                block_indices = group_offsets + (group_shifts + chunk_shifts[chunk_index]) % chunk_count
                split_indices = (block_indices[:, None] * block_size + np.arange(block_size)).ravel()
                split_indices = split_indices[split_indices < row_count]
                state = epoch_state | {"pool": chunk_index, "rng": rng.bit_generator.state}
                order = rng.permutation(len(split_indices))
                yield _ChunkPlan(split_indices, order, state)
            first_chunk_index = 0
            chunk_rng_state = None


class _ChunkLoader:
    """Loads planned chunks onto the device.

    If the training split fits on the device, the first complete epoch leaves it resident there, and later epochs
    read nothing. The batches are the same in both cases.
    """

    def __init__(self, dataset: Activations, eval_split: EvalSplit, transfer: DeviceTransfer) -> None:
        self._dataset = dataset
        self._eval_split = eval_split
        self._transfer = transfer
        self._resident_rows = transfer.allocate_resident_rows(dataset, eval_split.training_count)
        self._resident_count = 0

    def load_chunk(self, plan: _ChunkPlan) -> ShuffleChunk:
        if self._resident_rows is not None and self._resident_count == self._eval_split.training_count:
            order = self._transfer.send_tensor(torch.from_numpy(plan.split_indices[plan.order]))
            return ShuffleChunk(self._resident_rows, order, plan.state)

        rows = self._transfer.fetch_rows(self._dataset, self._eval_split.get_training_indices(plan.split_indices))
        # Filling starts with an epoch, so that no row is counted twice after resuming in the middle of one.
        is_filling = self._resident_count > 0 or plan.state["pool"] == 0
        if self._resident_rows is not None and is_filling:
            self._transfer.store_resident_rows(self._resident_rows, plan.split_indices, rows)
            self._resident_count += len(plan.split_indices)
        order = self._transfer.send_tensor(torch.from_numpy(plan.order))
        return ShuffleChunk(rows, order, plan.state)
