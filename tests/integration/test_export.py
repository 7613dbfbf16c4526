import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch

import sae
from sae.layout import Layout
from tests.helpers.factories import make_random_sae
from tests.helpers.formats import (
    SAELENS_EXPORT_CASES,
    SPARSIFY_EXPORT_CASES,
    assert_same_outputs,
    make_exportable_sae,
)

LOCAL_ORIGIN = {"model": "/home/me/lm", "site": "h.6.mlp", "module": "h.6.mlp", "side": "output"}


@pytest.fixture
def create_repo_calls(tmp_path, monkeypatch):
    """Mock the hub with directories under `tmp_path`, and return the keyword arguments of each `create_repo` call."""
    calls = []

    def create_repo(repo_id, **options):
        calls.append(options)
        return SimpleNamespace(repo_id=repo_id)

    def upload_folder(repo_id, folder_path, **_):
        shutil.copytree(folder_path, tmp_path / repo_id)

    monkeypatch.setattr(huggingface_hub, "create_repo", create_repo)
    monkeypatch.setattr(huggingface_hub, "upload_folder", upload_folder)
    return calls


@pytest.mark.parametrize(
    "format_name, arch, layout_name",
    [*(("saelens", *case) for case in SAELENS_EXPORT_CASES), *(("sparsify", *case) for case in SPARSIFY_EXPORT_CASES)],
)
def test_export_round_trips(format_name, arch, layout_name, tmp_path):
    model = make_exportable_sae(arch, layout_name)

    loaded = sae.load(sae.export(model, format_name, tmp_path))

    assert_same_outputs(loaded, model)


@pytest.mark.parametrize(
    "arch, layout, format_name, message",
    [
        ("l1", Layout((6,)), "sparsify", "only topk and groupmax, not l1"),
        ("gated", Layout((6,), (6,)), "saelens", "no gated transcoder"),
        ("pursuit", Layout((6,)), "saelens", "no pursuit SAE"),
        ("l1", Layout((3, 3)), "saelens", "several sites"),
        ("topk", Layout((3,), (4,)), "sparsify", "same width"),
    ],
)
def test_export_rejects_sae_that_format_cannot_represent(arch, layout, format_name, message, tmp_path):
    model = make_random_sae(layout, 8, arch=arch)

    with pytest.raises(sae.UserError, match=message):
        sae.export(model, format_name, tmp_path / "out")

    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "format_name, expected_site", [("saelens", "blocks.6.mlp.hook_out"), ("sparsify", "h.6.mlp"), ("sae", "h.6.mlp")]
)
def test_export_preserves_site(format_name, expected_site, tmp_path):
    model = make_exportable_sae("topk", "autoencoder")
    model.origin = LOCAL_ORIGIN

    loaded = sae.load(sae.export(model, format_name, tmp_path))

    assert loaded.origin["site"] == expected_site


@pytest.mark.parametrize("format_name", ["saelens", "sparsify", "sae"])
def test_export_strips_local_paths_from_files_only(format_name, tmp_path):
    model = make_exportable_sae("topk", "autoencoder")
    model.origin = LOCAL_ORIGIN

    loaded = sae.load(sae.export(model, format_name, tmp_path))

    assert loaded.origin["model"] == "./lm"
    assert not any(b"/home" in path.read_bytes() for path in tmp_path.iterdir())
    assert model.origin == LOCAL_ORIGIN


def test_export_uploads_private_repository_with_metrics_in_card(trained_run, run_cli, create_repo_calls, tmp_path):
    run_cli("export", trained_run.folder, "--format", "saelens", "--out", tmp_path / "out", "--upload", "me/sae")

    card = huggingface_hub.ModelCard.load(tmp_path / "me/sae/README.md")
    assert create_repo_calls == [{"private": True, "exist_ok": False}]
    assert card.data.library_name == "saelens"
    assert f"| explained_variance | `{trained_run.metrics['explained_variance']:.4g}` |" in card.text


@pytest.mark.usefixtures("create_repo_calls")
def test_export_keeps_local_files_when_upload_fails(trained_run, run_cli, tmp_path):
    (tmp_path / "me/sae").mkdir(parents=True)  # The mock's upload fails if the repository exists.

    with pytest.raises(SystemExit, match="The files are in"):
        run_cli("export", trained_run.folder, "--format", "sae", "--out", tmp_path / "out", "--upload", "me/sae")

    assert torch.equal(sae.load(tmp_path / "out").w_dec, trained_run.sae.w_dec)
