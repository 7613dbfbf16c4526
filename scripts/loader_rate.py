"""Measure how fast the host reads a cache with the access pattern that feeds a GPU, without the copy to the GPU.

python scripts/loader_rate.py CACHE [THREADS]
"""

import argparse
import itertools
import time
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

import sae
from sae.data.dataset import Activations
from sae.data.device_transfer import DEVICE_BUFFER_SIZE, DeviceTransfer, read_rows_in_parallel
from sae.data.random_access_buffer import RandomAccessBuffer

BATCH_SIZE = 4096
TIMED_CHUNK_COUNT = 20


class StagingOnlyTransfer(DeviceTransfer):
    """Reads chunks into a reused staging tensor, as `CudaTransfer` does, and leaves them there."""

    buffer_size = DEVICE_BUFFER_SIZE

    def __init__(self) -> None:
        self.staging = torch.empty(0)

    def fetch_rows(self, dataset: Activations, indices: np.ndarray) -> Tensor:
        if len(self.staging) < len(indices):
            # Chunks differ slightly in size. The margin keeps allocations out of the timed reads.
            self.staging = torch.zeros(2 * len(indices), dataset.width, dtype=dataset.dtype)
        return read_rows_in_parallel(dataset, indices, self.staging[: len(indices)])


def measure_bytes_per_second(dataset: Activations) -> float:
    buffer = RandomAccessBuffer(dataset, eval_rows=None)
    with closing(buffer.iterate_chunks(BATCH_SIZE, np.random.default_rng(0), StagingOnlyTransfer())) as chunks:
        next(chunks)  # The first chunk allocates the staging tensor.
        start_time = time.perf_counter()
        total_bytes = sum(chunk.rows.nbytes for chunk in itertools.islice(chunks, TIMED_CHUNK_COUNT))
        return total_bytes / (time.perf_counter() - start_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache")
    parser.add_argument("threads", nargs="?", type=int, default=8)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    dataset = sae.open_activations(args.cache)
    bytes_per_second = measure_bytes_per_second(dataset)
    print(f"{len(dataset.segments)} shards, {args.threads} threads: {bytes_per_second / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()
