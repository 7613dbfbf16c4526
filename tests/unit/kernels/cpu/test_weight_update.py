import pytest
import torch
from torch.testing import assert_close

from sae.codes import Codes
from sae.kernels import cpu, reference
from sae.kernels.optimizer import Adam, FactoredGradient, RowwiseRMSprop
from tests.helpers.factories import make_ragged_codes, make_random_sae
from tests.helpers.kernels import KERNEL_SHAPES, make_factored_gradient

BETAS = (0.8, 0.95)


@pytest.mark.parametrize("row_count, width, latent_count", KERNEL_SHAPES[1:])
@pytest.mark.parametrize("unit_norm", [False, True])
@pytest.mark.parametrize("optimizer_class", [Adam, RowwiseRMSprop])
def test_apply_factored_gradient_matches_reference(optimizer_class, row_count, width, latent_count, unit_norm):
    weight = make_random_sae(width, latent_count).w_dec
    codes = make_ragged_codes(row_count, latent_count)
    float64_codes = codes.with_values(codes.values.double())
    actual = optimizer_class(weight.clone(), betas=BETAS)
    expected = optimizer_class(weight.double(), betas=BETAS)

    for _ in range(3):
        source = torch.randn(row_count, width)
        float64_gradient = make_factored_gradient(float64_codes, source.double())
        cpu.apply_factored_gradient(actual, make_factored_gradient(codes, source), 1e-3, unit_norm)
        reference.apply_factored_gradient(expected, float64_gradient, 1e-3, unit_norm)
        # A reset makes the step counts differ between rows.
        actual.reset_rows(torch.tensor([2]))
        expected.reset_rows(torch.tensor([2]))

    assert_close(vars(actual), vars(expected), rtol=1e-4, atol=1e-5, check_dtype=False)


def test_apply_dense_gradient_counts_steps_per_element():
    torch.manual_seed(0)
    actual = Adam(torch.linspace(-1, 1, 19), betas=BETAS)
    expected = Adam(torch.linspace(-1, 1, 19), betas=BETAS)

    for step, gradient in enumerate(torch.randn(6, 19)):
        cpu.apply_dense_gradient(actual, gradient, 0.1)
        reference.apply_dense_gradient(expected, gradient, 0.1)
        actual.reset_rows(torch.tensor([step, 11]))
        expected.reset_rows(torch.tensor([step, 11]))

    assert_close(vars(actual), vars(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("has_dense_gradient", [False, True])
def test_rowwise_update_leaves_inactive_rows_unchanged(has_dense_gradient):
    torch.manual_seed(0)
    weight = torch.randn(40, 9)
    codes = Codes.from_fixed_k(torch.tensor([[1, 5], [5, 33]]), torch.rand(2, 2), 40)
    dense = torch.zeros(40, 9).index_fill_(0, torch.tensor([7]), 0.5) if has_dense_gradient else None
    factors = [(codes.values, torch.randn(2, 9)), (torch.rand(4), torch.randn(2, 9))]
    actual = RowwiseRMSprop(weight.clone())
    expected = RowwiseRMSprop(weight.clone())
    actual.exp_avg_sq.fill_(1)
    expected.exp_avg_sq.fill_(1)

    cpu.apply_factored_gradient(actual, FactoredGradient(codes, factors, dense), 0.1, unit_norm=True)

    reference.apply_factored_gradient(expected, FactoredGradient(codes, factors, dense), 0.1, unit_norm=True)
    assert_close(vars(actual), vars(expected))
    moved_rows = (actual.weight != weight).any(dim=1).nonzero()[:, 0].tolist()
    assert moved_rows == ([1, 5, 7, 33] if has_dense_gradient else [1, 5, 33])
