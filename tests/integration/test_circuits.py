"""`sae.circuits` and the `sae circuits` command."""

import json

import pytest
import torch
import transformers

import sae
from tests.helpers.attention_models import CAUSAL_LM_CONFIG_FACTORIES, TINY_MODEL_SIZE, make_causal_lm

FAST_CIRCUITS_KWARGS = {"length": 6, "sequences": 2, "controls": 1, "quiet": True}
GPT2_NAME = "openai-community/gpt2"


@pytest.mark.parametrize("family", CAUSAL_LM_CONFIG_FACTORIES)
def test_circuits_finds_no_circuit_when_model_is_untrained(family):
    model = make_causal_lm(CAUSAL_LM_CONFIG_FACTORIES[family]())

    metrics = sae.circuits(model, **FAST_CIRCUITS_KWARGS)

    assert metrics["induction_heads"] == []
    assert metrics["causal"] is False
    assert metrics["writer_precedes_readers"] is False
    assert torch.tensor(metrics["scores"]["induction"]).shape == (2, 4)


@pytest.mark.parametrize("family", CAUSAL_LM_CONFIG_FACTORIES)
def test_circuits_restores_model_state(family):
    model = make_causal_lm(CAUSAL_LM_CONFIG_FACTORIES[family]())
    original_implementation = model.config._attn_implementation

    sae.circuits(model, **FAST_CIRCUITS_KWARGS)

    assert model.training
    assert model.config._attn_implementation == original_implementation


def test_circuits_command_finds_known_gpt2_circuit(run_cli, tmp_path):
    try:
        transformers.AutoConfig.from_pretrained(GPT2_NAME)
    except OSError:
        pytest.skip("GPT-2 cannot be downloaded")
    flags = ["--sequences", 4, "--controls", 2, "--out", tmp_path, "--json", "--quiet"]

    metrics = json.loads(run_cli("circuits", "--model", GPT2_NAME, *flags))

    assert sorted(metrics["induction_heads"]) == [[5, 1], [5, 5], [6, 9], [7, 2], [7, 10]]
    assert metrics["previous_token_heads"][0] == [4, 11]
    assert metrics["accuracy"] > 0.95
    assert metrics["effect"] > 0.5
    assert metrics["control_effect"] < 0.1
    assert metrics["writer_effect"] < 0.1
    assert metrics["writer_precedes_readers"]
    assert metrics["causal"]
    assert (tmp_path / "heads.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "make_config, message",
    [
        (lambda: transformers.MambaConfig(**TINY_MODEL_SIZE), "no causal attention heads"),
        (lambda: transformers.BertConfig(**TINY_MODEL_SIZE, intermediate_size=8), "no causal attention heads"),
        (lambda: transformers.T5Config(**TINY_MODEL_SIZE), "not a causal language model"),
        (lambda: transformers.ResNetConfig(), "not a causal language model"),
        (CAUSAL_LM_CONFIG_FACTORIES["gpt2"], "--length 20 or less"),
    ],
    ids=["mamba", "bert", "t5", "resnet", "short_context"],
)
def test_circuits_command_rejects_unsupported_model_before_loading_weights(run_cli, tmp_path, make_config, message):
    make_config().save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match=message):
        run_cli("circuits", "--model", tmp_path)


def test_circuits_loads_model_whose_attention_cannot_be_switched(tmp_path):
    make_causal_lm(transformers.FalconConfig(**TINY_MODEL_SIZE)).save_pretrained(tmp_path)
    assert sae.circuits(tmp_path, **FAST_CIRCUITS_KWARGS)["scores"]["layers"] == [0, 1]


def test_circuits_rejects_model_without_language_modeling_head():
    base_model = make_causal_lm(CAUSAL_LM_CONFIG_FACTORIES["gpt2"]()).transformer
    with pytest.raises(sae.UserError, match="AutoModelForCausalLM"):
        sae.circuits(base_model, **FAST_CIRCUITS_KWARGS)
