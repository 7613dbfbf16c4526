from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sae.data.replay_buffer import ReplayBuffer, ReplayPlan
from sae.data.token_window import TokenWindow
from sae.layout import Layout
from sae.origin import Origin
from sae.utils.console import ConsoleOutput
from tests.helpers.activations import decode_row_indices, make_indexed_rows

SEQUENCE_LENGTH = 50


class IndexedSource:
    """A text whose token ids are the indices of their rows, in batches of one sequence."""

    layout = Layout((3,))
    origin = Origin()
    max_batch_rows = SEQUENCE_LENGTH
    is_waiting = False

    def __init__(self, row_count):
        self.rows = make_indexed_rows(row_count)
        self.position = 0
        self.computed_count = 0

    def read_window(self, min_row_count):
        rounded_count = max(0, min_row_count + -min_row_count % SEQUENCE_LENGTH)
        token_ids = torch.arange(len(self.rows), dtype=torch.int32)[self.position :][:rounded_count]
        if not len(token_ids):
            return None
        self.position += len(token_ids)
        lengths = torch.tensor([len(sequence) for sequence in token_ids.split(SEQUENCE_LENGTH)])
        return TokenWindow(token_ids, torch.ones_like(token_ids).byte(), lengths, {"position": self.position})

    def seek_after(self, window):
        self.position = window.end_position["position"]

    def compute_rows(self, window, out):
        for token_ids, rows in zip(window.token_ids.split(SEQUENCE_LENGTH), out.split(SEQUENCE_LENGTH), strict=True):
            rows.copy_(self.rows[token_ids])
            self.computed_count += len(rows)
            yield len(rows)

    def get_tokenizer_json(self):
        return None


def create_buffer(source, samples, window_rows, eval_rows):
    training_rows = len(source.rows) - eval_rows
    plan = ReplayPlan(window_rows=window_rows, eval_rows=eval_rows, training_rows=training_rows, samples=samples)
    window = source.read_window(window_rows)
    return ReplayBuffer(source, plan, window, torch.device("cpu"), ConsoleOutput(quiet=True))


@pytest.mark.parametrize("window_rows", [3000, 20_000])
@pytest.mark.parametrize(("pass_count", "expected_counts"), [(1, {1}), (4, {4}), (2.5, {2, 3})])
def test_replay_buffer_serves_training_rows_equally_and_eval_rows_never(window_rows, pass_count, expected_counts):
    source = IndexedSource(20_000)
    buffer = create_buffer(source, int(pass_count * 19_000), window_rows, eval_rows=1000)

    counts = Counter(decode_row_indices(buffer.iterate_batches(256, np.random.default_rng(0))))

    eval_indices = decode_row_indices(buffer.iterate_eval_batches(64))
    assert sorted([*counts, *eval_indices]) == list(range(20_000))
    assert set(counts.values()) == expected_counts
    assert counts.total() == pass_count * 19_000
    assert source.computed_count == 20_000
    assert np.bincount(np.array(eval_indices) // 10_000) == pytest.approx([500, 500], abs=150)


def test_replay_buffer_shuffles_each_epoch_over_window():
    buffer = create_buffer(IndexedSource(5000), 2 * 4900, window_rows=5000, eval_rows=100)

    indices = decode_row_indices(buffer.iterate_batches(100, np.random.default_rng(0)))

    assert sorted(indices[:4900]) == sorted(indices[4900:])
    assert indices[:4900] != indices[4900:]
    assert np.ptp(indices[:100]) > 4500


def test_report_dataset_aligns_tokens_and_breaks_sequences_at_gaps():
    buffer = create_buffer(IndexedSource(4000), 3000, window_rows=2000, eval_rows=1000)
    list(buffer.iterate_batches(100, np.random.default_rng(0)))

    dataset = buffer.get_report_dataset()

    token_ids, positions = dataset.tokens.read_tokens(np.arange(len(dataset)))
    assert decode_row_indices([dataset[:]]) == token_ids.tolist()
    follows_gap = np.diff(token_ids) != 1
    assert follows_gap.any()
    assert (np.diff(positions)[follows_gap] <= 0).all()


@given(batch_size=st.integers(1, 200), consumed_count=st.integers(1, 120), samples=st.integers(900, 4000))
def test_replay_buffer_continues_same_order_from_any_saved_state(batch_size, consumed_count, samples):
    original = create_buffer(IndexedSource(1000), samples, window_rows=220, eval_rows=30)
    original_batches = original.iterate_batches(batch_size, np.random.default_rng(0))
    list(islice(original_batches, consumed_count))
    resumed = create_buffer(IndexedSource(1000), samples, window_rows=220, eval_rows=30)

    resumed.load_state_dict(original.state_dict())

    actual = [batch.tolist() for batch in resumed.iterate_batches(batch_size, np.random.default_rng(1)) if len(batch)]
    assert actual == [batch.tolist() for batch in original_batches if len(batch)]
    assert torch.equal(next(resumed.iterate_eval_batches(30)), next(original.iterate_eval_batches(30)))
