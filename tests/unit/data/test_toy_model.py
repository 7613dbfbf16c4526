import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import sae
from sae.data.synthetic.toy_model import Toy, compute_feature_variance
from sae.superposition import polytopes
from tests.helpers.files import SAMPLES_DIRECTORY


@pytest.fixture
def saved_toy(tmp_path):
    torch.manual_seed(0)
    toy = Toy.of(torch.randn(3, 5), sparsity=[0, 0.5, 0.9, 0.9, 0.99])
    toy.save(tmp_path)
    return toy


def test_toy_hidden_is_weighted_sum_of_features():
    toy = Toy.of([[0.7, 0.6, -0.4]], sparsity=0.5)
    assert toy.hidden(torch.tensor([[1.0, 1, 0]])).item() == pytest.approx(1.3)


def test_toy_call_rejects_wrong_width():
    with pytest.raises(sae.UserError, match="rows of width 2"):
        Toy.of(torch.eye(2), sparsity=0)([1, 2, 3])


@pytest.mark.parametrize(
    "weights, bias, message", [(torch.ones(3), 0, "dims, features"), (torch.ones(2, 3), [0, 0], r"b \(2,\)")]
)
def test_toy_of_rejects_invalid_shapes(weights, bias, message):
    with pytest.raises(sae.UserError, match=message):
        Toy.of(weights, bias, sparsity=0.5)


def test_toy_save_does_not_overwrite(saved_toy, tmp_path):
    with pytest.raises(sae.UserError, match="never overwritten"):
        saved_toy.save(str(tmp_path))


def test_toy_load_reads_format_version_1():
    toy = Toy.load(SAMPLES_DIRECTORY / "toy-v1")
    assert polytopes(toy) == {"pentagon": 5}
    assert toy.variant == "relu"
    assert toy.sparsity[0].item() == pytest.approx(0.95)


@pytest.mark.parametrize("metadata, message", [(None, "no 'toy' header"), ({"toy": '{"version": 2}'}, "Upgrade")])
def test_toy_load_rejects_unsupported_file(tmp_path, metadata, message):
    safetensors.torch.save_file({"W": torch.ones(1, 2)}, tmp_path / "model.safetensors", metadata)
    with pytest.raises(sae.UserError, match=message):
        Toy.load(tmp_path)


def test_toy_dataset_rows_are_hidden_activations_of_ground_truth(saved_toy, tmp_path):
    dataset = sae.open_activations(tmp_path)
    x = dataset.truth.strengths(np.arange(50_000))
    assert_close(dataset[:50_000], x @ saved_toy.W.T)


def test_toy_dataset_rows_are_independent_of_read_order(saved_toy, tmp_path):
    dataset = sae.open_activations(tmp_path)
    assert_close(dataset[7:20:3], dataset[:20][7::3])


def test_toy_dataset_features_follow_input_distribution(saved_toy, tmp_path):
    x = sae.open_activations(tmp_path).truth.strengths(np.arange(50_000))

    firing_rates = 1 - saved_toy.sparsity
    assert_close((x > 0).float().mean(0), firing_rates, rtol=0.1, atol=0)
    assert_close(x.var(0), compute_feature_variance(firing_rates), rtol=0.15, atol=0)
