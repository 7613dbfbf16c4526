"""Resuming a shuffle buffer from its `state_dict`."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sae.data.buffer import open_buffer
from sae.data.readers import open_data
from tests.helpers.resume_checks import shrink_shuffle_buffers


@given(
    row_count=st.integers(40, 900),
    batch_size=st.integers(1, 9),
    consumed_count=st.integers(1, 251),
    is_stream=st.booleans(),
)
def test_buffer_continues_same_order_from_any_saved_state(row_count, batch_size, consumed_count, is_stream):
    rows = torch.arange(row_count)[:, None].float()

    def open_new_buffer():
        source = iter(rows.split(13)) if is_stream else rows
        return open_buffer(open_data(source), eval_rows=4)

    def read_batches(batches, count):
        return [batch.tolist() for batch in itertools.islice(batches, count)]

    with pytest.MonkeyPatch.context() as monkeypatch:
        shrink_shuffle_buffers(monkeypatch, min_rows=20)
        original_buffer = open_new_buffer()
        original_batches = original_buffer.iterate_batches(batch_size, np.random.default_rng(0))
        read_batches(original_batches, consumed_count)

        resumed_buffer = open_new_buffer()
        resumed_buffer.load_state_dict(original_buffer.state_dict())
        # Another seed shows that the generator's state is restored too.
        resumed_batches = resumed_buffer.iterate_batches(batch_size, np.random.default_rng(1))

        assert read_batches(resumed_batches, 150) == read_batches(original_batches, 150)
        assert torch.equal(resumed_buffer.get_report_dataset()[:], original_buffer.get_report_dataset()[:])
