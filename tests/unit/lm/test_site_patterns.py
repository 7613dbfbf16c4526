import pytest
import torch
import transformers
from torch.testing import assert_close

import sae
from sae.config.schemas import CaptureConfig
from sae.lm.hook_points import resolve_hook_point
from sae.lm.hooks import run_until_hook_points
from sae.lm.lens_names import _TABLES_BY_MODEL_TYPE
from sae.lm.site_patterns import MLP_INPUT_PATTERN, MLP_OUTPUT_PATTERN, expand_site_patterns
from tests.helpers.language_models import make_tiny_config

INPUT_IDS = torch.tensor([[3, 70, 71, 72]])


def expand_sites(model_directory, **sites):
    return expand_site_patterns(CaptureConfig(model=model_directory, text="unused.txt", **sites))


def make_family_config(model_type):
    if not model_type.startswith("qwen3_5"):
        return make_tiny_config(model_type)
    settings = make_tiny_config("qwen3_5").get_text_config().to_dict()
    del settings["model_type"]
    settings |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    return transformers.AutoConfig.for_model(model_type, **settings)


def test_expand_site_patterns_replaces_only_whole_components(tiny_lm_directory):
    config = expand_sites(tiny_lm_directory / "gpt2", site=["all", "small.wall", "h.all.mlp:input", "all:input"])

    assert config.site[:4] == ("0", "1", "2", "small.wall")
    assert config.site[4:] == ("h.0.mlp:input", "h.1.mlp:input", "h.2.mlp:input", "0:input", "1:input", "2:input")


def test_expand_site_patterns_rejects_model_without_block_list(tiny_lm_directory):
    with pytest.raises(sae.UserError, match="cannot be identified"):
        expand_sites(tiny_lm_directory / "albert", site="all")


def test_expand_site_patterns_rejects_mlp_output_of_unknown_family(tiny_lm_directory):
    with pytest.raises(sae.UserError, match="model type bert"):
        expand_sites(tiny_lm_directory / "bert", site=MLP_INPUT_PATTERN, target_site=MLP_OUTPUT_PATTERN)


@pytest.mark.parametrize("model_type", _TABLES_BY_MODEL_TYPE)
@torch.no_grad()
def test_mlp_patterns_are_mlp_input_and_its_residual_contribution(model_type, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(make_family_config(model_type)).eval()
    model.config.save_pretrained(tmp_path)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.rand_like(parameter))  # Distinguishes the tensors before and after a norm's gain.
    config = expand_sites(tmp_path, site=MLP_INPUT_PATTERN, target_site=MLP_OUTPUT_PATTERN)
    sites = [config.site[1], config.target_site[1], "blocks.1.hook_resid_pre", "blocks.1.hook_attn_out", "1"]

    hook_points = [resolve_hook_point(model, site) for site in sites]
    values = run_until_hook_points(model, hook_points, input_ids=INPUT_IDS, use_cache=False)

    mlp_input, mlp_output, block_input, attention_output, block_output = values
    block = model.get_submodule(hook_points[-1].module)
    output_norm = getattr(block, "post_feedforward_layernorm", torch.nn.Identity())
    assert len(config.site) == 2
    assert_close(output_norm(block.mlp(mlp_input)), mlp_output)
    assert_close(block_input + attention_output + mlp_output, block_output)
