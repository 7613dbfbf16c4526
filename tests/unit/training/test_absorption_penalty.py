import copy

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from sae.kernels import reference
from sae.kernels.optimizer import DEFAULT_BETAS
from sae.training.absorption_penalty import COSINE_MARGIN, INTERVAL_STEPS, AbsorptionPenalty, ParentTable, find_parents
from sae.training.optimizer import OptimizerConfig, SAEOptimizer
from tests.helpers.factories import make_random_sae

COEFFICIENT = 3.0


def make_penalty(optimizer="adam", compute_dtype=None):
    """Return a penalty on random pairs of correlated decoder rows, and the arguments of its `update_pairs`."""
    model = make_random_sae(100, 9)
    model.w_dec.data = normalize(torch.randn(9, 100) + 0.7 * torch.randn(100), dim=1)
    parents = ParentTable(torch.randint(9, (9, 4)), torch.rand(9, 4).where(torch.rand(9, 4) < 0.5, 0))
    mean_squared_activations = torch.rand(9)
    penalty = AbsorptionPenalty(SAEOptimizer(model, compute_dtype, OptimizerConfig(optimizer)), COEFFICIENT)
    penalty.update_pairs(parents, mean_squared_activations)
    return penalty, parents, mean_squared_activations


def test_find_parents_ignores_frequent_independent_latents():
    torch.manual_seed(0)
    fired = torch.rand(3000, 30) < 0.03
    fired[:, 7] = torch.rand(3000) < 0.6
    fired[:, 8] = torch.rand(3000) < 0.2
    fired[:, 3] = fired[:, 8] & (torch.rand(3000) < 0.4)
    fired[:, 20] = fired[:, 3] & (torch.rand(3000) < 0.4)
    fired[:, 0] = False
    codes = reference.select_threshold(fired.float(), torch.eye(30), torch.zeros(30), torch.zeros(30))

    parents = find_parents(codes, fired.float().mean(0))

    pairs = {(child, int(parents.indices[child, index])) for child, index in parents.scores.nonzero().tolist()}
    assert pairs == {(3, 8), (20, 3), (20, 8)}
    assert parents.scores[parents.scores > 0].min() > 0.95


def compute_expected_gradient(penalty, parents, mean_squared_activations):
    w_dec = penalty.model.w_dec.detach()
    child_rows = w_dec.clone().requires_grad_()
    cosines = (normalize(child_rows, dim=1)[:, None] * w_dec[parents.indices]).sum(2)
    excess = (cosines.abs() - COSINE_MARGIN / 100**0.5).relu()
    (COEFFICIENT * mean_squared_activations[:, None] * parents.scores**2 * excess**2).sum().backward()
    assert child_rows.grad.any()
    return child_rows.grad


def test_apply_gradient_matches_autograd():
    penalty, *pairs = make_penalty()
    gradient = compute_expected_gradient(penalty, *pairs)

    penalty.apply_gradient(0.1)

    assert_close(penalty.optimizer.states["w_dec"].exp_avg, INTERVAL_STEPS * (1 - DEFAULT_BETAS[0]) * gradient)


def test_apply_gradient_moves_rows_directly_with_rowwise_optimizer():
    penalty, *pairs = make_penalty("rowwise", torch.bfloat16)
    gradient = compute_expected_gradient(penalty, *pairs)
    state = penalty.optimizer.states["w_dec"]
    state.exp_avg_sq.fill_(0.01)
    state.step_counts.fill_(10**6)
    expected_moment = 0.01 + INTERVAL_STEPS * (1 - DEFAULT_BETAS[1]) * gradient.square().mean(dim=1)
    expected_weight = normalize(state.weight - INTERVAL_STEPS * 0.01 * gradient / expected_moment.sqrt()[:, None])

    penalty.apply_gradient(0.01)

    assert_close(state.exp_avg_sq, expected_moment)
    assert_close(state.weight, expected_weight)
    assert torch.equal(state.compute_weight, state.weight.bfloat16())


@pytest.mark.parametrize("optimizer", ["adam", "rowwise"])
def test_apply_gradient_does_nothing_when_step_is_disabled(optimizer):
    penalty, _, _ = make_penalty(optimizer)
    state = penalty.optimizer.states["w_dec"]
    state_before = copy.deepcopy(state)

    penalty.apply_gradient(0.1, step_enabled=torch.tensor(False))

    assert_close(vars(state), vars(state_before), rtol=0, atol=0)
