"""The fused step of every architecture, compared with autograd and `torch.optim.Adam` on its float64 loss formula."""

import copy

import pytest
import torch
from torch.testing import assert_close

from sae.kernels import cpu, reference
from sae.kernels.optimizer import DEFAULT_BETAS
from sae.models import SAE, base
from sae.training.step import FusedStep
from tests.helpers import reference_losses
from tests.helpers.factories import ARCHITECTURE_VARIANTS, LAYOUTS, make_random_sae

pytestmark = pytest.mark.usefixtures("force_int8_prefilter")

LR = 1e-3
COEFFICIENT = 0.7


def make_reference_optimizer(model):
    bias_lr = LR * model.width**0.5 / 2
    parameter_groups = [
        {"params": [parameter], "lr": bias_lr if name in ("b_enc", "b_mag", "threshold") else LR}
        for name, parameter in model.named_parameters()
    ]
    return torch.optim.Adam(parameter_groups)


def assert_matches_autograd(model, batches, backend, compute_loss=reference_losses.compute_loss):
    """Train `model` and a float64 copy on `batches`, compare them, and return the last step's output."""
    expected_model = copy.deepcopy(model).double()
    expected_optimizer = make_reference_optimizer(expected_model)
    dead_mask = torch.arange(model.latents) % 3 == 0
    step = FusedStep(model, backend=backend)

    for batch in batches:
        expected_optimizer.zero_grad()
        expected_loss = compute_loss(expected_model, *model.layout.split(batch.double()), COEFFICIENT, dead_mask)
        expected_loss.backward()
        with torch.no_grad():
            w_dec = expected_model.w_dec
            w_dec.grad -= (w_dec.grad * w_dec).sum(1, keepdim=True) * w_dec
            expected_optimizer.step()
            w_dec /= w_dec.norm(dim=1, keepdim=True)

        output = step.update_weights(batch.to(model.w_enc.dtype), LR, COEFFICIENT, dead_mask)
        assert output.compute_loss().item() == pytest.approx(expected_loss.item(), rel=1e-4)

    for name, expected_parameter in expected_model.named_parameters():
        expected_moment = expected_optimizer.state[expected_parameter]["exp_avg"]
        moment_error = (step.optimizer.states[name].exp_avg - expected_moment).norm()
        assert moment_error <= 1e-4 * expected_moment.norm() + 1e-9, name
        # Adam takes a full step in either direction on a gradient that rounds to almost zero, so a few may differ.
        mismatch_mask = (model.get_parameter(name) - expected_parameter).abs() > LR / 100
        assert mismatch_mask.double().mean() < 1e-3, name
    return output


@pytest.mark.parametrize("backend, dtype", [(cpu, torch.float), (reference, torch.double)])
@pytest.mark.parametrize("layout_name", LAYOUTS)
@pytest.mark.parametrize("variant", ARCHITECTURE_VARIANTS)
def test_step_matches_autograd(variant, layout_name, backend, dtype):
    layout, skip = LAYOUTS[layout_name]
    model = make_random_sae(layout, 131, bias=-0.8, skip=skip, **ARCHITECTURE_VARIANTS[variant]).to(dtype)

    output = assert_matches_autograd(model, torch.randn(3, 23, sum(layout.sites)), backend)

    assert output.compute_l0() > 1


@pytest.mark.parametrize("variant", ARCHITECTURE_VARIANTS)
@pytest.mark.parametrize("batch_size, width, latent_count", [(1, 2, 1), (7, 33, 129), (33, 127, 501)])
@pytest.mark.parametrize("bias", [-50.0, -2.0, 6.0])
def test_step_matches_autograd_at_any_density(variant, batch_size, width, latent_count, bias):
    model = make_random_sae(width, latent_count, bias, **ARCHITECTURE_VARIANTS[variant])

    assert_matches_autograd(model, torch.randn(2, batch_size, width), backend=None)


