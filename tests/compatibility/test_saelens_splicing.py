"""SAELens' `run_with_saes` on an export gives the loss and the logits that the SAE gives here."""

import json
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import pytest
import torch
from torch.testing import assert_close

import sae
from sae.analysis import calibration, export_preparation
from sae.lm.hook_points import resolve_hook_point
from sae.lm.hooks import run_until_hook_points
from tests.helpers.factories import make_random_sae
from tests.helpers.splicing import (
    CONTEXT_LENGTH,
    compute_loss,
    run_with_export,
    sample_token_ids,
    save_causal_model,
    write_token_table,
)

pytestmark = pytest.mark.filterwarnings(r"ignore:\s*This SAE has non-empty model_from_pretrained_kwargs")

LOSS_TOLERANCE = 0.03
LOGIT_TOLERANCES = {"bos": 1e-3, "sink": 0.1, "ordinary": 0.5}
"""By what position 0 holds, as a fraction of the SAE's effect on the logits. Only the row of BOS is constant."""
GPT2_NAME = "openai-community/gpt2"
GPT2_FILE_NAMES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
FAMILIES = {
    "gpt2": ("gpt2", "h", "bos"),
    "llama": ("llama", "layers", "bos"),
    "gemma2": ("gemma2", "layers", "bos"),
    "olmo2": ("olmo2", "layers", "bos"),
    "granite": ("granite", "layers", "bos"),
    "bloom": ("bloom", "h", "bos"),
    "qwen3-without-bos": ("qwen3", "layers", "ordinary"),
    "gpt2-without-bos": ("gpt2", "h", "sink"),
}
"""The model type, the path of the blocks, and what position 0 holds."""
VARIANTS = ("l1", "topk", "jumprelu", "transcoder")


@dataclass(frozen=True)
class LanguageModelCase:
    """A model in both frameworks, with one block's activations and held-out token ids."""

    name: str
    block_path: str
    first_position: str
    bridge: Any
    directory: Path
    eval_ids: torch.Tensor

    def train_sae(self, variant, **settings):
        cache_directory = self.directory / "cache"
        if variant == "transcoder":
            data = {"data": cache_directory / "mlp_input", "target": cache_directory / "mlp_output", "arch": "topk"}
        else:
            data = {"data": cache_directory / "block_output", "arch": variant}
        return sae.train(**data, **settings, device="cpu", quiet=True)

    def compute_downstream_metrics(self, hooked_model):
        table_path = write_token_table(self.eval_ids, self.directory / "eval.jsonl")
        return sae.downstream(hooked_model, table_path, quiet=True)


def build_case(name, block_path, first_position, directory, train_ids, eval_ids):
    from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge

    table_path = write_token_table(train_ids, directory / "train.jsonl")
    sites = {"block_output": block_path, "mlp_input": f"{block_path}.mlp:input", "mlp_output": f"{block_path}.mlp"}
    for cache_name, site in sites.items():
        output_directory = directory / "cache" / cache_name
        sae.cache(name, site, text=table_path, context=CONTEXT_LENGTH, out=output_directory, device="cpu", quiet=True)
    bridge = SAETransformerBridge.boot_transformers(name, device="cpu")
    return LanguageModelCase(name, block_path, first_position, bridge, directory, eval_ids)


def download_gpt2():
    """Return GPT-2's directory in the hub cache, after downloading any missing file. Skip the test if that fails."""
    import huggingface_hub

    try:
        paths = [
            huggingface_hub.try_to_load_from_cache(GPT2_NAME, name) or huggingface_hub.hf_hub_download(GPT2_NAME, name)
            for name in GPT2_FILE_NAMES
        ]
    except Exception as error:  # The exception types depend on the hub client's HTTP backend.
        pytest.skip(f"{GPT2_NAME} is not available: {error}")
    return str(Path(paths[0]).parent)


@pytest.fixture(scope="module", params=FAMILIES)
def tiny_case(request, tmp_path_factory):
    pytest.importorskip("sae_lens")
    model_type, blocks_path, first_position = FAMILIES[request.param]
    has_bos = first_position == "bos"
    directory = tmp_path_factory.mktemp("case")
    model_directory = directory / "gemma-finetune"  # The name must not determine the family.
    lm = save_causal_model(model_type, model_directory, has_bos)
    train_ids, eval_ids = sample_token_ids(lm, 96, has_bos).split(64)
    return build_case(str(model_directory), f"{blocks_path}.0", first_position, directory, train_ids, eval_ids)


