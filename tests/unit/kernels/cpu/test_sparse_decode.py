import pytest
import torch
from torch.testing import assert_close

from sae.kernels import cpu, reference
from sae.kernels.cpu import sparse_decode
from tests.helpers.factories import make_ragged_codes, make_random_sae
from tests.helpers.kernels import KERNEL_SHAPES


@pytest.mark.parametrize("row_count, width, latent_count", KERNEL_SHAPES)
def test_decode_matches_reference(row_count, width, latent_count):
    model = make_random_sae(width, latent_count).requires_grad_(False)
    codes = make_ragged_codes(row_count, latent_count)

    actual = cpu.decode(codes, model.w_dec, model.b_dec)

    assert_close(actual, reference.decode(codes, model.w_dec, model.b_dec), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("row_count, width, latent_count", KERNEL_SHAPES)
def test_compute_residual_matches_reference(row_count, width, latent_count):
    model = make_random_sae(width, latent_count).requires_grad_(False)
    codes = make_ragged_codes(row_count, latent_count)
    noncontiguous_target = torch.randn(width, row_count).T
    expected = reference.compute_residual(codes, model.w_dec, model.b_dec, noncontiguous_target)

    actual = cpu.compute_residual(codes, model.w_dec, model.b_dec, noncontiguous_target)

    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("width", [257, 700])
def test_decode_is_independent_of_column_tiling(width, monkeypatch):
    codes = make_ragged_codes(37, 21)
    weight = torch.randn(21, width)
    bias = torch.randn(width)
    expected = cpu.decode(codes, weight, bias)

    monkeypatch.setattr(sparse_decode, "CACHE_BYTES", 1)
    actual = cpu.decode(codes, weight, bias)

    assert_close(actual, expected)


@pytest.mark.parametrize("row_count, width, latent_count", KERNEL_SHAPES)
def test_compute_weight_gradient_matches_reference(row_count, width, latent_count):
    codes = make_ragged_codes(row_count, latent_count)
    source = torch.randn(width, row_count).T

    actual = cpu.compute_weight_gradient(codes, source)

    assert_close(actual, reference.compute_weight_gradient(codes, source), rtol=1e-4, atol=1e-4)
