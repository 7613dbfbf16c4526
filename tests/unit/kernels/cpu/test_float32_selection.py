"""Small integer inputs make every sum exact and produce many ties."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from sae.kernels import reference
from sae.kernels.cpu import float32_selection


@pytest.fixture(autouse=True, scope="module")
def disable_small_matmul_path():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(reference, "SMALL_MATMUL_ELEMENTS", 0)
        yield


def make_integer_inputs(row_count, width, latent_count, inject_nan):
    torch.manual_seed(row_count)
    x = torch.randint(-2, 3, (row_count, width)).float()
    weight = torch.randint(-2, 3, (latent_count, width)).float()
    bias = torch.randint(-2, 3, (latent_count,)).float()
    bias[0] = torch.nan if inject_nan else 0
    return x, weight, bias


INTEGER_INPUTS = st.builds(
    make_integer_inputs,
    row_count=st.integers(0, 13),
    width=st.integers(1, 70),
    latent_count=st.integers(1, 90),
    inject_nan=st.booleans(),
)


@given(inputs=INTEGER_INPUTS)
def test_select_threshold_matches_reference_when_values_tie(inputs):
    x, weight, bias = inputs
    threshold = torch.ones_like(bias)
    expected = reference.select_threshold(x, weight, bias, threshold)

    actual = float32_selection.select_threshold(x, weight, bias, threshold)

    assert_close(vars(actual), vars(expected), equal_nan=True)


@given(inputs=INTEGER_INPUTS, k=st.integers(1, 40))
def test_select_topk_matches_reference_when_values_tie(inputs, k):
    x, weight, bias = inputs
    k = min(k, len(weight))
    expected_values = reference.compute_pre_activations(x, weight, bias).topk(k).values

    actual = float32_selection.select_topk(x, weight, bias, k)

    assert_close(actual.values.view(len(x), k).sort(descending=True).values, expected_values, equal_nan=True)
    assert (actual.indices.view(len(x), k).diff() > 0).all()
