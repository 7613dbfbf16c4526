"""SAELens variants for which there is no sample saved by SAELens itself."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import sae
from tests.helpers.formats import INPUTS, TOLERANCE, make_random_weights


@pytest.fixture
def weights():
    return make_random_weights()


def write_and_load(directory, tensors, **config):
    # With a byte order mark and CRLF line endings, as a Windows editor would save it.
    config_text = "\ufeff" + json.dumps(config, indent=1).replace("\n", "\r\n")
    (directory / "cfg.json").write_text(config_text, encoding="utf-8")
    save_file(tensors, directory / "sae_weights.safetensors")
    return sae.load(directory)


def compute_pre_activations(weights):
    return (INPUTS - weights["b_dec"]) @ weights["W_enc"] + weights["b_enc"]


def test_load_supports_tanh_relu_with_scaling_factor(weights, tmp_path):
    scaling_factor = weights["W_dec"].norm(dim=1)
    z = compute_pre_activations(weights).relu().tanh()
    expected = (z * scaling_factor) @ weights["W_dec"] + weights["b_dec"]

    model = write_and_load(tmp_path, weights | {"scaling_factor": scaling_factor}, activation_fn_str="tanh-relu")

    assert_close(model(INPUTS), expected, **TOLERANCE)


def test_train_rejects_inference_only_architecture(weights, tmp_path):
    model = write_and_load(tmp_path, weights, activation_fn_str="tanh-relu")

    with pytest.raises(sae.UserError, match="not trained"):
        sae.train(INPUTS, init=model)


def test_load_converts_log_threshold(weights, tmp_path):
    threshold = weights["W_dec"].norm(dim=1)
    pre_activations = compute_pre_activations(weights)

    model = write_and_load(tmp_path, weights | {"log_threshold": threshold.log()}, architecture="jumprelu")

    assert_close(model.encode(INPUTS), pre_activations * (pre_activations > threshold), **TOLERANCE)


def test_load_converts_batchtopk_training_checkpoint(weights, tmp_path):
    rescaled = compute_pre_activations(weights) * weights["W_dec"].norm(dim=1)
    tensors = weights | {"topk_threshold": torch.tensor(1.5)}

    model = write_and_load(tmp_path, tensors, architecture="batchtopk", rescale_acts_by_decoder_norm=True, k=2)

    assert_close(model.encode(INPUTS), rescaled * (rescaled > 1.5), **TOLERANCE)


def test_load_warns_when_activation_scale_is_unknown(weights, tmp_path):
    tensors = {name: tensor.bfloat16() for name, tensor in weights.items()}

    with pytest.warns(UserWarning, match="scaled activations"):
        write_and_load(tmp_path, tensors, normalize_activations=True)


@pytest.mark.parametrize(
    "config, message",
    [
        ({"architecture": "temporal"}, "'temporal'"),
        ({"activation_fn_kwargs": {"signed": True}}, "abstopk"),
        ({"architecture": "gated"}, "missing key 'b_gate'"),
    ],
)
def test_load_rejects_unsupported_config(weights, tmp_path, config, message):
    with pytest.raises(sae.UserError, match=message):
        write_and_load(tmp_path, weights, **config)


@pytest.mark.parametrize(
    "config, expected_centred",
    [
        ({"model_name": "gpt2-small", "hook_point": "blocks.6.hook_resid_pre"}, True),
        ({"model_name": "gpt2-small", "hook_point": "blocks.6.mlp.hook_post"}, False),
        ({"model_name": "gemma-2b", "hook_name": "blocks.6.hook_resid_pre"}, False),
        ({"metadata": {"model_name": "gpt2", "hook_name": "blocks.6.hook_resid_pre"}}, False),
    ],
)
def test_load_infers_centring_unless_overridden(weights, tmp_path, config, expected_centred):
    inferred = write_and_load(tmp_path, weights, **config).origin
    overridden = sae.load(tmp_path, centred=not expected_centred).origin

    assert inferred["model"] in ("openai-community/gpt2", "google/gemma-2b")
    assert inferred["centred"] == expected_centred
    assert overridden["centred"] != expected_centred


@pytest.mark.parametrize(
    "config, expected_processed",
    [
        ({"sae_lens_training_version": "3.19.1", "model_from_pretrained_kwargs": {}}, True),
        ({"sae_lens_training_version": "3.2.0", "model_from_pretrained_kwargs": {"n_devices": 1}}, True),
        ({"sae_lens_training_version": "3.20.0", "model_from_pretrained_kwargs": {}}, False),
        ({"sae_lens_training_version": "3.2.0", "model_class_name": "HookedMamba"}, False),
    ],
)
def test_load_infers_weight_processing_from_training_version(weights, tmp_path, config, expected_processed):
    residual = write_and_load(tmp_path, weights, model_name="gpt2", hook_name="blocks.1.hook_resid_pre", **config)
    attention = write_and_load(tmp_path, weights, model_name="gpt2", hook_name="blocks.1.attn.hook_z", **config)

    assert residual.origin["centred"] == expected_processed
    assert attention.origin["value_bias_folded"] == expected_processed


@pytest.mark.parametrize(
    "metadata, expected_origin",
    [
        ({"prepend_bos": False, "context_size": 59}, {"prepend_bos": False, "context": 59}),
        ({}, {"context": None, "prepend_bos": None, "position_slice": None}),
        ({"seqpos_slice": [5, -5]}, {"position_slice": [5, -5, None]}),
        ({"seqpos_slice": [5]}, {"position_slice": [None, 5, None]}),
        ({"exclude_special_tokens": [0]}, {"keep_special": False}),
        ({"model_from_pretrained_kwargs": {"revision": "step8"}}, {"revision": "step8"}),
        ({"model_from_pretrained_kwargs": {"checkpoint_value": 3000}}, {"revision": "step3000"}),
        ({"model_from_pretrained_kwargs": {"checkpoint_index": 3}}, {"model": None}),
        ({"model_name": "./gpt2"}, {"model": "./gpt2"}),
    ],
)
def test_load_records_metadata_in_origin(weights, tmp_path, metadata, expected_origin):
    origin = write_and_load(tmp_path, weights, metadata={"model_name": "pythia-70m"} | metadata).origin

    assert {name: origin.get(name) for name in expected_origin} == expected_origin


def test_load_folds_scale_of_training_checkpoint(weights, tmp_path):
    (tmp_path / "activation_scaler.json").write_text(json.dumps({"scaling_factor": 3.0}))
    z = ((3 * INPUTS - weights["b_dec"]) @ weights["W_enc"] + weights["b_enc"]).relu()

    model = write_and_load(tmp_path, weights, normalize_activations="expected_average_only_in")

    assert_close(model.encode(INPUTS), z, **TOLERANCE)
    assert_close(model(INPUTS), (z @ weights["W_dec"] + weights["b_dec"]) / 3, **TOLERANCE)


@pytest.mark.parametrize(
    "directory_name, expected_row_norm",
    [("Mistral-7B-Residual-Stream-SAEs/mistral_7b_layer_8", "length"), ("my-run/mistral_7b_layer_8", None)],
)
def test_load_corrects_only_published_release(weights, tmp_path, directory_name, expected_row_norm):
    (tmp_path / directory_name).mkdir(parents=True)

    assert write_and_load(tmp_path / directory_name, weights).row_norm == expected_row_norm


@pytest.mark.parametrize("name", ["b_dec_out", "threshold", "W_skip"])
def test_load_rejects_tensor_that_config_does_not_define(weights, tmp_path, name):
    with pytest.raises(sae.UserError, match=f"do not define: {name}"):
        write_and_load(tmp_path, weights | {name: torch.ones(8)})
