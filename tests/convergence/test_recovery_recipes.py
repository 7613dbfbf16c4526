"""The recipes of `configs/`, on a small feature hierarchy."""

import pytest
import torch

import sae
from tests.helpers.files import REPOSITORY_ROOT

pytestmark = pytest.mark.slow

SETTINGS = {"latents": 128, "l0": 5, "samples": 200_000, "device": "cpu", "quiet": True}


@pytest.fixture(scope="module")
def world():
    return sae.World(features=128, width=96, roots=6, depth=2, min_rate=0.008, rows=100_000, seed=5)


@pytest.fixture(scope="module")
def one_pass_run(world, tmp_path_factory):
    config_path = REPOSITORY_ROOT / "configs/recovery-one-pass.toml"
    output_directory = tmp_path_factory.mktemp("one_pass")
    return sae.train(world, config=config_path, distill=100_000, out=output_directory, report=False, **SETTINGS)


def test_unmerging_improves_recovery(world, one_pass_run):
    run = sae.train(world, config=REPOSITORY_ROOT / "configs/recovery.toml", unmerge=False, **SETTINGS)

    assert one_pass_run.metrics["mcc"] > run.metrics["mcc"] + 0.01


def test_one_pass_recipe_gives_jumprelu_sae_that_detects_and_reconstructs_features(one_pass_run):
    assert sae.load(one_pass_run.folder).name == "jumprelu"
    assert one_pass_run.metrics["f1"] > 0.92
    assert one_pass_run.metrics["explained_variance"] > 0.95
    assert one_pass_run.metrics["l0"] == pytest.approx(SETTINGS["l0"], rel=0.1)


def test_one_pass_result_gives_the_same_codes_in_saelens(world, one_pass_run, tmp_path):
    sae_lens = pytest.importorskip("sae_lens")
    x = world[:500]

    sae.export(one_pass_run.folder, format="saelens", out=tmp_path / "export")
    exported_sae = sae_lens.SAE.load_from_disk(tmp_path / "export")

    torch.testing.assert_close(exported_sae.encode(x), one_pass_run.sae.encode(x), atol=1e-3, rtol=1e-3)
