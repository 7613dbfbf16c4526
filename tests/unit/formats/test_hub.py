"""Loading by hub id, with a mock of the hub client."""

import json
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
from huggingface_hub.errors import GatedRepoError

import sae
from tests.helpers.formats import make_random_weights

REPOSITORY = "google/gemma-scope-2b-pt-res"
REPOSITORY_FILES = [f"layer_{layer}/width_16k/average_l0_5/params.npz" for layer in (3, 4)]


@pytest.fixture(autouse=True)
def mock_hub(tmp_path, monkeypatch):
    """Serve `REPOSITORY_FILES`, with `tmp_path` as the download cache."""
    arrays = {name.lower(): tensor.numpy() for name, tensor in make_random_weights().items()}

    def download_snapshot(repository, allow_patterns):
        for file_name in set(REPOSITORY_FILES) & set(allow_patterns):
            path = tmp_path / repository / file_name
            path.parent.mkdir(parents=True)
            np.savez(path, **arrays, threshold=np.ones(8))
        return tmp_path / repository

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: REPOSITORY_FILES)


def test_load_downloads_only_requested_sae(tmp_path):
    model = sae.load(f"{REPOSITORY}/layer_3/width_16k/average_l0_5")

    assert model.origin["model"] == "google/gemma-2-2b"
    assert model.origin["site"] == "blocks.3.hook_resid_post"
    assert len(list(tmp_path.rglob("*.npz"))) == 1


def test_load_suggests_sae_when_repository_has_several():
    with pytest.raises(sae.UserError, match=r"repository's 2 SAEs, such as .*/layer_3/"):
        sae.load(REPOSITORY)


def test_load_skips_hub_when_owner_is_local_directory(tmp_path, monkeypatch):
    (tmp_path / "google").mkdir()
    monkeypatch.chdir(tmp_path)

    with pytest.raises(sae.UserError, match=r"misspelled does not exist\. Pass"):
        sae.load("google/misspelled")


@pytest.fixture
def serve_files(tmp_path, monkeypatch):
    """A function that replaces the mock repository's contents, a dictionary of bytes by path."""

    def replace_contents(files):
        def download_snapshot(repository, allow_patterns):
            for file_name in set(files) & set(allow_patterns):
                (tmp_path / file_name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / file_name).write_bytes(files[file_name])
            return tmp_path

        monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: list(files))

    return replace_contents


@pytest.mark.parametrize("directory", ["layer_6.pt", "sae_group:v0"])
def test_load_supports_directory_with_suffix_or_colon(serve_files, directory):
    weights = make_random_weights()
    serve_files(
        {f"{directory}/cfg.json": b"{}", f"{directory}/sae_weights.safetensors": safetensors.torch.save(weights)}
    )

    assert sae.load(f"owner/repository/{directory}").w_dec.equal(weights["W_dec"])


@pytest.mark.parametrize(
    "path, config_path, config, weights_path, message",
    [
        ("a", "a/cfg.json", {"architecture": "temporal"}, "a/sae_weights.safetensors", "'temporal'"),
        ("a", "a/cfg.json", {"k": 4, "signed": True}, "a/sae.safetensors", "'signed'"),
        ("a", "a/config.json", {"trainer": {"dict_class": "CrossCoder"}}, "a/ae.pt", "'CrossCoder'"),
        ("a", "a/config.json", {"hf_hook_point_in": "", "type": "crosscoder"}, "a/params.safetensors", "'cross"),
        ("a", "a/hyperparams.json", {"hook_point_in": "", "act_fn": "topk"}, "a/checkpoints/final.safetensors", "topk"),
        ("", "config.yaml", {"model_kind": "lorsa"}, "W_enc_0.safetensors", "'lorsa'"),
        ("a", "a/config.json", {}, "a/weights.safetensors", "weights.safetensors, which are not the layout"),
        ("model.pkl", "config.json", {}, "model.pkl", "unsupported format: the files model.pkl"),
    ],
)
def test_load_rejects_unsupported_format_before_downloading_weights(
    serve_files, tmp_path, path, config_path, config, weights_path, message
):
    serve_files({config_path: json.dumps(config).encode(), weights_path: b""})

    with pytest.raises(sae.UserError, match=message):
        sae.load(f"owner/repository/{path}")

    assert not (tmp_path / weights_path).exists()


def test_load_suggests_file_when_repository_has_one_per_layer(serve_files):
    serve_files({"layer0.sae.pt": b"", "layer1.sae.pt": b""})

    with pytest.raises(sae.UserError, match=r"2 SAEs, such as owner/repository/layer0\.sae\.pt"):
        sae.load("owner/repository")


def test_load_advises_login_when_repository_is_gated(monkeypatch):
    error = GatedRepoError("401 Client Error", response=Mock(headers={}))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=error))

    with pytest.raises(sae.UserError, match=f"{REPOSITORY} is gated.*hf auth login"):
        sae.load(REPOSITORY)
