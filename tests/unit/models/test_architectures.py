"""Inference with every architecture, as an autoencoder, a transcoder and a crosscoder."""

import pytest
import torch
from torch.testing import assert_close

from sae.models import get_architecture
from tests.helpers.factories import ARCHITECTURE_VARIANTS, LAYOUTS, make_random_sae
from tests.helpers.reference_losses import compute_codes, compute_output


@pytest.fixture(params=LAYOUTS)
def layout_and_skip(request):
    return LAYOUTS[request.param]


@pytest.fixture(params=ARCHITECTURE_VARIANTS)
def model(request, layout_and_skip, force_int8_prefilter):
    layout, skip = layout_and_skip
    return make_random_sae(layout, 131, skip=skip, **ARCHITECTURE_VARIANTS[request.param])


def test_inference_matches_reference(model):
    x = torch.randn(40, model.width, requires_grad=True)
    expected_z = compute_codes(model, x)
    expected_output = compute_output(model, x, expected_z)
    expected_gradients = torch.autograd.grad(expected_output.sin().sum(), [x, model.w_enc])

    output = model(x)
    gradients = torch.autograd.grad(output.sin().sum(), [x, model.w_enc])

    assert_close(model.encode_sparse(x).values, expected_z[expected_z != 0])
    assert_close(output, expected_output)
    assert_close(gradients, expected_gradients, rtol=1e-4, atol=1e-4)


def test_encode_is_independent_of_other_rows(model):
    x = torch.randn(40, model.width)
    expected = compute_codes(model, x)
    model.train()

    assert_close(torch.stack([model.encode(row) for row in x]), expected)
    assert_close(model.encode(torch.cat([x[:3], 100 * x]))[:3], expected[:3])
    assert model(x[:0]).shape == (0, model.out_width)


@pytest.mark.parametrize("arch", ["topk", "batchtopk", "matryoshka", "groupmax", "pursuit"])
def test_has_fixed_l0_is_true_when_l0_is_an_option(arch):
    assert get_architecture(arch).HAS_FIXED_L0


@pytest.mark.parametrize("arch", ["l1", "jumprelu", "gated"])
def test_has_fixed_l0_is_false_when_architecture_has_penalty(arch):
    assert not get_architecture(arch).HAS_FIXED_L0
