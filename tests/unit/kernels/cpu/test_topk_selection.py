import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from sae.kernels import cpu, reference
from sae.kernels.cpu import topk_selection
from tests.helpers.kernels import EDGE_CASE_MATRICES, INT8_MATMULS, force_prefilter


@pytest.mark.parametrize(
    "row_count, width, latent_count, k",
    [(1, 1, 33, 1), (7, 33, 129, 4), (5, 8, 40, 40), (300, 127, 1001, 16), (300, 127, 1001, 17), (300, 127, 1001, 79)],
)
@pytest.mark.parametrize("mean_bias", [-100.0, 0.0])
def test_select_topk_matches_reference(force_int8_prefilter, row_count, width, latent_count, k, mean_bias, monkeypatch):
    monkeypatch.setattr(topk_selection, "BOUNDS_PER_CHUNK", 1)  # Splits 300 rows into two chunks.
    torch.manual_seed(0)
    x = torch.randn(row_count, width)
    weight = torch.randn(latent_count, width) * torch.rand(latent_count, 1)
    bias = mean_bias + torch.randn(latent_count)
    expected = reference.select_topk(x.double(), weight.double(), bias.double(), k)

    actual = cpu.select_topk(x, weight, bias, k)

    assert_close(actual.to_dense(), expected.to_dense().float(), rtol=1e-4, atol=1e-4)
    assert actual.indices.tolist() == expected.indices.tolist()


@pytest.mark.parametrize("fill_value", [0, torch.nan, torch.inf, 3e38])
@pytest.mark.parametrize("latent_count", [65, 129])
def test_select_topk_isolates_degenerate_row(force_int8_prefilter, fill_value, latent_count):
    torch.manual_seed(0)
    x = torch.randn(20, 9)
    x[3] = fill_value
    weight = torch.randn(latent_count, 9)
    bias = torch.zeros(latent_count)
    expected = reference.select_topk(x, weight, bias, 2).indices.view(20, 2)

    actual = cpu.select_topk(x, weight, bias, 2).indices.view(20, 2)

    assert 0 <= actual[3, 0] < actual[3, 1] < latent_count
    assert torch.equal(actual[4:], expected[4:])


@pytest.mark.parametrize("int8_kernel", INT8_MATMULS)
@given(
    x_distribution=st.sampled_from(list(EDGE_CASE_MATRICES)),
    weight_distribution=st.sampled_from(list(EDGE_CASE_MATRICES)),
    row_count=st.integers(1, 20),
    width=st.integers(1, 300),
    latent_count=st.integers(32, 200),
)
def test_select_topk_finds_largest_values_when_quantization_is_difficult(
    int8_kernel, x_distribution, weight_distribution, row_count, width, latent_count
):
    torch.manual_seed(width)
    x = EDGE_CASE_MATRICES[x_distribution](row_count, width)
    weight = EDGE_CASE_MATRICES[weight_distribution](latent_count, width)
    bias = torch.randn(latent_count)
    k = latent_count // 32

    with pytest.MonkeyPatch.context() as monkeypatch:
        force_prefilter(monkeypatch, int8_kernel)
        indices = cpu.select_topk(x, weight, bias, k).indices.view(row_count, k)

    pre_activations = x.double() @ weight.double().T + bias
    kth_largest = pre_activations.topk(k).values[:, -1]
    float32_tolerance = 1e-5 * (x.abs() @ weight.abs().T + 1).amax(1)
    assert (indices.diff() > 0).all()
    assert (pre_activations.gather(1, indices).amin(1) >= kth_largest - float32_tolerance).all()
