import pytest
from torch.testing import assert_close

import sae
from tests.helpers.formats import (
    INPUTS,
    TOLERANCE,
    compute_pre_activations,
    decode,
    keep_top_k,
    make_weights_with_names,
    write_files,
)

STATE = make_weights_with_names("W_enc", "b_enc", "W_dec", "b_dec", transposed=["W_enc", "W_dec"])
REPOSITORY_NAME = "SAE-Res-Qwen3-1.7B-Base-W32K-L0_3"


@pytest.mark.parametrize(
    "directory_name, config", [(REPOSITORY_NAME, {}), ("copy", {"k": 3, "base_model": "Qwen/Qwen3-1.7B-Base"})]
)
def test_load_reads_k_and_model_from_path_or_config(tmp_path, directory_name, config):
    model = sae.load(write_files(tmp_path / directory_name, {"config.json": config, "layer5.sae.pt": STATE}))

    assert_close(model(INPUTS), decode(keep_top_k(compute_pre_activations(INPUTS), 3).relu()), **TOLERANCE)
    assert model.origin == {"model": "Qwen/Qwen3-1.7B-Base", "site": "blocks.5.hook_resid_post", "context": 1024}


@pytest.mark.parametrize(
    "directory_name, config, message",
    [
        ("copy", {}, "neither a config nor its path states k"),
        (REPOSITORY_NAME, {"k": 4}, "k is 4 in its config but 3 in its path"),
        (REPOSITORY_NAME, {"hook_point": "mlp_out"}, "unsupported Qwen Scope hook_point 'mlp_out'"),
    ],
)
def test_load_rejects_ambiguous_config(tmp_path, directory_name, config, message):
    path = write_files(tmp_path / directory_name, {"config.json": config, "layer5.sae.pt": STATE})

    with pytest.raises(sae.UserError, match=message):
        sae.load(path)
