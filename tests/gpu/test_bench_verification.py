"""The checks that `sae bench` and the first step of a run make on the GPU kernels."""

import pytest
import torch

import sae
from sae.kernels.gpu import TritonTrainingBackend, fused_optimizer
from sae.training.step import FusedStep
from tests.gpu import DEVICE
from tests.helpers.factories import make_random_sae

pytestmark = pytest.mark.triton

BENCH_KWARGS = {"batch": 4, "width": 6, "latents": 8, "l0": 2, "steps": 2, "device": DEVICE}


def test_bench_verifies_all_kernels_and_cuda_graph(monkeypatch):
    monkeypatch.setattr("sae.runs.benchmark.BATCH_COUNT", 3)

    errors = sae.bench(**BENCH_KWARGS)["kernel_errors"]

    assert " ".join(errors) == "select select_top descend residual sum_by_latent update step encode decode graph"
    assert errors["graph"] == 0


def test_bench_names_kernel_when_its_result_is_wrong(monkeypatch):
    original_update = fused_optimizer.update_matrix

    def update_with_wrong_lr(optimizer, order, gradient, lr, *args):
        original_update(optimizer, order, gradient, 1.1 * lr, *args)

    monkeypatch.setattr(fused_optimizer, "update_matrix", update_with_wrong_lr)

    with pytest.raises(sae.UserError, match=r"`update` .* relative error.*SAE_KERNELS=reference"):
        sae.bench(**BENCH_KWARGS)


@pytest.mark.parametrize(
    "method_name, kernel_name, corrupt",
    [
        ("select_threshold", "select", lambda codes: codes.filter(codes.indices != codes.indices[0])),
        ("compute_residual", "residual", lambda error: error._replace(value_gradients=1.1 * error.value_gradients)),
        ("sum_by_latent", "sum_by_latent", lambda sums: sums.roll(1)),
        ("update_counters", "counters", lambda firing_counts: firing_counts + 1),
    ],
)
def test_first_step_names_kernel_when_its_result_is_wrong(method_name, kernel_name, corrupt):
    step = FusedStep(make_random_sae(6, 8, bias=0.5).to(DEVICE))
    assert isinstance(step.backend, TritonTrainingBackend)
    method = getattr(step.backend, method_name)
    setattr(step.backend, method_name, lambda *arguments: corrupt(method(*arguments)))

    with pytest.raises(sae.UserError, match=f"`{kernel_name}` .* relative error.*SAE_KERNELS=reference"):
        step(torch.randn(4, 6, device=DEVICE), 1e-3)


def test_first_sparse_step_is_verified_after_dense_steps():
    step = FusedStep(make_random_sae(6, 8, bias=0.5).to(DEVICE))
    batch = torch.randn(4, 6, device=DEVICE)
    sum_by_latent = step.backend.sum_by_latent
    step.backend.sum_by_latent = lambda codes: sum_by_latent(codes).roll(1)
    step.backend.prefers_dense = lambda *_: True
    assert step(batch, 1e-3).used_dense_backend

    step.backend.prefers_dense = lambda *_: False
    with pytest.raises(sae.UserError, match="`sum_by_latent`"):
        step(batch, 1e-3)
