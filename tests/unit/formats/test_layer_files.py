"""Directories with one file per layer: cross-layer transcoders and circuit-tracer's per-layer sets."""

import fnmatch
import shutil

import huggingface_hub
import pytest
import torch
from torch.testing import assert_close

import sae
from tests.helpers.formats import TOLERANCE, list_sites, write_files

LAYERS = range(3)
GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(20, 3, 6, generator=GENERATOR)
W_ENC = torch.randn(3, 8, 6, generator=GENERATOR)
B_ENC = torch.randn(3, 8, generator=GENERATOR)
THRESHOLD = torch.rand(3, 8, generator=GENERATOR)
W_DEC = torch.randn(3, 8, 3, 6, generator=GENERATOR) * torch.ones(3, 3).triu()[:, None, :, None]
B_DEC = torch.randn(3, 6, generator=GENERATOR)
W_SKIP = torch.randn(3, 6, 6, generator=GENERATOR)
HOOKS = {"feature_input_hook": "mlp.hook_in", "feature_output_hook": "hook_mlp_out"}
GEMMA_DIRECTORY = "gemma-scope-2-1b-pt/clt/width_262k_l0_medium_affine"


def compute_expected_output():
    pre_activations = torch.einsum("bld,lnd->bln", X, W_ENC) + B_ENC
    z = pre_activations * (pre_activations > THRESHOLD)
    return (torch.einsum("bln,lntd->btd", z, W_DEC) + B_DEC + torch.einsum("bli,lio->blo", X, W_SKIP)).flatten(1)


def make_circuit_tracer_files():
    files = {"config.yaml": HOOKS | {"model_kind": "cross_layer_transcoder"}}
    tensors = {"W_enc": W_ENC, "b_enc": B_ENC, "b_dec": B_DEC, "threshold": THRESHOLD, "W_skip": W_SKIP}
    for layer in LAYERS:
        files[f"W_enc_{layer}.safetensors"] = {f"{name}_{layer}": tensor[layer] for name, tensor in tensors.items()}
        files[f"W_dec_{layer}.safetensors"] = {f"W_dec_{layer}": W_DEC[layer, :, layer:].contiguous()}
    return files


def make_gemma_scope_files(w_dec=W_DEC):
    tensors = {"w_enc": W_ENC.mT.contiguous(), "b_enc": B_ENC, "threshold": THRESHOLD, "w_dec": w_dec, "b_dec": B_DEC}
    tensors["affine_skip_connection"] = W_SKIP
    return {
        f"params_layer_{layer}.safetensors": {name: tensor[layer] for name, tensor in tensors.items()}
        for layer in LAYERS
    }


def make_per_layer_files():
    tensors = {"W_enc": W_ENC, "b_enc": B_ENC, "W_dec": W_DEC[:, :, -1].contiguous(), "b_dec": B_DEC}
    files = {
        f"layer_{layer}.safetensors": {name: tensor[layer] for name, tensor in tensors.items()} for layer in LAYERS
    }
    return files | {"config.yaml": HOOKS | {"model_kind": "transcoder_set"}}


def omit_files(files, pattern):
    return {name: contents for name, contents in files.items() if not fnmatch.fnmatch(name, pattern)}


@pytest.mark.parametrize("make_files", [make_circuit_tracer_files, make_gemma_scope_files])
def test_load_reads_cross_layer_transcoder(tmp_path, make_files):
    model = sae.load(write_files(tmp_path / GEMMA_DIRECTORY, make_files()).parent)

    assert_close(model(X.flatten(1)), compute_expected_output(), **TOLERANCE)
    assert list_sites(model) == [f"blocks.{layer}.{hook}" for hook in HOOKS.values() for layer in LAYERS]


def test_load_reads_per_layer_directory_as_set(tmp_path):
    write_files(tmp_path, make_per_layer_files())

    model = sae.load(tmp_path)

    assert len(model) == 3
    assert model[2].w_enc.equal(W_ENC[2])
    with pytest.raises(sae.UserError, match=r"such as .*layer_0\.safetensors"):
        sae.compare(tmp_path)


@pytest.mark.parametrize(
    "directory_name, files, message",
    [
        ("a", omit_files(make_per_layer_files(), "layer_1*"), "incomplete"),
        ("a", omit_files(make_circuit_tracer_files(), "*_2.*"), "w_dec have shapes"),
        ("a", omit_files(make_circuit_tracer_files(), "W_dec_1*"), "W_dec_1"),
        ("a", make_gemma_scope_files(), "may be a crosscoder"),
        ("gemma-scope-2-1b-pt/crosscoder/a", make_gemma_scope_files(), "a crosscoder of Gemma Scope 2"),
        (GEMMA_DIRECTORY, make_gemma_scope_files(W_DEC + 1), "writes to earlier layers"),
        (GEMMA_DIRECTORY, make_gemma_scope_files(W_DEC * torch.nan), "NaN"),
    ],
)
def test_load_rejects_incomplete_or_ambiguous_directory(tmp_path, directory_name, files, message):
    write_files(tmp_path / directory_name, files)

    with pytest.raises(sae.UserError, match=message):
        sae.load(tmp_path / directory_name)


def test_load_downloads_all_layers_of_one_transcoder(tmp_path, monkeypatch):
    repository_directory = tmp_path / "hub"
    snapshot_directory = tmp_path / "gemma-scope-2-1b-pt"
    for name in ("first", "second"):
        write_files(repository_directory / "clt" / name, make_gemma_scope_files())

    def download_snapshot(repository, allow_patterns):
        for path in repository_directory.rglob("*.safetensors"):
            relative_path = path.relative_to(repository_directory)
            if any(fnmatch.fnmatch(relative_path, pattern) for pattern in allow_patterns):
                (snapshot_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, snapshot_directory / relative_path)
        return snapshot_directory

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)

    model = sae.load("google/gemma-scope-2-1b-pt/clt/first")

    assert model.origin_record.inputs[0].model == "google/gemma-3-1b-pt"
    assert len(list(snapshot_directory.rglob("*.safetensors"))) == 3
