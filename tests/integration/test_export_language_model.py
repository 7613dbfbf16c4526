"""What an export of an SAE from a language model records, with and without that model at hand."""

import copy
import json
import re
import shutil

import huggingface_hub
import pytest
import torch
from torch.testing import assert_close

import sae
from sae.analysis.export_preparation import UNCORRECTED_NOTE
from tests.helpers.factories import make_random_sae
from tests.helpers.files import REPOSITORY_ROOT
from tests.helpers.splicing import BOS_ID, save_causal_model

LATENT_COUNT = 32
RELEASE_0_5_ORIGIN_KEYS = ("model", "dtype", "site", "module", "side", "context", "keep_special")


def train_on_private_gpt2(directory, has_bos=True, **settings):
    """Train on a local model whose directory has the name of a public one."""
    save_causal_model("gpt2", directory / "gpt2", has_bos)
    text_path = directory / "text.txt"
    text_path.write_text(" ".join(str(number**3) for number in range(200)))
    settings = {"site": "h.0.mlp", "arch": "topk", "latents": LATENT_COUNT, "l0": 4, "samples": 1024} | settings
    output_directory = directory / "run"
    return sae.train(model=directory / "gpt2", text=text_path, out=output_directory, **settings, quiet=True)


def read_config(export_directory):
    return json.loads((export_directory / "cfg.json").read_text())


def copy_as_release_0_5(model, /, **origin_overrides):
    model = copy.copy(model)
    model.origin = {key: model.origin[key] for key in RELEASE_0_5_ORIGIN_KEYS} | origin_overrides
    return model


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_on_private_gpt2(tmp_path_factory.mktemp("private"))


@pytest.fixture(scope="module")
def rows(run):
    """The activations of BOS, and of ordinary tokens."""
    bos_row = sae.attach(run.sae).capture_batch(torch.tensor([[BOS_ID]]))[0]
    return bos_row, sae.open_activations(run.folder / "cache")[:500]


@pytest.mark.parametrize("format_name", ["saelens", "sparsify"])
@pytest.mark.parametrize("is_release_0_5", [False, True])
def test_export_reconstructs_bos_and_preserves_ordinary_rows(run, rows, format_name, is_release_0_5, tmp_path):
    model = copy_as_release_0_5(run.sae) if is_release_0_5 else run.sae
    bos_row, ordinary_rows = rows

    loaded = sae.load(sae.export(model, format_name, tmp_path))

    assert (model.latents, loaded.latents) == (LATENT_COUNT, LATENT_COUNT + 1)
    assert_close(loaded(bos_row), bos_row, atol=1e-3, rtol=1e-3)
    assert_close(loaded(ordinary_rows), model(ordinary_rows), atol=1e-4, rtol=1e-4)
    assert f"from index {LATENT_COUNT} on were not trained" in (tmp_path / "README.md").read_text()


def test_export_completes_origin_of_release_0_5_from_model(run, tmp_path):
    metadata = read_config(sae.export(copy_as_release_0_5(run.sae), "saelens", tmp_path))["metadata"]

    assert metadata["hook_name"] == "blocks.0.hook_mlp_out"
    assert metadata["prepend_bos"] is True


def test_export_without_model_warns_and_preserves_outputs(run, rows, tmp_path, capsys):
    model = copy_as_release_0_5(run.sae, model=str(tmp_path / "gone" / "gemma"))
    _, ordinary_rows = rows

    export_directory = sae.export(model, "saelens", tmp_path / "out")

    metadata = read_config(export_directory)["metadata"]
    assert UNCORRECTED_NOTE in capsys.readouterr().err
    assert UNCORRECTED_NOTE in (export_directory / "README.md").read_text()
    assert metadata["hook_name"] == "blocks.0.mlp.hook_out"
    assert "prepend_bos" not in metadata
    assert_close(sae.load(export_directory)(ordinary_rows), model(ordinary_rows), atol=1e-4, rtol=1e-4)


def test_export_loads_moved_model_from_flag(run, run_cli, tmp_path):
    sae.save(copy_as_release_0_5(run.sae, model=str(tmp_path / "gone")), tmp_path / "old.safetensors")
    moved_directory = shutil.copytree(run.sae.origin["model"], tmp_path / "moved")
    arguments = ("export", tmp_path / "old.safetensors", "--format", "saelens", "--out", tmp_path / "out", "--model")

    with pytest.raises(SystemExit, match="missing"):
        run_cli(*arguments, tmp_path / "missing")
    run_cli(*arguments, moved_directory)

    assert read_config(tmp_path / "out")["d_sae"] == LATENT_COUNT + 1


