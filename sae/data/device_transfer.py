"""Copies of shuffle chunks from the host to the training device, and the chunk size for each device type."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sae.data.dataset import Activations

MIN_BLOCK_SIZE = 16
"""The fewest consecutive rows that are read together."""
MIN_BATCHES_PER_CHUNK = MIN_BLOCK_SIZE
"""With this many batches in a chunk, a batch holds on average at most one row of each minimal block."""
MAX_BATCHES_PER_CHUNK = 256
MAX_RESIDENT_MEMORY_FRACTION = 0.9
"""The fraction of the free device memory that a resident copy of the dataset may use."""
MAX_READER_THREADS = 8


@dataclass(frozen=True)
class ShuffleBufferSize:
    """The policy for the size of a chunk, which is the set of rows that are shuffled together."""

    min_rows: int
    target_bytes: int = 0
    max_blocks: int | None = None
    """The most blocks of consecutive rows in a chunk. Fewer blocks mean longer, faster reads."""

    def get_row_count(self, batch_size: int, row_bytes: int) -> int:
        """Return the number of rows in a chunk."""
        target_rows = min(MAX_BATCHES_PER_CHUNK * batch_size, self.target_bytes // row_bytes)
        return max(self.min_rows, MIN_BATCHES_PER_CHUNK * batch_size, target_rows)

    def get_block_size(self, row_count: int) -> int:
        """Return the number of consecutive rows in each block of a chunk of `row_count` rows."""
        if self.max_blocks is None:
            return MIN_BLOCK_SIZE
        return max(MIN_BLOCK_SIZE, row_count // self.max_blocks)


HOST_BUFFER_SIZE = ShuffleBufferSize(min_rows=2**14)
DEVICE_BUFFER_SIZE = ShuffleBufferSize(min_rows=2**14, target_bytes=2**29, max_blocks=1024)
"""A GPU consumes gigabytes per second, which requires long reads. Larger chunks keep the shuffle equally good."""


class DeviceTransfer:
    """The transfer interface. This base class leaves all rows on the host."""

    buffer_size = HOST_BUFFER_SIZE

    def send_tensor(self, tensor: Tensor) -> Tensor:
        """Return the host tensor `tensor` on the device."""
        return tensor

    def fetch_rows(self, dataset: Activations, indices: np.ndarray) -> Tensor:
        """Return the rows of `dataset` at the ascending `indices`, on the device."""
        return dataset.read_rows(indices)

    def allocate_resident_rows(self, dataset: Activations, row_count: int) -> Tensor | None:
        """Allocate device memory for `row_count` rows of `dataset`, or return None if they should not be resident."""
        return None

    def store_resident_rows(self, resident_rows: Tensor, indices: np.ndarray, rows: Tensor) -> None:
        """Set `resident_rows[indices] = rows`, where `resident_rows` is from `allocate_resident_rows`."""
        raise NotImplementedError


class CudaTransfer(DeviceTransfer):
    """Copies from pinned memory on a separate CUDA stream, so that only the calling thread waits.

    Args:
        device: The training device. Its current stream must be the one that trains.
        free_bytes: The device memory that training leaves free for a resident copy of the dataset.
    """

    buffer_size = DEVICE_BUFFER_SIZE

    def __init__(self, device: torch.device, free_bytes: float) -> None:
        self.device = device
        self.free_bytes = free_bytes
        self._training_stream = torch.cuda.current_stream(device)
        # Torch assigns streams round-robin per priority, so one of default priority could be reused for graph capture.
        self._copy_stream = torch.cuda.Stream(device, priority=-1)
        self._staging = torch.empty(0)

    def send_tensor(self, tensor: Tensor) -> Tensor:
        with torch.cuda.stream(self._copy_stream):
            device_tensor = tensor.pin_memory().to(self.device, non_blocking=True, copy=True)
        return self._release_to_training_stream(device_tensor)

    def fetch_rows(self, dataset: Activations, indices: np.ndarray) -> Tensor:
        with torch.cuda.stream(self._copy_stream):
            generated_rows = dataset.generate_on_device(indices, self.device)
            if generated_rows is not None:
                return self._release_to_training_stream(generated_rows)
            # Inside the stream context, memory is pinned for `self.device` and not for the thread's current device.
            if len(self._staging) < len(indices):
                self._staging = torch.empty(len(indices), dataset.width, dtype=dataset.dtype, pin_memory=True)
        host_rows = read_rows_in_parallel(dataset, indices, self._staging[: len(indices)])
        return self.send_tensor(host_rows)

    def allocate_resident_rows(self, dataset: Activations, row_count: int) -> Tensor | None:
        if row_count * dataset.row_bytes > MAX_RESIDENT_MEMORY_FRACTION * self.free_bytes:
            return None
        # The loader thread writes to this tensor outside inference mode, so it must not be an inference tensor.
        with torch.cuda.stream(self._copy_stream), torch.inference_mode(False):
            resident_rows = torch.empty(row_count, dataset.width, dtype=dataset.dtype, device=self.device)
            return self._release_to_training_stream(resident_rows)

    def store_resident_rows(self, resident_rows: Tensor, indices: np.ndarray, rows: Tensor) -> None:
        with torch.cuda.stream(self._copy_stream):
            resident_rows.index_copy_(0, torch.from_numpy(indices).to(self.device), rows)
        self._copy_stream.synchronize()

    def _release_to_training_stream(self, tensor: Tensor) -> Tensor:
        """Wait until `tensor` is written, and keep its memory from being reused while queued steps still read it."""
        self._copy_stream.synchronize()
        tensor.record_stream(self._training_stream)
        return tensor


def read_rows_in_parallel(dataset: Activations, indices: np.ndarray, out: Tensor) -> Tensor:
    """Like `dataset.read_rows(indices, out)`, on several threads."""
    thread_count = min(MAX_READER_THREADS, torch.get_num_threads())
    with ThreadPoolExecutor(thread_count) as executor:
        # Consuming the results raises the threads' exceptions.
        list(executor.map(dataset.read_rows, np.array_split(indices, thread_count), out.tensor_split(thread_count)))
    return out


def create_device_transfer(device: torch.device, free_bytes: float) -> DeviceTransfer:
    """Return the transfer for `device`. `free_bytes` is the memory available for a resident copy of the dataset."""
    return CudaTransfer(device, free_bytes) if device.type == "cuda" else DeviceTransfer()
