from itertools import islice

import numpy as np
import pytest
import torch
from numpy.random import default_rng

from sae.data.buffer import open_buffer
from sae.data.device_transfer import DeviceTransfer
from sae.data.random_access_buffer import RandomAccessBuffer
from sae.data.readers import open_data
from sae.data.streaming_buffer import StreamingBuffer
from tests.helpers.activations import decode_row_indices, make_indexed_rows


@pytest.fixture
def small_stream_buffer(monkeypatch):
    monkeypatch.setattr("sae.data.buffer.STREAM_BUFFER_BYTES", 1)


def stream_through_one_tensor(row_count):
    """Yield indexed rows like a source that overwrites its output tensor for every batch."""
    output = torch.empty(700, 3)
    for batch in make_indexed_rows(row_count).split(700):
        yield output.copy_(batch)


def test_random_access_buffer_serves_each_training_row_once_per_epoch(sharded_cache):
    buffer = open_buffer(open_data(sharded_cache), eval_rows=1003)

    eval_indices = decode_row_indices(buffer.iterate_eval_batches(100))
    indices = decode_row_indices(islice(buffer.iterate_batches(1000, default_rng(0)), 2 * 99))

    first_epoch = indices[:99_000]
    second_epoch = indices[99_000:]
    assert sorted(first_epoch + eval_indices) == list(range(100_003))
    assert sorted(second_epoch + eval_indices) == list(range(100_003))
    assert first_epoch != second_epoch


def test_sample_rows_excludes_eval_rows(sharded_cache):
    buffer = open_buffer(open_data(sharded_cache), eval_rows=1003)

    sample_indices = decode_row_indices([buffer.sample_rows(default_rng(0))])

    assert set(sample_indices).isdisjoint(decode_row_indices(buffer.iterate_eval_batches(100)))


def test_random_access_buffer_mixes_shards_and_sequences(sharded_cache):
    rows_per_shard = 10_989
    rows_per_sequence = 128
    buffer = open_buffer(open_data(sharded_cache), eval_rows=None)

    for batch in islice(buffer.iterate_batches(256, default_rng(0)), 400):
        indices = np.array(decode_row_indices([batch]))
        assert len(set(indices // rows_per_shard)) >= 9
        assert len(set(indices // rows_per_sequence)) > 190  # A uniform shuffle gives about 215.


def test_random_access_buffer_order_is_determined_by_seed():
    def read_order(seed):
        buffer = open_buffer(open_data(make_indexed_rows(50_000)), eval_rows=None)
        return decode_row_indices(islice(buffer.iterate_batches(512, default_rng(seed)), 200))

    assert read_order(1) == read_order(1) != read_order(2)


@pytest.mark.parametrize("row_count", [10**5, 10**10])
def test_chunk_size_is_independent_of_dataset_size(row_count):
    buffer = open_buffer(open_data(torch.zeros(1, 2).expand(row_count, 2)), eval_rows=None)

    chunk = next(buffer.iterate_chunks(1024, default_rng(0), DeviceTransfer()))

    assert 2**13 < len(chunk.rows) <= 2**14


def test_random_access_buffer_repeats_rows_evenly_when_batch_exceeds_dataset():
    buffer = open_buffer(open_data(make_indexed_rows(12)), eval_rows=2)

    batch = next(buffer.iterate_batches(50, default_rng(0)))

    _, counts = np.unique(decode_row_indices([batch]), return_counts=True)
    assert counts.tolist() == [5] * 10


def test_streaming_buffer_serves_each_row_once_in_shuffled_order(small_stream_buffer):
    buffer = open_buffer(open_data(stream_through_one_tensor(100_100)), eval_rows=500)
    assert isinstance(buffer, StreamingBuffer)

    indices = decode_row_indices(buffer.iterate_batches(256, default_rng(0)))

    assert sorted(indices + decode_row_indices(buffer.iterate_eval_batches(64))) == list(range(100_100))
    source_batches = {index // 700 for index in indices[50_000:50_256]}
    assert len(source_batches) > 15


def test_streaming_buffer_reports_on_eval_rows(small_stream_buffer):
    buffer = open_buffer(open_data(stream_through_one_tensor(21_000)), eval_rows=500)

    assert buffer.is_streaming
    assert torch.equal(buffer.get_report_dataset()[:], torch.cat(list(buffer.iterate_eval_batches(64))))


def test_open_buffer_treats_short_stream_as_dataset():
    buffer = open_buffer(open_data(stream_through_one_tensor(1400)), eval_rows=100)

    assert isinstance(buffer, RandomAccessBuffer)
    assert not buffer.is_streaming
    assert buffer.training_row_count == 1300


@pytest.mark.parametrize("is_stream", [False, True])
def test_load_state_dict_continues_batch_order(small_stream_buffer, is_stream):
    def create_buffer():
        data = stream_through_one_tensor(49_000) if is_stream else make_indexed_rows(49_000)
        return open_buffer(open_data(data), eval_rows=500)

    original = create_buffer()
    assert original.state_dict() == {}
    batches = original.iterate_batches(1000, default_rng(0))
    list(islice(batches, 20))

    resumed = create_buffer()
    resumed.load_state_dict(original.state_dict())
    resumed_batches = resumed.iterate_batches(1000, default_rng(1))

    assert decode_row_indices(islice(resumed_batches, 40)) == decode_row_indices(islice(batches, 40))


def test_streaming_buffer_holds_out_rows_from_whole_stream_in_order(small_stream_buffer):
    buffer = open_buffer(open_data(stream_through_one_tensor(210_000)), eval_rows=2000)

    list(buffer.iterate_batches(4096, default_rng(0)))

    eval_indices = decode_row_indices(buffer.iterate_eval_batches(64))
    assert eval_indices == sorted(eval_indices)
    counts_by_quarter = np.bincount(np.array(eval_indices) // 52_500)
    assert counts_by_quarter == pytest.approx([500] * 4, abs=250)


def test_streaming_buffer_keeps_initial_eval_rows_after_state_without_any(small_stream_buffer):
    def create_buffer():
        return open_buffer(open_data(stream_through_one_tensor(49_000)), eval_rows=500)

    original = create_buffer()
    next(original.iterate_batches(1000, default_rng(0)))
    resumed = create_buffer()
    resumed.load_state_dict({key: value for key, value in original.state_dict().items() if "eval" not in key})

    list(resumed.iterate_batches(1000, default_rng(0)))

    assert torch.equal(resumed.get_report_dataset()[:], original.get_report_dataset()[:])