@pytest.mark.parametrize("format_name", ["saelens", "sparsify", "sae"])
def test_export_does_not_name_public_model_for_private_one(run, format_name, tmp_path):
    export_directory = sae.export(run, format_name, tmp_path)

    assert sae.load(export_directory).origin["model"] == "./gpt2"
    assert huggingface_hub.ModelCard.load(export_directory / "README.md").data.base_model is None


def test_export_records_missing_bos_and_kept_position_0(tmp_path):
    run = train_on_private_gpt2(tmp_path, has_bos=False, keep_special=True)

    config = read_config(sae.export(run, "saelens", tmp_path / "out"))

    assert config["d_sae"] == LATENT_COUNT
    assert config["metadata"]["prepend_bos"] is False
    assert config["metadata"]["exclude_special_tokens"] is False
    assert "seqpos_slice" not in config["metadata"]


def test_export_of_run_directory_lists_training_settings(run, tmp_path):
    card = (sae.export(run.folder, "sae", tmp_path) / "README.md").read_text()

    assert "| resample | `residual` |" in card
    assert f"| optimizer | `{run.config.optimizer}` |" in card


def test_export_of_run_from_first_release_lists_its_optimizer(tmp_path):
    run_directory = REPOSITORY_ROOT / "tests/compatibility/samples/v1"

    card = (sae.export(run_directory, "saelens", tmp_path) / "README.md").read_text()

    assert "| optimizer | `adam` |" in card


@pytest.mark.parametrize("format_name", ["saelens", "sparsify"])
def test_loaded_export_has_same_downstream_loss(run, format_name, tmp_path, monkeypatch):
    monkeypatch.chdir(run.folder.parent)
    expected = sae.downstream(run.sae, "text.txt", tokens=256, quiet=True)

    actual = sae.downstream(sae.export(run, format_name, tmp_path), "text.txt", tokens=256, quiet=True)

    assert (actual["ce_sae"], actual["l0"]) == pytest.approx((expected["ce_sae"], expected["l0"]), abs=1e-4)


def test_export_rejects_site_that_saelens_cannot_hook(tmp_path):
    model = make_random_sae(4, 8)
    model.origin = {"model_type": "gpt2", "site": "ln_f:input", "module": "ln_f", "side": "input"}

    with pytest.raises(sae.UserError, match="SAELens cannot hook 'ln_f:input'"):
        sae.export(model, "saelens", tmp_path)


@pytest.mark.parametrize(
    "sites, expected_hookpoint",
    [
        ([("h.6.mlp", "output")], "h.6.mlp"),
        ([("h.6", "input")], "h.5"),
        ([("h.6.mlp", "input"), ("h.6.mlp", "output")], "h.6.mlp"),
        ([("h.6.mlp", "input")], None),
        ([("h.6.ln_2", "input"), ("h.6.mlp", "output")], None),
    ],
)
def test_sparsify_export_names_hookpoint_with_same_tensors(sites, expected_hookpoint, tmp_path):
    model = make_random_sae(4, 8, arch="topk", l0=2)
    input_site, *target_sites = ({"site": module, "module": module, "side": side} for module, side in sites)
    model.origin = {"inputs": [input_site], "targets": target_sites}

    card = (sae.export(model, "sparsify", tmp_path) / "README.md").read_text()

    assert (f'hookpoint = "{expected_hookpoint}"' if expected_hookpoint else "No sparsify hookpoint") in card


@pytest.mark.filterwarnings(r"ignore:\s*This SAE has non-empty model_from_pretrained_kwargs")
@pytest.mark.parametrize(
    "format_name, site, result_name",
    [("saelens", "h.0.mlp", "logits"), ("saelens", "ln_f", "latents"), ("sparsify", "h.0.mlp", "hookpoint")],
)
def test_model_card_example_runs(run, format_name, site, result_name, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSIFY_DISABLE_TRITON", "1")
    pytest.importorskip("sae_lens" if format_name == "saelens" else "sparsify")
    model = copy_as_release_0_5(run.sae, site=site, module=site)
    export_directory = sae.export(model, format_name, tmp_path)
    download_module = "huggingface_hub" if format_name == "saelens" else "sparsify.sparse_coder"
    monkeypatch.setattr(f"{download_module}.snapshot_download", lambda *_, **__: export_directory)
    monkeypatch.chdir(run.folder.parent)
    variables = {}

    exec(re.search(r"```python\n(.*?)```", (tmp_path / "README.md").read_text(), re.DOTALL)[1], variables)

    assert variables["sae"].W_dec.shape == (LATENT_COUNT + 1, model.width)
    assert len(variables[result_name]) > 0
