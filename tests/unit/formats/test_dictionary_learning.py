import json

import pytest
import torch
from torch.testing import assert_close

import sae
from tests.helpers.formats import (
    INPUTS,
    TOLERANCE,
    compute_pre_activations,
    decode,
    keep_top_k,
    make_random_weights,
    make_weights_with_names,
    write_files,
)

TOPK_STATE = make_weights_with_names(
    "encoder.weight", "encoder.bias", "decoder", "b_dec", transposed=["encoder.weight"]
)
TOPK_TRAINER = {"trainer_class": "TrainerTopK", "k": 3, "layer": 2}


def test_load_folds_norm_factor_of_interrupted_run(tmp_path):
    weights = make_random_weights()
    state = {
        "encoder.weight": weights["W_enc"].T,
        "encoder.bias": weights["b_enc"],
        "decoder.weight": weights["W_dec"].T,
        "bias": weights["b_dec"],
    }
    torch.save({"ae": state, "norm_factor": 3.0}, tmp_path / "ae.pt")
    (tmp_path / "config.json").write_text(json.dumps({"trainer": {"dict_class": "AutoEncoder", "layer": 2}}))
    z = ((INPUTS / 3 - weights["b_dec"]) @ weights["W_enc"] + weights["b_enc"]).relu()

    model = sae.load(tmp_path)

    assert_close(model(INPUTS), 3 * (z @ weights["W_dec"] + weights["b_dec"]), **TOLERANCE)
    assert_close(model.encode(INPUTS), 3 * z * weights["W_dec"].norm(dim=1), **TOLERANCE)


def test_load_supports_early_topk_layout(tmp_path):
    path = write_files(tmp_path, {"config.json": {"trainer": TOPK_TRAINER}, "ae.pt": TOPK_STATE})
    z = keep_top_k(compute_pre_activations(INPUTS - TOPK_STATE["b_dec"]), 3).relu()

    assert_close(sae.load(path)(INPUTS), decode(z), **TOLERANCE)


@pytest.mark.parametrize(
    "trainer, state, message",
    [
        ({}, {"k": torch.tensor(4)}, "k is 3 in its config but 4 in its weights"),
        ({"k": None}, {}, "no file states k"),
        ({"dict_size": 9}, {}, "number of latents is 9 in its config but 8"),
        ({"dict_class": "AutoEncoderNew"}, {}, "unsupported dictionary_learning class 'AutoEncoderNew'"),
        ({}, {"decoder_bias": torch.ones(6)}, "do not define: decoder_bias"),
    ],
)
def test_load_rejects_ambiguous_files(tmp_path, trainer, state, message):
    path = write_files(tmp_path, {"config.json": {"trainer": TOPK_TRAINER | trainer}, "ae.pt": TOPK_STATE | state})

    with pytest.raises(sae.UserError, match=message):
        sae.load(path)


@pytest.mark.parametrize(
    "directory_name, submodule_name, io, expected_site",
    [
        ("run", None, "out", None),
        ("run", "my_favorite_module", "out", None),
        ("run", "resid_post_layer_2", "out", "blocks.2.hook_resid_post"),
        ("run", "resid_mid_layer_2", "out", "blocks.2.hook_resid_mid"),
        ("run", "mlp_out_layer_2", "in", None),
        ("mlp_out_layer_2/trainer_0", None, "out", "blocks.2.hook_mlp_out"),
        ("mlp_out_layer_3/trainer_0", None, "out", None),
    ],
)
def test_load_infers_site_only_when_stated(tmp_path, directory_name, submodule_name, io, expected_site):
    config = {"trainer": TOPK_TRAINER | {"submodule_name": submodule_name}, "buffer": {"io": io}}

    path = write_files(tmp_path / directory_name, {"config.json": config, "ae.pt": TOPK_STATE})

    assert sae.load(path).origin.get("site") == expected_site
