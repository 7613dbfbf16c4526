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
    list_sites,
    make_weights_with_names,
    write_files,
)

STATE = make_weights_with_names("w_enc", "b_enc", "w_dec", "b_dec") | {"threshold": torch.full((8,), 0.8)}


def test_load_infers_skip_transcoder_from_published_path(tmp_path):
    directory = tmp_path / "gemma-scope-2-270m-pt/transcoder_all/layer_5_width_16k_l0_big_affine"
    write_files(directory, {"params.safetensors": STATE | {"affine_skip_connection": SKIP_WEIGHT}})
    pre_activations = compute_pre_activations(INPUTS)

    model = sae.load(directory)

    assert_close(model(INPUTS), decode(pre_activations * (pre_activations > 0.8)) + INPUTS @ SKIP_WEIGHT, **TOLERANCE)
    assert list_sites(model) == ["blocks.5.mlp.hook_in", "blocks.5.hook_mlp_out"]
    assert model.origin_record.inputs[0].model == "google/gemma-3-270m"


def test_load_reads_origin_from_config(tmp_path):
    config = {"model_name": "gemma-v3-4b-it", "hf_hook_point_in": "model.layers.7.self_attn.o_proj.input"}

    model = sae.load(write_files(tmp_path, {"config.json": config, "params.safetensors": STATE}))

    assert list_sites(model) == ["blocks.7.attn.hook_z"]
    assert model.origin["model"] == "google/gemma-3-4b-it"


@pytest.mark.parametrize(
    "directory_name, config, message",
    [
        ("copy", {}, "may be an SAE or a transcoder"),
        ("mlp_out/layer_5_width_16k", {"hf_hook_point_in": "model.layers.5.output"}, "ambiguous: the site"),
        ("mlp_out/layer_5_width_16k", {"hf_hook_point_out": "model.layers.5.output"}, "ambiguous: the output site"),
        ("mlp_out/layer_5_width_16k", {"affine_connection": True}, "missing key 'affine_skip_connection'"),
        ("gemma-scope-2-1b-pt/crosscoder/width_262k", {}, "a crosscoder"),
    ],
)
def test_load_rejects_ambiguous_or_unsupported_files(tmp_path, directory_name, config, message):
    path = write_files(tmp_path / directory_name, {"config.json": config, "params.safetensors": STATE})

    with pytest.raises(sae.UserError, match=message):
        sae.load(path)
