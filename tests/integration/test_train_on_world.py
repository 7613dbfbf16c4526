"""Training on a synthetic dataset with ground-truth features."""

import numpy as np
import pytest
import torch

import sae

TRAIN_KWARGS = {"latents": 60, "l0": 3, "samples": 20_000, "quiet": True}


@pytest.fixture(scope="module")
def world():
    return sae.World(features=60, width=16, roots=2, branching=3, depth=2, rows=20_000)


@pytest.fixture(scope="module")
def world_run(world, tmp_path_factory):
    return sae.train(world, out=tmp_path_factory.mktemp("world_run"), **TRAIN_KWARGS)


def test_train_result_is_independent_of_ground_truth(world, world_run):
    array_run = sae.train(world[:], **TRAIN_KWARGS)

    assert torch.equal(array_run.sae.w_dec, world_run.sae.w_dec)


def test_saved_config_reproduces_run(world_run):
    repeated_run = sae.train(config=world_run.folder / "config.toml", quiet=True)

    assert torch.equal(repeated_run.sae.w_dec, world_run.sae.w_dec)


def test_saved_world_reproduces_metrics(world_run):
    metrics = sae.evaluate(world_run.sae, world_run.folder / "world.toml")

    assert metrics.items() <= world_run.metrics.items()


def test_mcc_is_mean_feature_cosine(world_run):
    cosines = [feature["cosine"] for feature in world_run.details["features"]]

    assert world_run.metrics["mcc"] == pytest.approx(np.mean(cosines), rel=1e-5)


def test_initial_sae_is_unrelated_to_ground_truth_when_seeds_are_equal():
    world = sae.World(features=256, width=64, seed=0)

    model = sae.train(world, latents=256, samples=1, eval_rows=100, seed=0, device="cpu", quiet=True).sae

    cosines = (model.directions * world.truth.directions).sum(1)
    assert cosines.mean().abs() < 0.05
