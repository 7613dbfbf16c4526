import pytest

from sae.lm.site_identity import may_be_same_site


@pytest.mark.parametrize(
    "first_site, second_site, model_type",
    [
        ("6", "transformer.h.6", "gpt2"),
        ("6", "blocks.7.hook_resid_pre", None),
        ("blocks.6.hook_resid_post", "layers.7.input_layernorm:input", "llama"),
        ("h.6.ln_2", "blocks.6.mlp.hook_in", "gpt2"),
        ("blocks.6.hook_mlp_in", "blocks.6.hook_resid_mid", "gpt2"),
        ("model.layers.6.mlp", "blocks.6.hook_mlp_out", None),
        ("language_model.layers.6.post_feedforward_layernorm", "blocks.6.hook_mlp_out", "gemma3_text"),
        ("hook_embed", "blocks.0.hook_resid_pre", "gemma2"),
        ("transformer.wte", "hook_embed", "gpt2"),
        ("ln_f:input", "11", "gpt2"),
        ("conv1", "conv1", None),
    ],
)
def test_may_be_same_site_accepts_equivalent_names(first_site, second_site, model_type):
    assert may_be_same_site(first_site, second_site, model_type)
    assert may_be_same_site(second_site, first_site, model_type)


@pytest.mark.parametrize(
    "first_site, second_site, model_type",
    [
        ("6", "7", None),
        ("6", "blocks.6.hook_resid_pre", "gpt2"),
        ("h.6.mlp", "h.6.mlp:input", None),
        ("blocks.6.hook_attn_out", "blocks.6.mlp.hook_in", None),
        ("layers.6.mlp", "blocks.6.hook_mlp_out", "gemma2"),
        ("hook_embed", "blocks.0.hook_resid_pre", "gpt2"),
        ("ln_f", "11", "gpt2"),
        ("encoder.fc", "decoder.fc", None),
    ],
)
def test_may_be_same_site_rejects_different_tensors(first_site, second_site, model_type):
    assert not may_be_same_site(first_site, second_site, model_type)
    assert not may_be_same_site(second_site, first_site, model_type)
