from itertools import islice

import numpy as np
import pytest
import torch

from sae.data.buffer import open_buffer
from sae.data.device_transfer import CudaTransfer, ShuffleBufferSize
from sae.data.readers import open_data
from tests.gpu import DEVICE
from tests.helpers.activations import decode_row_indices, make_indexed_rows

pytestmark = pytest.mark.triton

TRAINING_ROW_COUNT = 19_000
EVAL_ROW_COUNT = 1003
ROW_COUNT = TRAINING_ROW_COUNT + EVAL_ROW_COUNT
BATCH_SIZE = 100
THREE_EPOCH_BATCH_COUNT = 3 * TRAINING_ROW_COUNT // BATCH_SIZE


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(CudaTransfer, "buffer_size", ShuffleBufferSize(min_rows=3000, max_blocks=50))


@pytest.fixture
def array_path(tmp_path):
    path = tmp_path / "rows.npy"
    np.save(path, make_indexed_rows(ROW_COUNT))
    return path


def read_indices(data, free_bytes, batch_count=None):
    """Return the indices of the training rows in the order served, and the indices of the evaluation rows."""
    buffer = open_buffer(open_data(data), EVAL_ROW_COUNT)
    transfer = CudaTransfer(torch.device(DEVICE), free_bytes)
    batches = buffer.iterate_batches(BATCH_SIZE, np.random.default_rng(0), transfer)
    rows = torch.cat(list(islice(batches, batch_count)))
    assert rows.device.type == DEVICE
    return decode_row_indices([rows.cpu()]), decode_row_indices(buffer.iterate_eval_batches(BATCH_SIZE))


def test_cuda_transfer_serves_each_row_once_per_epoch(array_path):
    indices, eval_indices = read_indices(array_path, free_bytes=0, batch_count=THREE_EPOCH_BATCH_COUNT)

    for epoch in range(3):
        epoch_indices = indices[epoch * TRAINING_ROW_COUNT : (epoch + 1) * TRAINING_ROW_COUNT]
        assert sorted(epoch_indices + eval_indices) == list(range(ROW_COUNT))


def test_cuda_transfer_reads_once_in_same_order_when_dataset_fits(array_path, monkeypatch):
    expected, _ = read_indices(array_path, free_bytes=0, batch_count=THREE_EPOCH_BATCH_COUNT)
    fetch_rows = CudaTransfer.fetch_rows
    fetched_counts = []

    def count_and_fetch_rows(self, dataset, indices):
        fetched_counts.append(len(indices))
        return fetch_rows(self, dataset, indices)

    monkeypatch.setattr(CudaTransfer, "fetch_rows", count_and_fetch_rows)
    with torch.inference_mode():
        actual, _ = read_indices(array_path, free_bytes=10**9, batch_count=THREE_EPOCH_BATCH_COUNT)

    assert actual == expected
    assert sum(fetched_counts) == TRAINING_ROW_COUNT


def test_cuda_transfer_serves_each_stream_row_once(monkeypatch):
    monkeypatch.setattr("sae.data.buffer.STREAM_BUFFER_BYTES", 1)

    indices, eval_indices = read_indices(iter(make_indexed_rows(ROW_COUNT).split(700)), free_bytes=0)

    assert sorted(indices + eval_indices) == list(range(ROW_COUNT))
