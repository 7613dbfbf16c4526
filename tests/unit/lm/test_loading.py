import shutil
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from torch.testing import assert_close

from sae.errors import UserError
from sae.lm.loading import is_causal_lm, load_model

CPU = torch.device("cpu")
TEXT_SIZES = {"vocab_size": 80, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
TEXT_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
VISION_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION_SIZES |= {"image_size": 16, "patch_size": 8}


def test_load_model_rejects_missing_weights(tiny_lm_directory, tmp_path):
    model_directory = shutil.copytree(tiny_lm_directory / "gpt2", tmp_path / "model")
    weights_path = model_directory / "model.safetensors"
    weights = safetensors.torch.load(weights_path.read_bytes())
    del weights["h.0.ln_1.bias"]
    safetensors.torch.save_file(weights, weights_path, {"format": "pt"})

    with pytest.raises(UserError, match=r"missing 1 of its weights, such as h\.0\.ln_1\.bias"):
        load_model(str(model_directory), torch.device("cpu"))


@pytest.mark.parametrize("model_type, text_model_type", [("gemma3", "gemma3_text"), ("mistral3", "mistral")])
@torch.no_grad()
def test_multimodal_checkpoint_loads_with_and_without_head(tmp_path, model_type, text_model_type):
    text_config = TEXT_SIZES | {"model_type": text_model_type}
    config = transformers.AutoConfig.for_model(model_type, text_config=text_config, vision_config=dict(VISION_SIZES))
    saved = transformers.AutoModelForImageTextToText.from_config(config).eval()
    saved.save_pretrained(tmp_path)
    input_ids = torch.tensor([[5, 6, 7]])

    lm = load_model(str(tmp_path), CPU, causal=is_causal_lm(str(tmp_path)))
    encoder = load_model(str(tmp_path), CPU)

    assert_close(lm(input_ids=input_ids).logits, saved(input_ids=input_ids).logits)
    assert_close(encoder.state_dict(), lm.base_model.state_dict())


def test_load_model_applies_attention_soft_cap_when_sdpa_is_the_default(tiny_lm_directory, monkeypatch):
    monkeypatch.setattr(transformers.Gemma2PreTrainedModel, "_supports_sdpa", True)  # As in transformers 5.0.

    assert load_model(str(tiny_lm_directory / "gemma2"), CPU).config._attn_implementation == "eager"


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory"), MemoryError(), RuntimeError("CPUAllocator: can't allocate memory")],
)
def test_load_model_names_the_model_when_out_of_memory(tiny_lm_directory, monkeypatch, error):
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", Mock(side_effect=error))

    with pytest.raises(UserError, match=r"gpt2 does not fit in memory.*--device-map"):
        load_model(str(tiny_lm_directory / "gpt2"), CPU)


def test_load_model_advises_login_for_gated_repository(monkeypatch):
    gated_error = GatedRepoError("401", response=Mock(headers={}))
    error = OSError("You are trying to access a gated repo.")
    error.__cause__ = gated_error
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", Mock(side_effect=error))

    with pytest.raises(UserError, match="hf auth login"):
        load_model("owner/gated", CPU)


def test_load_model_rejects_revision_of_directory(tiny_lm_directory):
    with pytest.raises(UserError, match="no revision 'step1000'"):
        load_model(str(tiny_lm_directory / "gpt2"), CPU, revision="step1000")
