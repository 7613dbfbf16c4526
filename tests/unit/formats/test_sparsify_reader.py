import pytest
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

STATE = make_weights_with_names("encoder.weight", "encoder.bias", "W_dec", "b_dec", transposed=["encoder.weight"])


def write_run(directory, config, run_config, module_name="layers.1.mlp"):
    state = STATE | {"W_skip": SKIP_WEIGHT} if config.get("skip_connection") else STATE
    files = {f"{module_name}/cfg.json": {"k": 3} | config, f"{module_name}/sae.safetensors": state}
    return write_files(directory, {"config.json": run_config} | files)


@pytest.mark.parametrize("has_skip", [False, True])
def test_load_subtracts_b_dec_in_early_transcoder(tmp_path, has_skip):
    z = keep_top_k(compute_pre_activations(INPUTS - STATE["b_dec"]), 3).relu()

    model = sae.load(write_run(tmp_path, {"skip_connection": has_skip}, {"transcode": True}))

    assert_close(model(INPUTS), decode(z) + has_skip * INPUTS @ SKIP_WEIGHT.T, **TOLERANCE)
    assert list_sites(model) == ["layers.1.mlp:input", "layers.1.mlp"]


@pytest.mark.parametrize("has_skip", [False, True])
def test_load_rejects_possible_transcoder_when_no_config_says(tmp_path, has_skip):
    with pytest.raises(sae.UserError, match="may be an SAE or a transcoder"):
        sae.load(write_run(tmp_path, {"skip_connection": has_skip}, {}))


def test_load_reads_origin_from_run_config(tmp_path):
    run_config = {"model": "EleutherAI/pythia-70m", "revision": "step1000", "ctx_len": 2048}

    model = sae.load(write_run(tmp_path, {}, run_config, "layers.1/seed0"))

    expected = {"model": run_config["model"], "revision": "step1000", "site": "layers.1", "context": 2048}
    assert model.origin == expected | {"tokenizer_prefix": True}


def test_load_rejects_skip_weight_that_config_does_not_declare(tmp_path):
    path = write_files(tmp_path, {"cfg.json": {"k": 3}, "sae.safetensors": STATE | {"W_skip": SKIP_WEIGHT}})

    with pytest.raises(sae.UserError, match="do not define: W_skip"):
        sae.load(path)
