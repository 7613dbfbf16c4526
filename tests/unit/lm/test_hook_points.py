import pytest
import torch
import transformers
from torch.testing import assert_close

import sae
from sae.lm.hook_points import get_model_type, infer_transformer_lens_name, resolve_hook_point, split_block_site
from sae.lm.hooks import run_until_hook_points
from sae.lm.lens_names import get_lens_table
from tests.helpers.language_models import MULTIMODAL_MODEL_TYPES, make_tiny_config

INPUT_IDS = torch.tensor([[3, 70, 71, 72]])
SEQUENTIAL_MODEL_TYPES = [
    "gpt2",
    "llama",
    "gemma",
    "gemma2",
    "olmo2",
    "olmo3",
    "ministral",
    "ministral3",
    "mixtral",
    "phi3",
    "qwen3_moe",
    "smollm3",
]


def make_model(model_type):
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(make_tiny_config(model_type)).eval()


@torch.no_grad()
def capture_site(model, site):
    [value] = run_until_hook_points(model, [resolve_hook_point(model, site)], input_ids=INPUT_IDS, use_cache=False)
    return value.reshape(INPUT_IDS.numel(), -1)


@pytest.mark.parametrize("model_type", [*SEQUENTIAL_MODEL_TYPES, *MULTIMODAL_MODEL_TYPES])
def test_lens_names_decompose_residual_stream(model_type):
    model = make_model(model_type)

    for block_index in range(2):
        names = ("resid_pre", "attn_out", "resid_mid", "mlp_in", "mlp_out", "resid_post")
        values = {name: capture_site(model, f"blocks.{block_index}.hook_{name}") for name in names}

        assert_close(values["resid_pre"] + values["attn_out"], values["resid_mid"])
        assert_close(values["mlp_in"] + values["mlp_out"], values["resid_post"])


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", "llama", "gemma2", "olmo2"])
def test_module_paths_of_one_lens_name_hold_same_tensor(model_type):
    model = make_model(model_type)
    block_path = resolve_hook_point(model, "1").module
    submodule_paths = dict(model.get_submodule(block_path).named_modules())

    for hook_name, relative_sites in get_lens_table(get_model_type(model)).items():
        # A table may list the module names of several layouts.
        for relative_site in (site for site in relative_sites[1:] if site.partition(":")[0] in submodule_paths):
            expected = capture_site(model, f"blocks.1.{hook_name}")
            assert torch.equal(capture_site(model, f"{block_path}.{relative_site}"), expected)


@pytest.mark.parametrize("model_type, scale", [("gpt2", 1), ("llama", 1), ("gemma2", 4), ("gemma3", 4)])
def test_hook_embed_is_scaled_token_embedding(model_type, scale):
    model = make_model(model_type)

    assert_close(capture_site(model, "hook_embed"), scale * model.get_input_embeddings().weight[INPUT_IDS[0]])


@pytest.mark.parametrize("site", ["blocks.1.mlp.hook_in", "model.layers.1.mlp:input"])
def test_resolve_hook_point_finds_text_model_of_multimodal_model(site):
    hook_point = resolve_hook_point(make_model("gemma3"), site)

    assert (hook_point.module, hook_point.side) == ("language_model.layers.1.mlp", "input")


def test_resolve_hook_point_rejects_name_that_block_lacks():
    with pytest.raises(sae.UserError, match="has no site"):
        resolve_hook_point(make_model("qwen3_5"), "blocks.0.attn.hook_z")


@pytest.mark.parametrize(
    "path, model_type, expected",
    [
        ("h.6.mlp:input", "gpt2", "blocks.6.mlp.hook_in"),
        ("layers.6.mlp", "llama", "blocks.6.hook_mlp_out"),
        ("layers.6:input", None, "blocks.6.hook_resid_pre"),
        ("layers.6.post_feedforward_layernorm", "olmo2", "blocks.6.hook_mlp_out"),
        *[("layers.6.mlp", name, "blocks.6.mlp.hook_out") for name in ("olmo2", "gemma2", "granite", "bloom", None)],
        ("layers.6.post_attention_layernorm", None, None),
        ("vision_tower.encoder.layers.1", "gemma3_text", None),
    ],
)
def test_infer_transformer_lens_name_depends_on_model_type(path, model_type, expected):
    assert infer_transformer_lens_name(path, model_type=model_type) == expected


@pytest.mark.parametrize(
    "site, expected",
    [("12", (12, "")), ("h.12:input", (12, ":input")), ("layers.3.mlp.experts.5", (3, "mlp.experts.5")), ("fc1", None)],
)
def test_split_block_site_returns_outermost_index(site, expected):
    assert split_block_site(site) == expected
