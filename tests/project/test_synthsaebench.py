"""`scripts/synthsaebench.py`, on a small synthetic model."""

import importlib
import json
import sys

import numpy as np
import pytest
import torch

import sae
from sae.models.pursuit import Pursuit
from tests.helpers.files import REPOSITORY_ROOT

synthetic = pytest.importorskip("sae_lens.synthetic")


@pytest.fixture
def synthsaebench(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "scripts")
    return importlib.import_module("synthsaebench")


def test_orthogonalize_directions_matches_saelens(synthsaebench):
    torch.manual_seed(0)
    directions = torch.randn(200, 24, dtype=torch.float64)
    expected = synthetic.orthogonalize_embeddings(directions, num_steps=100, lr=3e-4)

    actual = synthsaebench.orthogonalize_directions(directions)

    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)


def test_score_is_nearly_perfect_for_the_true_dictionary(synthsaebench, tmp_path, monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["synthsaebench.py", "--device=cpu", *map(str, arguments)])
        synthsaebench.main()

    run_command("generate", tmp_path / "data", "--features=128", "--width=160", "--rows=100")
    dictionary = synthetic.SyntheticModel.load_from_disk(tmp_path / "data/model").feature_dict
    model = Pursuit(160, 128, l0=4).requires_grad_(False)
    model.w_dec.copy_(dictionary.feature_vectors.detach())
    model.b_dec.copy_(dictionary.bias.detach())
    model.threshold.fill_(0.3)
    sae.save(model, tmp_path / "sae.safetensors")
    activations = torch.from_numpy(np.load(tmp_path / "data/activations.npy")).float()

    run_command("score", tmp_path / "data", tmp_path / "sae.safetensors", "--rows=8000")

    metrics = json.loads(capsys.readouterr().out)
    assert metrics["mcc"] == pytest.approx(1)
    assert metrics["f1"] > 0.98
    assert (model(activations) - activations).square().sum() < 0.01 * activations.square().sum()
