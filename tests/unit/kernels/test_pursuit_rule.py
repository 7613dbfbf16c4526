"""`PursuitRule` and its backward pass, through the `Pursuit` architecture."""

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from sae.models import Pursuit

WIDTH = 100
LATENT_COUNT = 300
L0 = 4


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = Pursuit(WIDTH, LATENT_COUNT, l0=L0)
    model.w_dec.data = normalize(torch.randn(LATENT_COUNT, WIDTH), dim=1)
    model.b_dec.data.normal_()
    model.threshold.fill_(0.3)
    return model


@pytest.fixture(params=["fused", "reference"])
def each_backend(request, force_int8_prefilter, monkeypatch):
    monkeypatch.setenv("SAE_KERNELS", request.param)


def make_sparse_inputs(model, row_count=200):
    """Return dense ground-truth codes and the inputs that they decode to."""
    latent_indices = torch.randint(LATENT_COUNT, (row_count, L0))
    true_codes = torch.zeros(row_count, LATENT_COUNT).scatter(1, latent_indices, 1 + torch.rand(row_count, L0))
    return true_codes, model.decode(true_codes).detach()


def test_pursuit_recovers_true_codes(model, each_backend):
    true_codes, x = make_sparse_inputs(model)

    assert_close(model.encode(x), true_codes, rtol=0, atol=1e-2)


def test_pursuit_encodes_rows_independently(model, each_backend):
    _, x = make_sparse_inputs(model)

    encoded_separately = torch.stack([model.encode(row) for row in x[:5]])

    assert_close(encoded_separately, model.encode(x)[:5])


def test_pursuit_returns_sorted_codes_when_input_is_batched(model, each_backend):
    true_codes, x = make_sparse_inputs(model)

    codes = model.encode_sparse(x.view(2, 100, WIDTH))

    assert codes.shape == (2, 100, LATENT_COUNT)
    assert codes.indices.tolist() == true_codes.nonzero()[:, 1].tolist()


def test_pursuit_accepts_empty_input(model, each_backend):
    assert model(torch.empty(0, WIDTH)).shape == (0, WIDTH)


def test_pursuit_confines_nan_to_its_row(model, each_backend):
    _, x = make_sparse_inputs(model)
    x[3, 0] = torch.nan

    assert model(x).isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 0.01), (torch.float16, 0.05)])
def test_pursuit_gradients_match_least_squares(model, dtype, tolerance):
    true_codes, x = make_sparse_inputs(model, row_count=5)
    x = (x + 0.02 * torch.randn_like(x)).requires_grad_()
    grad_codes = 1e-4 * torch.randn(5, LATENT_COUNT)
    solutions = []
    for row, row_codes in zip(x, true_codes, strict=True):
        active_weight = model.w_dec[row_codes > 0]
        solutions.append(torch.linalg.solve(active_weight @ active_weight.T, active_weight @ (row - model.b_dec)))
    expected_loss = torch.cat(solutions) @ grad_codes[true_codes > 0]
    expected_gradients = torch.autograd.grad(expected_loss, [x, model.w_dec, model.b_dec])

    model.to(dtype)
    actual_loss = (model.encode(x) * grad_codes).sum()
    actual_gradients = torch.autograd.grad(actual_loss, [x, model.w_dec, model.b_dec])

    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert torch.dist(actual, expected) < tolerance * expected.norm()
