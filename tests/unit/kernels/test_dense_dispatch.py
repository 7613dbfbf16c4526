"""The choice between dense and sparse code paths, which must not change any result."""

import pytest
import torch
from torch.testing import assert_close

from sae.codes import Codes
from sae.kernels import reference
from sae.models import L1
from sae.training.step import FusedStep
from tests.helpers.factories import ARCHITECTURE_VARIANTS, LAYOUTS, make_random_sae


@pytest.fixture(params=ARCHITECTURE_VARIANTS)
def variant(request):
    return ARCHITECTURE_VARIANTS[request.param]


@pytest.fixture(params=LAYOUTS)
def model(request, variant):
    layout, skip = LAYOUTS[request.param]
    return make_random_sae(layout, 50, skip=skip, **variant)


def compute_outputs_with_gradients(model, x):
    gradients = torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()], materialize_grads=True)
    return model.encode(x), model(x), model(x[0, 0]), model(x[:0]), gradients


def test_dense_forward_matches_sparse_forward(model, monkeypatch):
    x = torch.randn(3, 5, 19, requires_grad=True)
    dense_results = compute_outputs_with_gradients(model, x)

    monkeypatch.setattr(reference, "SMALL_MATMUL_ELEMENTS", -1)
    sparse_results = compute_outputs_with_gradients(model, x)

    assert_close(dense_results, sparse_results, rtol=1e-4, atol=1e-4)


def test_sparse_methods_equal_dense_methods_when_input_is_small(model):
    x = torch.randn(3, 5, 19, requires_grad=True)

    _, reconstruction = model.run(x)

    assert torch.equal(model.encode_sparse(x).to_dense(), model.encode(x))
    assert torch.equal(reconstruction, model(x))


def test_dense_topk_breaks_ties_like_sparse_topk():
    model = make_random_sae(9, 30, arch="topk", l0=4)
    model.b_enc.data[:] = 1
    x = torch.zeros(2, 9)

    assert torch.equal(model.encode(x), model.encode_sparse(x).to_dense())


def test_dense_encode_calls_activate_when_overridden_on_instance():
    model = make_random_sae(9, 30, arch="topk", l0=4)
    model.b_enc.data[:] = 1
    model.activate = lambda selected: selected.with_values(0 * selected.values)

    assert not model.encode(torch.zeros(2, 9)).any()


def test_custom_activate_receives_only_selected_entries():
    class MeanNormalized(L1, name=None):
        def activate(self, selected):
            return selected.with_values(selected.values / selected.values.mean())

    model = MeanNormalized(9, 30)
    model.load_state_dict(make_random_sae(9, 30).state_dict())

    dense_codes = model.encode(torch.randn(20, 9))

    assert dense_codes[dense_codes != 0].mean().item() == pytest.approx(1)


@pytest.mark.parametrize("bias, expected", [(-2.0, False), (0.5, True)])
def test_training_step_uses_dense_backend_only_when_codes_are_dense(bias, expected):
    fused_step = FusedStep(make_random_sae(20, 100, bias))

    output = fused_step.update_weights(torch.randn(30, 20), 1e-3, 1.0)

    assert output.used_dense_backend == expected


def test_from_dense_builds_pattern_on_device_of_values():
    """A GPU also takes the dense path, where `Codes.lookup` needs the indices on the device of the parameters."""
    for device in ("cpu", "meta"):
        codes = Codes.from_dense(torch.empty(3, 5, device=device))

        assert codes.offsets.device == codes.indices.device == torch.device(device)
