"""The cross-layer transcoder at inference, compared with an ordinary SAE whose matrices have explicit zero blocks."""

import pytest
import torch
from torch.testing import assert_close

import sae
from sae.layout import Layout
from sae.models import CrossLayerTranscoder, get_cross_layer_architecture
from tests.helpers.cross_layer import INPUT_WIDTH, LAYER_COUNT, OUTPUT_WIDTH, make_random_transcoder, to_dense_sae

ARCHITECTURES = ["jumprelu", "batchtopk", "l1"]


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("shape", [(2, 9), (), (0,)])
def test_inference_matches_dense_sae(arch, shape):
    model = make_random_transcoder(arch, skip=True)
    model.centre.normal_()
    dense = to_dense_sae(model)
    x = torch.randn(*shape, model.width, requires_grad=True)
    z = dense.encode(x)

    assert_close(model.encode(x), z)
    assert_close(model(x), dense(x))
    assert_close(model.decode(z), dense.decode(z))
    assert_close(model.decode(model.encode_sparse(x)), dense.decode(z))
    assert_close(torch.autograd.grad(model(x).sin().sum(), x), torch.autograd.grad(dense(x).sin().sum(), x))


def test_inspection_matches_dense_sae():
    model = make_random_transcoder("jumprelu")
    dense = to_dense_sae(model)

    assert_close(model.directions, dense.directions)
    assert_close(model.site_norms(), dense.site_norms())
    assert_close(model.compute_decoder_norms(), dense.compute_decoder_norms())


def test_folding_matches_dense_sae():
    model = make_random_transcoder("jumprelu", skip=True)
    dense = to_dense_sae(model)
    column_count = sum(model.layout.sites)
    centre = torch.randn(column_count)
    column_gains = torch.rand(column_count) + 0.5

    for transcoder in (model, dense):
        transcoder.fold_column_gains(column_gains)
        transcoder.fold_input_normalization(centre, [2.0, 0.5, 3.0, 1.0, 4.0, 0.25])
        transcoder.fold_centre()

    assert_close(to_dense_sae(model).state_dict(), dense.state_dict())


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("later_value", [100.0, torch.nan])
def test_output_does_not_depend_on_later_layers(arch, later_value):
    model = make_random_transcoder(arch, skip=True)
    x = torch.randn(20, model.width)

    for kept_count in range(1, LAYER_COUNT):
        changed_x = x.clone()
        changed_x[:, kept_count * INPUT_WIDTH :] *= later_value
        kept_width = kept_count * OUTPUT_WIDTH
        assert model(changed_x)[:, :kept_width].equal(model(x)[:, :kept_width])
        assert not model(changed_x)[:, kept_width:].equal(model(x)[:, kept_width:])


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("skip", [False, True])
def test_layer_methods_add_up_to_forward(arch, skip):
    model = make_random_transcoder(arch, skip=skip)
    model.centre.normal_()
    x = torch.randn(8, LAYER_COUNT, INPUT_WIDTH)

    output = torch.zeros(8, LAYER_COUNT, OUTPUT_WIDTH)
    for layer in range(LAYER_COUNT):
        output[:, layer:] += model.decode_layer(model.encode_layer(x[:, layer], layer), layer)
        output[:, layer] += model.compute_layer_offset(x[:, layer], layer)

    assert_close(output.flatten(1), model(x.flatten(1)))


def test_from_layers_stores_each_block():
    layers = range(LAYER_COUNT)
    w_enc = torch.randn(LAYER_COUNT, 4, INPUT_WIDTH)
    w_dec = [torch.randn(4, LAYER_COUNT - layer, OUTPUT_WIDTH) for layer in layers]
    w_skip = torch.randn(LAYER_COUNT, OUTPUT_WIDTH, INPUT_WIDTH)
    b_enc, threshold = torch.rand(2, LAYER_COUNT, 4)
    b_dec = torch.randn(LAYER_COUNT, OUTPUT_WIDTH)
    x = torch.randn(6, LAYER_COUNT, INPUT_WIDTH)
    expected = torch.einsum("bli,loi->blo", x, w_skip) + b_dec
    for layer in layers:
        pre_activations = x[:, layer] @ w_enc[layer].T + b_enc[layer]
        z = pre_activations * (pre_activations > threshold[layer])
        expected[:, layer:] += torch.einsum("bn,nto->bto", z, w_dec[layer])

    model = CrossLayerTranscoder.from_layers(w_enc, b_enc, w_dec, b_dec, threshold, w_skip)

    assert_close(model(x.flatten(1)), expected.flatten(1))
    assert model.w_dec.numel() == sum(block.numel() for block in w_dec)
    assert CrossLayerTranscoder.from_layers(w_enc, b_enc, w_dec, b_dec).name == "l1"
    with pytest.raises(ValueError, match="w_dec have shapes"):
        CrossLayerTranscoder.from_layers(w_enc, b_enc, w_dec[::-1], b_dec)


@pytest.mark.parametrize("layer, target_layer", [(2, 1), (-1, 1), (0, LAYER_COUNT)])
def test_get_decoder_rejects_block_that_does_not_exist(layer, target_layer):
    with pytest.raises(sae.UserError, match="layer"):
        make_random_transcoder("l1").get_decoder(layer, target_layer)


@pytest.mark.parametrize("layout", [Layout((4, 4)), Layout((4, 4), (4,)), Layout((4, 5), (4, 4))], ids=str)
def test_constructor_rejects_layout_without_equal_layers(layout):
    with pytest.raises(sae.UserError, match="one input and one target per layer"):
        get_cross_layer_architecture("jumprelu")(layout, 8)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_native_file_round_trip_is_exact(arch, tmp_path):
    model = make_random_transcoder(arch, skip=True)
    sae.save(model, tmp_path / "model.safetensors")

    loaded = sae.load(tmp_path / "model.safetensors")

    assert type(loaded) is type(model)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
