"""The training step and inference on the Triton backends, compared with plain PyTorch."""

import copy

import pytest
import torch
from torch.testing import assert_close

from sae.kernels import reference
from sae.kernels.gpu import TritonTrainingBackend
from sae.training.absorption_penalty import AbsorptionPenalty, ParentTable
from sae.training.optimizer import OptimizerConfig, SAEOptimizer
from sae.training.step import FusedStep
from tests.gpu import DEVICE
from tests.helpers.factories import ARCHITECTURE_VARIANTS, LAYOUTS, make_random_sae

pytestmark = pytest.mark.triton

VARIANT_LAYOUT_PAIRS = list(zip(ARCHITECTURE_VARIANTS, [*reversed(LAYOUTS)] * 2, strict=True))


@pytest.mark.parametrize("use_dense", [False, True])
@pytest.mark.parametrize("variant, layout_name", VARIANT_LAYOUT_PAIRS)
def test_step_matches_float64_reference(use_dense, variant, layout_name, monkeypatch):
    monkeypatch.setattr(TritonTrainingBackend, "prefers_dense", lambda *_: use_dense)
    layout, skip = LAYOUTS[layout_name]
    dead_mask = torch.arange(14, device=DEVICE) % 3 == 0
    # Without rounding beforehand, an entry near its threshold could be selected by only one of the two steps.
    model = make_random_sae(layout, 14, 0.0, skip=skip, **ARCHITECTURE_VARIANTS[variant]).bfloat16().float().to(DEVICE)
    x = torch.randn(6, sum(layout.sites)).bfloat16().float().to(DEVICE)
    step = FusedStep(model)
    reference_step = FusedStep(copy.deepcopy(model).double(), backend=reference)

    output = step.update_weights(x, 1e-3, 0.7, dead_mask)
    reference_step.update_weights(x.double(), 1e-3, 0.7, dead_mask)

    assert output.used_dense_backend == use_dense
    for name, expected_state in reference_step.optimizer.states.items():
        error = torch.dist(step.optimizer.states[name].exp_avg, expected_state.exp_avg)
        assert error < 0.02 * expected_state.exp_avg.norm(), name


@pytest.mark.parametrize("is_enabled", [True, False])
def test_fused_absorption_penalty_matches_plain_pytorch(is_enabled, monkeypatch):
    parent_indices = torch.stack([torch.arange(9).roll(1), torch.arange(9).roll(4)], 1)
    parents = ParentTable(parent_indices.to(DEVICE), (torch.rand(9, 2) - 0.2).relu().to(DEVICE))
    initial_model = make_random_sae(5, 9).to(DEVICE)
    monkeypatch.setattr("sae.training.absorption_penalty.COSINE_MARGIN", 0.8)
    states = []
    for kernels in ("fused", "reference"):
        monkeypatch.setenv("SAE_KERNELS", kernels)
        optimizer = SAEOptimizer(copy.deepcopy(initial_model), torch.bfloat16, OptimizerConfig("rowwise"))
        optimizer.states["w_dec"].exp_avg_sq.fill_(0.01)
        penalty = AbsorptionPenalty(optimizer, coefficient=3.0)
        penalty.update_pairs(parents, torch.ones(9, device=DEVICE))
        penalty.apply_gradient(0.01, torch.tensor(is_enabled, device=DEVICE))
        states.append(vars(optimizer.states["w_dec"]))

    assert_close(*states)
    moved_count = (states[0]["weight"] != initial_model.w_dec).any(1).sum()
    assert 0 < moved_count < 9 if is_enabled else moved_count == 0


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr("sae.models.base.is_small_matmul", lambda *_: False)  # or the kernels would not run
    return make_random_sae(21, 70).to(DEVICE)


def compute_dense_output(model, x):
    return (x @ model.w_enc.T + model.b_enc).relu() @ model.w_dec + model.b_dec


def test_forward_matches_dense_formula_with_gradients(model):
    x = torch.randn(2, 3, 21, device=DEVICE, requires_grad=True)
    inputs = [x, *model.parameters()]

    actual = model(x)
    expected = compute_dense_output(model, x)

    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual.sin().sum(), inputs), torch.autograd.grad(expected.sin().sum(), inputs))


def test_forward_accepts_empty_batch(model):
    assert model(torch.zeros(0, 3, 21, device=DEVICE)).shape == (0, 3, 21)


def test_forward_approximates_float32_when_model_is_bfloat16(model):
    x = torch.randn(2, 3, 21, device=DEVICE)
    expected = compute_dense_output(model, x)

    assert_close(model.bfloat16()(x).float(), expected, rtol=0.05, atol=0.1)
