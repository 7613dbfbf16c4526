import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from sae.analysis.example_collector import (
    CONTEXT_BEFORE,
    CONTEXT_LENGTH,
    HISTOGRAM_BINS,
    RANDOM_EXAMPLE_COUNT,
    TOP_EXAMPLE_COUNT,
    ExampleCollector,
)
from sae.codes import Codes


def collect_in_chunks(dense, chunk_rows):
    collector = ExampleCollector(dense.shape[1], torch.device("cpu"))
    for chunk in dense.split(chunk_rows):
        codes = Codes.from_dense(chunk)
        collector.update(codes.filter(codes.values > 0))
    return collector


def get_expected_context(column, position, chunk_rows):
    """Return the values of `column` around `position`, with zeros outside the chunk that contains it."""
    chunk_start = position // chunk_rows * chunk_rows
    chunk_end = min(chunk_start + chunk_rows, len(column))
    context_start = position - CONTEXT_BEFORE
    indices = range(context_start, context_start + CONTEXT_LENGTH)
    return [column[index].item() if chunk_start <= index < chunk_end else 0 for index in indices]


@given(
    row_count=st.integers(1, 90),
    latent_count=st.integers(1, 5),
    chunk_rows=st.integers(1, 90),
    threshold=st.floats(-1, 3),
)
def test_collector_matches_dense_reference(row_count, latent_count, chunk_rows, threshold):
    torch.manual_seed(row_count)
    # Growing magnitudes force the histogram ranges to be extended.
    dense = (torch.randn(row_count, latent_count) - threshold).relu() * torch.logspace(-2, 2, row_count)[:, None]

    collector = collect_in_chunks(dense, chunk_rows)

    for latent, column in enumerate(dense.T):
        nonzeros = column[column > 0]
        expected_top = nonzeros.sort(descending=True).values[:TOP_EXAMPLE_COUNT]
        assert collector.top.keys[latent, : len(nonzeros)].tolist() == expected_top.tolist()
        expected_histogram = nonzeros.histc(HISTOGRAM_BINS, 0, collector.histogram_ranges[latent].item())
        assert collector.histograms[latent].tolist() == expected_histogram.tolist()
        for tracker in (collector.top, collector.random):
            positions = [position for position in tracker.positions[latent].tolist() if position >= 0]
            assert len(set(positions)) == min(tracker.k, len(nonzeros))
            expected_contexts = [get_expected_context(column, position, chunk_rows) for position in positions]
            assert tracker.contexts[latent, : len(positions)].tolist() == expected_contexts


def test_collector_samples_random_examples_uniformly():
    latent_count = 200
    dense = torch.linspace(0.001, 1, 1000)[:, None].repeat(1, latent_count)

    collector = collect_in_chunks(dense, chunk_rows=300)

    quintile_counts = collector.random.contexts[..., CONTEXT_BEFORE].histc(5, 0, 1)
    assert_close(quintile_counts / (latent_count * RANDOM_EXAMPLE_COUNT), torch.full((5,), 0.2), atol=0.04, rtol=0)
