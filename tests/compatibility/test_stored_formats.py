"""Files that earlier releases wrote still open and give the same results.

Never regenerate the samples: they represent files that users have stored. `samples/v<n>` has SAE format version n.
"""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import sae
from sae.layout import Layout
from tests.helpers.factories import FAST_TRAIN_KWARGS
from tests.helpers.files import SAMPLES_DIRECTORY


def load_expected(version):
    return load_file(SAMPLES_DIRECTORY / version / "expected.safetensors")


def test_v1_cache_returns_stored_rows():
    dataset = sae.open_activations(SAMPLES_DIRECTORY / "v1/cache")

    assert_close(dataset[:], load_expected("v1")["x"])
    assert dataset.origin["module"] == "h.1"


def test_v1_sae_reproduces_outputs():
    expected = load_expected("v1")

    model = sae.load(SAMPLES_DIRECTORY / "v1")

    assert_close(model.encode(expected["x"]), expected["z"])
    assert_close(model(expected["x"]), expected["x_hat"])
    assert model.origin == sae.open_activations(SAMPLES_DIRECTORY / "v1/cache").origin


def test_v1_config_trains():
    run = sae.train(SAMPLES_DIRECTORY / "v1/cache", config=SAMPLES_DIRECTORY / "v1/config.toml", quiet=True)

    assert run.sae.latents == sae.load(SAMPLES_DIRECTORY / "v1").latents
    assert run.config.optimizer == "adam"


def test_v6_config_trains():
    run = sae.train(SAMPLES_DIRECTORY / "v1/cache", config=SAMPLES_DIRECTORY / "v6/config.toml", quiet=True)

    assert (run.config.optimizer, run.config.betas) == ("rowwise", (0.9, 0.99))


def test_v6_baseline_config_trains():
    config_path = SAMPLES_DIRECTORY / "v6/baseline-config.toml"

    run = sae.train(SAMPLES_DIRECTORY / "v1/cache", config=config_path, eval_rows=16, quiet=True)

    assert (run.config.baseline, run.config.free_norms, run.config.optimizer) == (True, True, "adam")


def test_v6_cross_layer_transcoder_reproduces_outputs():
    expected = load_file(SAMPLES_DIRECTORY / "v6/cross-layer-expected.safetensors")

    model = sae.load(SAMPLES_DIRECTORY / "v6/cross-layer.safetensors")

    assert_close(model.encode(expected["x"]), expected["z"])
    assert_close(model(expected["x"]), expected["x_hat"])


def test_v2_cache_has_multi_site_layout():
    assert sae.open_activations(SAMPLES_DIRECTORY / "v2/cache").layout == Layout(inputs=(8, 8), targets=(8,))


@pytest.mark.parametrize("arch", ["l1", "topk", "batchtopk", "matryoshka", "jumprelu", "gated"])
def test_v2_sae_reproduces_outputs(arch):
    """The `l1` sample is a crosscoder of the cache's two inputs. The others predict its target."""
    dataset = sae.open_activations(SAMPLES_DIRECTORY / "v2/cache")
    x, _ = dataset.layout.split(dataset[:])

    model = sae.load(SAMPLES_DIRECTORY / f"v2/{arch}.safetensors")

    assert_close(model(x), load_expected("v2")[arch])
    assert model.origin["inputs"] == dataset.origin["inputs"]


def test_v3_sae_reproduces_codes():
    expected = load_expected("v3")

    model = sae.load(SAMPLES_DIRECTORY / "v3")

    assert_close(model.encode(expected["x"]), expected["z"], rtol=1e-4, atol=1e-4)


def test_v3_synthetic_dataset_reproduces_rows():
    dataset = sae.open_activations(SAMPLES_DIRECTORY / "v3/world.toml")

    assert_close(dataset[:20], load_expected("v3")["x"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("version", ["v4", "v5"])
def test_v4_or_v5_sae_reproduces_outputs(version):
    expected = load_expected(version)

    model = sae.load(SAMPLES_DIRECTORY / version)

    assert_close(model(expected["x"]), expected["x_hat"])


def test_v5_cache_returns_stored_rows():
    """The cache has cache format version 3."""
    dataset = sae.open_activations(SAMPLES_DIRECTORY / "v5/cache")

    assert torch.equal(dataset[:20], load_expected("v5")["x"])


def test_v5_checkpoint_loads_as_sae():
    """The checkpoint has checkpoint format version 1."""
    expected = load_expected("v5")

    model = sae.load(SAMPLES_DIRECTORY / "v5/run/checkpoints/step-000000044")

    assert_close(model(expected["x"]), expected["early"])


def test_v5_unfinished_run_resumes(tmp_path):
    expected = load_expected("v5")
    shutil.copytree(SAMPLES_DIRECTORY / "v5/run", tmp_path / "run")
    settings = FAST_TRAIN_KWARGS | {"latents": 16, "l0": 2, "samples": 1920, "batch": 32, "dead_after": 320}

    run = sae.train(SAMPLES_DIRECTORY / "v5/cache", out=tmp_path / "run", resume=True, **settings)

    assert_close(run.sae(expected["x"]), expected["x_hat"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["sae.safetensors", "checkpoints/step-000000020"])
def test_v6_sae_with_column_gains_reproduces_outputs(name):
    """A pursuit SAE of data with a massive dimension. The checkpoint has checkpoint format version 2."""
    expected = load_expected("v6/massive")

    model = sae.load(SAMPLES_DIRECTORY / "v6/massive" / name)

    assert_close(model(expected["x"]), expected["x_hat"], rtol=1e-4, atol=1e-3)


def test_v6_int8_cache_returns_stored_rows():
    """The cache has cache format version 4."""
    dataset = sae.open_activations(SAMPLES_DIRECTORY / "v6/int8-cache")

    assert torch.equal(dataset[:], load_file(SAMPLES_DIRECTORY / "v6/int8-cache-rows.safetensors")["x"])


def test_pruned_pursuit_reproduces_outputs():
    expected = load_expected("v6/pruned")

    model = sae.load(SAMPLES_DIRECTORY / "v6/pruned")

    assert torch.allclose(model.encode(expected["x"]), expected["z"], atol=1e-4)
    assert torch.allclose(model(expected["x"]), expected["x_hat"], atol=1e-4)


def test_v6_set_reproduces_outputs():
    """Two SAEs of different widths, listed in a set.json of format version 1."""
    expected = load_expected("v6/set")

    sae_set = sae.load(SAMPLES_DIRECTORY / "v6/set")

    assert_close(sae_set(expected["x"]), expected["x_hat"], rtol=1e-4, atol=1e-5)