@pytest.fixture(scope="module")
def gpt2_case(tmp_path_factory):
    pytest.importorskip("sae_lens")
    import transformers

    # With a directory, loading the model makes no further requests to the hub.
    model_directory = download_gpt2()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    text_ids = tokenizer(" ".join(topics["specialnames"].split()[:3000]), verbose=False)["input_ids"]
    token_ids = torch.tensor(text_ids[: 25 * CONTEXT_LENGTH]).view(25, CONTEXT_LENGTH)
    token_ids[:, 0] = tokenizer.bos_token_id
    train_ids, eval_ids = token_ids.split(24)
    return build_case(model_directory, "h.1", "bos", tmp_path_factory.mktemp("gpt2"), train_ids, eval_ids)


@torch.no_grad()
def assert_splicing_matches(case, run, output_directory):
    hooked_model = sae.attach(run.sae)
    metrics = case.compute_downstream_metrics(hooked_model)
    clean_logits = hooked_model.lm(case.eval_ids).logits
    with hooked_model.replacing():
        expected_logits = hooked_model.lm(case.eval_ids).logits

    logits = run_with_export(case.bridge, sae.export(run, "saelens", output_directory), case.eval_ids)

    assert abs(metrics["ce_increase"]) > 2 * LOSS_TOLERANCE, "the clean loss would pass"
    loss = compute_loss(logits, case.eval_ids)
    assert loss == pytest.approx(metrics["ce_sae"], abs=LOSS_TOLERANCE), "the loss differs"
    logit_error = (logits - expected_logits)[:, 1:].norm() / (clean_logits - expected_logits).norm()
    assert logit_error < LOGIT_TOLERANCES[case.first_position], "the logits differ"


@pytest.mark.parametrize("variant", VARIANTS)
def test_run_with_saes_matches_downstream(tiny_case, variant, tmp_path):
    run = tiny_case.train_sae(variant, latents=64, l0=8, samples=16_384)

    assert_splicing_matches(tiny_case, run, tmp_path)


@pytest.mark.parametrize("variant", VARIANTS)
def test_run_with_saes_matches_downstream_on_gpt2(gpt2_case, variant, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "ORDINARY_TOKEN_COUNT", 512)
    run = gpt2_case.train_sae(variant, latents=256, l0=16, samples=16_384)

    assert_splicing_matches(gpt2_case, run, tmp_path)


@pytest.mark.parametrize("tiny_case", ["gpt2", "gpt2-without-bos"], indirect=True)
def test_run_with_saes_without_first_position_latent_has_other_logits(tiny_case, tmp_path, monkeypatch):
    monkeypatch.setattr(export_preparation, "append_first_position_latents", lambda *_: None)
    run = tiny_case.train_sae("l1", latents=64, l0=8, samples=16_384)

    with pytest.raises(AssertionError, match=r"the loss differs|the logits differ"):
        assert_splicing_matches(tiny_case, run, tmp_path)


@torch.no_grad()
def test_exported_hook_names_hold_the_same_tensors(tiny_case, tmp_path):
    import transformers

    base_model = transformers.AutoModel.from_pretrained(tiny_case.name)
    token_ids = tiny_case.eval_ids[:1]
    _, bridge_cache = tiny_case.bridge.run_with_cache(token_ids)
    block_path = tiny_case.block_path.replace("0", "1")
    module_paths = [path for path, _ in base_model.get_submodule(block_path).named_modules(prefix=block_path)]
    checked_sites = []

    for index, site in enumerate([*module_paths, *(f"{path}:input" for path in module_paths)]):
        hook_point = resolve_hook_point(base_model, site)
        model = make_random_sae(2, 2)
        model.origin = {"model_type": base_model.config.model_type, "site": site, **vars(hook_point)}
        try:
            export_directory = sae.export(model, "saelens", tmp_path / str(index))
        except sae.UserError:
            assert hook_point.side == "input"
            continue
        metadata = json.loads((export_directory / "cfg.json").read_text())["metadata"]
        if "model_class_name" in metadata:
            assert metadata["hook_name"] == f"{base_model.base_model_prefix}.{site}"
            continue
        [expected] = run_until_hook_points(base_model, [hook_point], input_ids=token_ids)
        [read_back] = run_until_hook_points(
            base_model, [resolve_hook_point(base_model, metadata["hook_name"])], input_ids=token_ids
        )
        actual = bridge_cache[metadata["hook_name"]].reshape(expected.shape)
        assert_close(actual, expected, atol=1e-3, rtol=1e-3, msg=f"{metadata['hook_name']} differs from {site}")
        assert_close(read_back, expected)
        checked_sites.append(site.removeprefix(block_path))

    assert {"", ":input", ".mlp", ".mlp:input"} <= set(checked_sites)