@pytest.mark.parametrize("backend", [cpu, reference, None])
def test_step_matches_autograd_when_batch_has_empty_and_full_rows(backend):
    model = make_random_sae(37, 203, bias=-2.5)
    model.w_enc.data[:, 0] = 0.2
    batches = torch.randn(1, 50, 37)
    batches[0, 4] = 0
    batches[0, 17, 0] = 50

    entry_counts = assert_matches_autograd(model, batches, backend).codes.offsets.diff()

    assert entry_counts[4] == 0
    assert entry_counts[17] == 203


def test_batchtopk_step_selects_all_entries_when_threshold_is_too_high():
    model = make_random_sae(19, 77, arch="batchtopk", l0=3)
    model.threshold.fill_(100)

    output = assert_matches_autograd(model, torch.randn(1, 40, 19), cpu)

    assert output.codes.count_firings().sum() == 120


def test_auxk_gradient_is_proportional_to_its_weight_on_dead_latents_only():
    x = torch.randn(30, 19)
    dead_mask = torch.arange(77) < 20
    moments = {}
    for auxk in (0, 0.5, 1):
        step = FusedStep(make_random_sae(19, 77, arch="topk", l0=3, auxk=auxk))
        step.update_weights(x, LR, 0.0, dead_mask)
        moments[auxk] = {name: state.exp_avg for name, state in step.optimizer.states.items()}

    assert torch.equal(moments[0]["b_dec"], moments[1]["b_dec"])
    for name in ("w_enc", "b_enc", "w_dec"):
        half_contribution = moments[0.5][name] - moments[0][name]
        full_contribution = moments[1][name] - moments[0][name]
        assert_close(full_contribution, 2 * half_contribution)
        assert full_contribution[dead_mask].any()
        assert not full_contribution[~dead_mask].any()


def test_step_matches_autograd_when_architecture_has_custom_parameters(monkeypatch):
    monkeypatch.setitem(base.ARCHITECTURES, "scaled", SAE)  # so that the name is removed afterwards

    class Scaled(SAE, name="scaled"):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.gain = torch.nn.Parameter(torch.tensor(1.3))

        def activate(self, selected):
            return selected.with_values(selected.values * self.gain)

        def penalty(self, codes):
            return codes.values.tanh() * codes.lookup(self.w_enc.norm(dim=1))

    def compute_loss(model, x, target, coefficient, _):
        z = reference_losses.compute_pre_activations(model, x).relu() * model.gain
        squared_errors = (reference_losses.compute_output(model, x, z) - target).square().sum(1)
        return (squared_errors + coefficient * z.tanh() @ model.w_enc.norm(dim=1)).mean()

    model = make_random_sae(19, 77, bias=-1.5, arch="scaled")
    assert_matches_autograd(model, torch.randn(3, 40, 19), cpu, compute_loss)


@pytest.mark.parametrize("variant", ["l1", "topk", "matryoshka"])
def test_cpu_step_is_independent_of_thread_count(variant):
    original_thread_count = torch.get_num_threads()
    weights = []
    try:
        for thread_count in (1, 2):
            torch.set_num_threads(thread_count)
            model = make_random_sae(50, 300, bias=-2.0, **ARCHITECTURE_VARIANTS[variant])
            FusedStep(model, backend=cpu).update_weights(torch.randn(100, 50), LR, COEFFICIENT)
            assert torch.get_num_threads() == thread_count
            weights.append((model.w_enc, model.w_dec))
    finally:
        torch.set_num_threads(original_thread_count)

    assert_close(*weights, rtol=0, atol=0)


def test_robust_step_has_gradient_of_cauchy_loss():
    model = make_random_sae(9, 40).double()
    x = torch.randn(31, 9).double() * 3 * torch.rand(31, 1)
    z = (x @ model.w_enc.T + model.b_enc).relu()
    squared_errors = (z @ model.w_dec + model.b_dec - x).square().sum(1)
    median = squared_errors.median().detach()
    step = FusedStep(copy.deepcopy(model), backend=reference, robust=True)

    step.update_weights(x, LR, COEFFICIENT)

    (2 * median * (squared_errors / median).log1p() + COEFFICIENT * z.sum(1)).mean().backward()
    for name in ("w_enc", "b_enc", "b_dec"):
        assert_close(step.optimizer.states[name].exp_avg, (1 - DEFAULT_BETAS[0]) * getattr(model, name).grad)
