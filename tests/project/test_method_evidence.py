"""The measurements of `scripts/method_evidence.py`, on inputs whose results are known."""

import importlib

import pytest
import torch
from torch.testing import assert_close

from tests.helpers.files import REPOSITORY_ROOT


@pytest.fixture
def import_evidence_module(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "scripts")
    return lambda name: importlib.import_module(f"evidence.{name}")


@pytest.mark.parametrize("absorbed_fraction, expected_score", [(0.0, 0.0), (0.3, 0.0), (0.6, 0.6), (1.0, 1.0)])
def test_absorption_score_equals_planted_fraction_above_threshold(
    absorbed_fraction, expected_score, import_evidence_module
):
    """Latent 0 is the parent feature. Latent 1 is its child, and also decodes `absorbed_fraction` of the parent."""
    parent, child, unrelated = torch.eye(3)
    decoder = torch.stack([parent, child + absorbed_fraction * parent, unrelated])
    codes = torch.tensor([[1.0, 0.0, 5.0], [1 - absorbed_fraction, 1.0, 5.0]])
    norms = decoder.norm(dim=1)

    fractions, full_mask = import_evidence_module("absorption").score_absorption(
        codes * norms, decoder @ parent / norms, codes @ decoder @ parent, main_latents=torch.tensor([0])
    )

    assert fractions.tolist() == pytest.approx([0.0, expected_score])
    assert full_mask.tolist() == [False, absorbed_fraction == 1]


def test_class_probes_rank_planted_feature_first(import_evidence_module):
    generator = torch.Generator().manual_seed(0)
    labels = torch.multinomial(torch.tensor([0.8, 0.15, 0.05]), 400, replacement=True, generator=generator)
    features = torch.rand(400, 8, generator=generator)
    features[:, :3] = torch.nn.functional.one_hot(labels)

    weights, biases = import_evidence_module("absorption").fit_class_probes(features.numpy(), labels, 0.01)

    assert weights.argmax(0).tolist() == [0, 1, 2]
    assert torch.equal((features @ weights + biases).argmax(1), labels)


def test_split_model_matches_complete_model(import_evidence_module, tiny_lm_directory):
    model = import_evidence_module("split_model").SplitGPT2(str(tiny_lm_directory / "gpt2"), block_index=0)
    prefix = "the cat sat"
    next_token_ids = torch.tensor([5, 9, 7])
    token_ids = torch.tensor([[*model.tokenize(prefix), token_id] for token_id in next_token_ids.tolist()])
    expected = model.lm(token_ids, output_hidden_states=True)
    expected_losses = torch.nn.functional.cross_entropy(expected.logits[:, 1:-1].mT, token_ids[:, 2:], reduction="none")

    assert_close(model.capture_continuations(prefix, next_token_ids), expected.hidden_states[1][:, -1])
    assert_close(model.compute_losses(model.capture(token_ids), token_ids), expected_losses.mean(1))
