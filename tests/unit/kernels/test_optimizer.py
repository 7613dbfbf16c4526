import pytest
import torch
from torch.testing import assert_close

from sae.kernels import reference
from sae.kernels.optimizer import Adam, FactoredGradient, RowwiseRMSprop
from tests.helpers.factories import make_ragged_codes


def test_adam_step_matches_torch():
    torch.manual_seed(0)
    expected = torch.randn(5, 3, dtype=torch.float64)
    optimizer = Adam(expected.clone())
    torch_optimizer = torch.optim.Adam([expected], lr=0.1)

    for gradient in torch.randn(4, 5, 3, dtype=torch.float64):
        optimizer.step(gradient, 0.1)
        expected.grad = gradient
        torch_optimizer.step()

    assert_close(optimizer.weight, expected)


def test_adam_state_dict_uses_checkpoint_keys():
    optimizer = Adam(torch.zeros(5, 3))

    state = optimizer.state_dict()

    assert state.keys() == {"mean", "square", "steps"}
    assert state["mean"] is optimizer.exp_avg
    assert state["square"] is optimizer.exp_avg_sq
    assert state["steps"] is optimizer.step_counts


@pytest.mark.parametrize("compute_dtype", [None, torch.bfloat16])
def test_adam_load_state_dict_restores_all_state(compute_dtype):
    expected = Adam(torch.randn(5, 3), compute_dtype)
    gradient = FactoredGradient(make_ragged_codes(2, 5), factors=[], dense=torch.randn(5, 3))
    reference.apply_factored_gradient(expected, gradient, 0.1, unit_norm=False)
    actual = Adam(torch.zeros(5, 3), compute_dtype)

    actual.weight.copy_(expected.weight)
    actual.load_state_dict(expected.state_dict())

    assert_close(vars(actual), vars(expected), rtol=0, atol=0)


def test_adam_step_matches_torch_with_other_betas():
    torch.manual_seed(0)
    expected = torch.randn(5, 3, dtype=torch.float64)
    optimizer = Adam(expected.clone(), betas=(0.0, 0.9))
    torch_optimizer = torch.optim.Adam([expected], lr=0.1, betas=(0.0, 0.9))

    for gradient in torch.randn(4, 5, 3, dtype=torch.float64):
        optimizer.step(gradient, 0.1)
        expected.grad = gradient
        torch_optimizer.step()

    assert_close(optimizer.weight, expected)


def test_rowwise_step_matches_adam_without_momentum_if_row_elements_have_equal_magnitude():
    torch.manual_seed(0)
    expected = torch.randn(5, 3, dtype=torch.float64)
    optimizer = RowwiseRMSprop(expected.clone(), betas=(0.9, 0.95))
    torch_optimizer = torch.optim.Adam([expected], lr=0.1, betas=(0.0, 0.95))

    for _ in range(6):
        gradient = (torch.randn(5, 3).sign() * torch.randn(5, 1).relu()).double()  # Half of the rows are zero.
        optimizer.step(gradient, 0.1)
        expected.grad = gradient
        torch_optimizer.step()

    assert_close(optimizer.weight, expected)


def test_rowwise_step_leaves_rows_without_gradient_unchanged():
    torch.manual_seed(0)
    weight = torch.randn(5, 3)
    optimizer = RowwiseRMSprop(weight.clone())
    dense_gradient = torch.randn(5, 3)
    dense_gradient[2:] = 0

    gradient = FactoredGradient(make_ragged_codes(2, 5), factors=[], dense=dense_gradient)
    reference.apply_factored_gradient(optimizer, gradient, 0.1, unit_norm=True)

    assert torch.equal(optimizer.weight[2:], weight[2:])
    assert_close(optimizer.weight[:2].norm(dim=1), torch.ones(2))
    assert optimizer.step_counts.tolist() == [1] * 5
