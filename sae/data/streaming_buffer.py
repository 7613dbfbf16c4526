"""The shuffle buffer of an iterator of batches."""

from collections.abc import Generator, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae.data.dataset import Activations
from sae.data.device_transfer import DeviceTransfer, ShuffleBufferSize
from sae.data.eval_reservoir import EvalReservoir
from sae.data.eval_split import EvalSplit
from sae.data.shuffle_buffer import INITIALIZATION_SAMPLE_ROWS, BufferState, ShuffleBuffer, ShuffleChunk
from sae.data.stream import BatchStream
from sae.utils.tensor_io import compute_json_checksum, compute_tensor_checksum

STREAM_EVAL_DATASET_NAME = "the evaluation rows, numbered from 0"


class StreamingBuffer(ShuffleBuffer):
    """Shuffles a stream in one pass. It serves half of each chunk, and mixes the other half with new rows.

    The stream is read on the caller's thread, because it may run a model that depends on thread-local state.

    State keys:
        rows: The chunk's rows.
        half: The number of rows to retain from each chunk, and to read for the next.
        rng: The generator's state before the chunk was shuffled.
        taken: The number of items consumed from the stream.
        eval.*: The evaluation rows. Release 0.5 stored none, and kept those from the start of the stream.
    """

    def __init__(self, initial_rows: Activations, stream: BatchStream, eval_rows: int, size: ShuffleBufferSize) -> None:
        """Split `initial_rows`, which were read from `stream`, into the evaluation rows and the first chunk."""
        super().__init__(initial_rows.name, initial_rows.layout, initial_rows.origin_record, eval_rows)
        self.stream = stream
        self._size = size
        eval_split = EvalSplit(len(initial_rows), eval_rows)
        initial_eval_rows = initial_rows.read_rows(eval_split.eval_indices)
        self._initial_checksum = compute_json_checksum(compute_tensor_checksum(initial_eval_rows))
        self._reservoir = EvalReservoir.from_rows(initial_eval_rows, eval_split.eval_indices, len(initial_rows))
        self._updates_reservoir = True
        training_indices = eval_split.get_training_indices(np.arange(eval_split.training_count))
        self._first_chunk: Tensor | None = initial_rows.read_rows(training_indices)

    @property
    def is_waiting_for_data(self) -> bool:
        return self.stream.is_waiting

    def compute_fingerprint(self) -> str:
        # Stored format: rewording this makes existing runs unresumable.
        return f"a stream of width {self.layout} whose start has checksum {self._initial_checksum}"

    def sample_rows(self, rng: np.random.Generator) -> Tensor:
        rows = self._get_first_chunk()
        indices = rng.permutation(len(rows))[:INITIALIZATION_SAMPLE_ROWS]
        return rows[torch.from_numpy(indices)]

    def iterate_eval_batches(self, batch_size: int) -> Iterator[Tensor]:
        return iter(self._reservoir.get_rows().split(batch_size))

    def get_report_dataset(self) -> Activations:
        return Activations.from_arrays([self._reservoir.get_rows()], STREAM_EVAL_DATASET_NAME)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        stored_reservoir = EvalReservoir.from_state_dict(state)
        self._updates_reservoir = stored_reservoir is not None or not state
        self._reservoir = stored_reservoir or self._reservoir

    def iterate_chunks(
        self,
        batch_size: int,
        rng: np.random.Generator,
        transfer: DeviceTransfer,
        resume_state: BufferState | None = None,
    ) -> Generator[ShuffleChunk, None, None]:
        """Yield chunks until the stream ends."""
        if resume_state is None:
            rows = self._get_first_chunk()
            half_size = max(self._size.get_row_count(batch_size, rows[0].nbytes), len(rows)) // 2
        else:
            rows = resume_state["rows"]
            half_size = resume_state["half"]
            rng.bit_generator.state = resume_state["rng"]
        self._first_chunk = None  # It is freed once it has been served.
        rows = transfer.send_tensor(rows)
        if resume_state is not None:
            self.stream.skip_to(resume_state["taken"])

        while True:
            state = {
                "rows": rows,
                "half": half_size,
                "rng": rng.bit_generator.state,
                "taken": self.stream.consumed_count,
            }
            if self._updates_reservoir:
                state |= self._reservoir.state_dict()
            order = transfer.send_tensor(torch.from_numpy(rng.permutation(len(rows))))
            retained_count = min(half_size, len(order) // 2)
            yield ShuffleChunk(rows, order[retained_count:], state)

            new_batches = self.stream.read_batches(half_size)
            if not new_batches:
                yield ShuffleChunk(rows, order[:retained_count], state)
                return
            rows = rows[order[:retained_count]]
            rows = torch.cat([rows, *map(transfer.send_tensor, new_batches)])
            if self._updates_reservoir:
                self._reservoir, _ = self._reservoir.exchange_rows(rows[retained_count:])

    def _get_first_chunk(self) -> Tensor:
        if self._first_chunk is None:
            raise RuntimeError("The start of the stream has been consumed: iterate_batches() was already called.")
        return self._first_chunk
