from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import sae
from sae.origin import Origin, SiteOrigin
from tests.helpers.factories import make_random_sae


def encode_reference(model, x):
    return ((x - model.centre) @ model.w_enc.T + model.b_enc).relu()


@pytest.fixture
def model():
    model = make_random_sae(21, 101, bias=-2.0)
    model.centre.normal_(0, 0.2)
    return model


@pytest.mark.usefixtures("force_int8_prefilter")
@pytest.mark.parametrize("batch_shape", [(), (0,), (1,), (100,), (5, 9)])
def test_inference_matches_reference(model, batch_shape):
    x = torch.randn(*batch_shape, 21)
    expected_z = encode_reference(model, x)
    expected_output = expected_z @ model.w_dec + model.b_dec

    codes = model.encode_sparse(x)

    assert_close(model.encode(x), expected_z)
    assert_close(codes.values, expected_z[expected_z > 0])
    assert_close(codes.indices, expected_z.nonzero()[:, -1])
    assert_close(model(x), expected_output)
    assert_close(model.decode(expected_z), expected_output)
    assert_close(model.decode(codes), expected_output)


@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.half, torch.Tensor.double, torch.Tensor.numpy, lambda x: x.T.contiguous().T],
    ids=["float16", "float64", "numpy", "column_major"],
)
def test_forward_converts_input_type(model, convert):
    x = torch.randn(40, 21).half()

    assert_close(model(convert(x)), model(x.float()))


@pytest.mark.parametrize(
    "reconstruct",
    [lambda model, x: model(x), lambda model, x: model.decode(model.encode(x))],
    ids=["forward", "encode_decode"],
)
def test_gradients_match_reference(model, reconstruct):
    x = torch.randn(3, 20, 21, requires_grad=True)
    leaves = [x, *model.parameters()]
    expected_output = encode_reference(model, x) @ model.w_dec + model.b_dec
    expected = torch.autograd.grad(expected_output.sin().sum(), leaves)

    actual = torch.autograd.grad(reconstruct(model, x).sin().sum(), leaves)

    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_forward_supports_second_derivatives():
    model = make_random_sae(5, 9).double()
    x = torch.randn(4, 5).double().requires_grad_()

    assert torch.autograd.gradgradcheck(lambda x: model(x).square(), x)


def test_forward_under_autocast_matches_inference_mode(model):
    x = torch.randn(50, 21)
    with torch.inference_mode():
        expected = model(x)

    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(x), expected)
        assert_close(model(x[:2]), expected[:2])


def test_forward_runs_in_forked_worker(model):
    model.requires_grad_(False)
    x = torch.randn(50, 21)
    expected = model(x)

    loader = torch.utils.data.DataLoader([x], None, num_workers=1, collate_fn=model, multiprocessing_context="fork")

    assert_close(list(loader), [expected])


def test_forward_runs_under_torch_compile(model):
    model.requires_grad_(False)
    x = torch.randn(50, 21)

    assert_close(torch.compile(model, backend="eager")(x), model(x))


def test_fold_input_normalization_preserves_function(model):
    x = torch.randn(50, 21)
    centre = 30 * torch.randn(21)
    expected_z = 100 * model.encode(x)
    expected_output = 100 * model(x) + centre

    model.fold_input_normalization(centre, 0.01)

    raw_x = 100 * x + centre
    assert_close(model.encode(raw_x), expected_z, rtol=1e-4, atol=1e-3)
    assert_close(model(raw_x), expected_output, rtol=1e-4, atol=1e-3)


def test_forward_rejects_wrong_width(model):
    with pytest.raises(sae.UserError, match=r"width 21.*\(3, 20\)"):
        model(torch.zeros(3, 20))


@pytest.mark.parametrize(
    "invalidate",
    [
        lambda _: make_random_sae(21, 500).encode_sparse(torch.randn(50, 21)),
        lambda codes: replace(codes, indices=codes.indices + 100),
        lambda codes: codes.with_values(codes.values[1:]),
    ],
    ids=["other_latent_count", "index_out_of_range", "missing_value"],
)
def test_decode_rejects_invalid_codes(model, invalidate):
    invalid_codes = invalidate(model.encode_sparse(torch.randn(50, 21)))

    with pytest.raises(sae.UserError, match="101 latents"):
        model.decode(invalid_codes)


def test_origin_assignment_replaces_origin_record(model):
    model.origin = {"model": "org/name", "site": 3}

    assert model.origin_record == Origin((SiteOrigin(model="org/name", site=3),))
    assert model.origin == {"model": "org/name", "site": 3}
