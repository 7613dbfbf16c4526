import pytest
import torch
from torch.testing import assert_close

from sae.data.normalizer import Normalizer
from sae.kernels import cpu, reference
from sae.kernels.counters import StepCounters
from tests.helpers.factories import make_ragged_codes
from tests.helpers.kernels import KERNEL_SHAPES


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("last_value", [0, 1e4, torch.nan, torch.inf])
def test_normalize_batch_matches_reference(dtype, last_value):
    normalizer = Normalizer(3 * torch.randn(500, 33) + 5, "The data", torch.device("cpu"))
    batch = (3 * torch.randn(33, 7) + 5).T.to(dtype)
    batch[-1, -1] = last_value
    original_batch = batch.clone()
    actual_count, expected_count = torch.zeros(2, dtype=torch.int64)

    actual = cpu.normalize_batch(batch, normalizer, actual_count)

    assert_close(batch, original_batch, equal_nan=True)
    assert_close(actual.x, reference.normalize_batch(batch, normalizer, expected_count).x)
    assert actual_count == expected_count == (last_value == 1e4)


@pytest.mark.parametrize("row_count, width, latent_count", KERNEL_SHAPES)
def test_update_counters_matches_reference(row_count, width, latent_count):
    codes = make_ragged_codes(row_count, latent_count)
    codes = codes.with_values(codes.values * (codes.indices % 3 != 1))
    latent_indices = torch.arange(latent_count)
    tensors = [*torch.rand(2), *torch.rand(3, latent_count), latent_indices, latent_indices % 2 == 0]
    actual, expected = (StepCounters(*(tensor.clone() for tensor in tensors)) for _ in range(2))
    squared_errors = torch.rand(row_count)

    firing_counts = cpu.update_counters(actual, codes, squared_errors)

    assert torch.equal(firing_counts, reference.update_counters(expected, codes, squared_errors))
    assert_close(actual, expected)


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("row_count, width, latent_count", KERNEL_SHAPES)
def test_reconstruction_sums_match_reference(row_count, width, latent_count, offset):
    x, x_hat = torch.randn(2, width, row_count).mT + offset
    centre = torch.randn(width, dtype=torch.float64) + offset

    actual = cpu.compute_reconstruction_sums(x, x_hat, centre)

    assert_close(actual, reference.compute_reconstruction_sums(x, x_hat, centre), rtol=1e-10, atol=1e-10)
