import pytest
import torch
from torch.testing import assert_close

import sae
from tests.helpers.formats import (
    INPUTS,
    SKIP_WEIGHT,
    TOLERANCE,
    compute_pre_activations,
    decode,
    keep_top_k,
    list_sites,
    make_weights_with_names,
    write_files,
)

STATE = make_weights_with_names("W_enc", "b_enc", "W_dec", "b_dec", transposed=["W_enc"])
CONFIG = {"model_kind": "transcoder_set", "feature_input_hook": "hook_resid_mid", "feature_output_hook": "hook_mlp_out"}


@pytest.mark.parametrize(
    "config, state, activate",
    [
        ({}, {}, torch.relu),
        ({}, {"activation_function.threshold": torch.full((8,), 0.8)}, lambda pre: pre * (pre > 0.8)),
        ({"activation": "topk", "k": 6}, {}, lambda pre: keep_top_k(pre, 6)),
    ],
    ids=["relu", "jumprelu", "topk"],
)
def test_load_supports_each_activation(tmp_path, config, state, activate):
    files = {"config.yaml": CONFIG | config, "layer_2.safetensors": STATE | state | {"W_skip": SKIP_WEIGHT}}
    expected = decode(activate(compute_pre_activations(INPUTS))) + INPUTS @ SKIP_WEIGHT.T

    model = sae.load(write_files(tmp_path, files))

    assert_close(model(INPUTS), expected, **TOLERANCE)
    assert list_sites(model) == ["blocks.2.hook_resid_mid", "blocks.2.hook_mlp_out"]


@pytest.mark.parametrize(
    "config_name, state, message",
    [
        ("other.yaml", {}, "has no config.yaml"),
        ("config.yaml", {"threshold": torch.ones(8)}, "do not define: threshold"),
        ("config.yaml", {"activation_function.threshold": -torch.ones(8)}, "negative thresholds"),
    ],
)
def test_load_rejects_ambiguous_or_unsupported_files(tmp_path, config_name, state, message):
    path = write_files(tmp_path, {config_name: CONFIG, "layer_2.safetensors": STATE | state})

    with pytest.raises(sae.UserError, match=message):
        sae.load(path)
