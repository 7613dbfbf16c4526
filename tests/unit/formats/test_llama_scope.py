import pytest
import torch
from torch.testing import assert_close

import sae
from tests.helpers.formats import (
    INPUTS,
    TOLERANCE,
    compute_pre_activations,
    decode,
    make_weights_with_names,
    write_files,
)

STATE = make_weights_with_names(
    "encoder.weight", "encoder.bias", "decoder.weight", "decoder.bias", transposed=["encoder.weight", "decoder.weight"]
)
SITE = "blocks.3.hook_resid_post"
CONFIG = {"hook_point_in": SITE, "jump_relu_threshold": 4.0, "dataset_average_activation_norm": {"in": 5.0}}
SCALE = 6**0.5 / 5


def test_load_applies_threshold_to_raw_units_times_decoder_norm(tmp_path):
    write_files(tmp_path, {"hyperparams.json": CONFIG, "checkpoints/final.safetensors": STATE})
    pre_activations = compute_pre_activations(SCALE * INPUTS)
    z = pre_activations * (pre_activations / SCALE * STATE["decoder.weight"].norm(dim=0) > 4)

    model = sae.load(tmp_path)

    assert_close(model.encode(INPUTS), z, **TOLERANCE)
    assert_close(model(INPUTS), decode(z) / SCALE, **TOLERANCE)


def test_load_reads_threshold_and_mean_norm_from_r1_tensors(tmp_path):
    state = STATE | {"log_jumprelu_threshold": torch.zeros(8)}
    state[f"dataset_average_activation_norm.{SITE}"] = torch.tensor(5.0)
    write_files(tmp_path, {"config.json": {"hook_point_in": SITE}, "sae_weights.safetensors": state})
    pre_activations = compute_pre_activations(SCALE * INPUTS)

    assert_close(sae.load(tmp_path)(INPUTS), decode(pre_activations * (pre_activations > 1)) / SCALE, **TOLERANCE)


@pytest.mark.parametrize(
    "config, message",
    [
        ({"hook_point_out": "blocks.3.hook_mlp_out"}, "a transcoder of Llama Scope"),
        ({"norm_activation": "token-wise"}, "'token-wise'"),
        ({"apply_decoder_bias_to_pre_encoder": True}, "apply_decoder_bias_to_pre_encoder True"),
    ],
)
def test_load_rejects_config_with_another_formula(tmp_path, config, message):
    write_files(tmp_path, {"hyperparams.json": CONFIG | config, "checkpoints/final.safetensors": STATE})

    with pytest.raises(sae.UserError, match=message):
        sae.load(tmp_path)
