import copy
import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

import sae
from sae.config.schemas import TrainConfig
from sae.kernels import reference
from sae.training.resampling import RESAMPLED_RATE_FACTOR, Resampler
from sae.training.step import FusedStep
from tests.helpers.training import filter_records, make_trainer, resample_latents, train_to_completion

METHODS = ["classic", "residual"]
DEAD_MASK = torch.arange(64) % 16 == 5


def make_config(method="residual"):
    return TrainConfig(latents=64, l0=3, samples=100_000, dead_after=2048, resample=method)


def make_trainer_with_dead_latents(activations, method):
    """Return a trainer after one step, in which the latents of `DEAD_MASK` are dead, and a normalized batch."""
    trainer = make_trainer(activations, make_config(method))
    x = trainer.normalizer(activations[:4000])
    trainer.fused_step.update_weights(x, 1e-3, 1.0)
    trainer.fused_step.dead_latents.samples_since_fired[DEAD_MASK] = 10**6
    return trainer, x


@torch.no_grad()
def compute_orthogonal_errors(model, x):
    """Return the part of each sample that is orthogonal to the decoder rows of its active latents."""
    active_rows = (model.encode(x) > 0)[:, :, None] * model.w_dec
    centred = x - model.b_dec
    projections = centred[:, None] @ torch.linalg.pinv(active_rows, atol=1e-4) @ active_rows
    return centred - projections[:, 0]


@pytest.mark.parametrize("method", METHODS)
def test_reinitialize_latents_changes_state_of_given_latents_only(activations, method):
    trainer, x = make_trainer_with_dead_latents(activations, method)
    states = trainer.fused_step.optimizer.states
    states_before = copy.deepcopy(states)

    resampled_count = resample_latents(trainer, DEAD_MASK.nonzero()[:, 0], x)

    assert resampled_count == 4
    assert_close(vars(states["b_dec"]), vars(states_before["b_dec"]), rtol=0, atol=0)
    for name in ("w_enc", "b_enc", "w_dec"):
        assert torch.equal(states[name].weight[~DEAD_MASK], states_before[name].weight[~DEAD_MASK])
        for key, tensor in states[name].state_dict().items():
            assert torch.equal(tensor[~DEAD_MASK], states_before[name].state_dict()[key][~DEAD_MASK])
            assert not tensor[DEAD_MASK].any()


@pytest.mark.parametrize("method", METHODS)
def test_reinitialize_latents_sets_documented_weights(activations, method):
    trainer, x = make_trainer_with_dead_latents(activations, method)
    model = trainer.model
    candidate_directions = normalize(x if method == "classic" else compute_orthogonal_errors(model, x), dim=1)

    resample_latents(trainer, DEAD_MASK.nonzero()[:, 0], x)

    assert_close((model.w_dec[DEAD_MASK] @ candidate_directions.T).amax(1), torch.ones(4), rtol=0, atol=1e-2)
    mean_live_norm = model.w_enc[~DEAD_MASK].norm(dim=1).mean()
    assert_close(model.w_enc[DEAD_MASK], 0.8 * mean_live_norm * model.w_dec[DEAD_MASK])
    firing_rates = (model.encode(x)[:, DEAD_MASK] > 0).float().mean(0)
    assert firing_rates.tolist() == pytest.approx([RESAMPLED_RATE_FACTOR * 3 / 64] * 4, rel=0.1)


@pytest.mark.parametrize("method", METHODS)
def test_reinitialize_latents_draws_samples_by_squared_loss(activations, method):
    trainer = make_trainer(activations, make_config(method))
    x = torch.eye(32)[:2] * torch.tensor([[1], [3**0.5]])  # The losses are 1 and 3, so the odds are 1 to 9.

    drew_second_sample = []
    for _ in range(300):
        trainer.model.b_enc.data[:] = -100
        resample_latents(trainer, torch.tensor([0]), x)
        drew_second_sample.append(trainer.model.w_dec[0, 1].item())

    assert np.mean(drew_second_sample) == pytest.approx(0.9, abs=0.06)


def test_resampling_revives_dead_latents_on_schedule(activations):
    trainer = make_trainer(activations, make_config())
    trainer.model.b_enc.data[:40] = -1000

    job = train_to_completion(trainer)

    first_event = filter_records(job.history, "resample")[0]
    assert first_event["samples"] == 2048
    assert first_event["restarted"] == 40
    summary = trainer.get_summary()
    assert summary["resampled"] >= 40
    assert 30 < summary["survived"] <= summary["resampled"]


def test_resampling_creates_no_parents_when_error_is_rising(monkeypatch):
    dataset = sae.World(features=128, width=96, roots=6, depth=2, rows=50_000)
    original_step = FusedStep.__call__
    step_indices = itertools.count()

    def count_parents_after_first_event():
        run = sae.train(dataset, latents=128, l0=5, samples=70_000, device="cpu", quiet=True)
        parent_counts = [record["parents"] for record in run.history if record.get("recycled")]
        return sum(parent_counts[1:])

    def step_with_rising_error(step, *arguments):
        step.statistics.squared_error_sum += 1000 * next(step_indices)
        return original_step(step, *arguments)

    assert count_parents_after_first_event() > 0
    monkeypatch.setattr(FusedStep, "__call__", step_with_rising_error)
    assert count_parents_after_first_event() == 0


def test_resampling_refreshes_low_precision_copy_of_every_changed_row(monkeypatch):
    monkeypatch.setenv("SAE_KERNELS", "reference")
    monkeypatch.setattr(reference, "COMPUTE_DTYPE", torch.bfloat16)
    original_resample = Resampler.resample

    def resample_and_check(resampler, *arguments):
        metrics = original_resample(resampler, *arguments)
        for name in ("w_enc", "w_dec"):
            state = resampler.fused_step.optimizer.states[name]
            assert torch.equal(state.low_precision_weight, state.weight.bfloat16())
        return metrics

    monkeypatch.setattr(Resampler, "resample", resample_and_check)
    dataset = sae.World(features=128, width=96, roots=6, depth=2, rows=50_000)

    run = sae.train(dataset, latents=128, l0=5, samples=40_000, device="cpu", quiet=True)

    assert any(record["parents"] for record in filter_records(run.history, "resample"))


@pytest.mark.parametrize("method", METHODS)
def test_reinitialize_latents_gives_distinct_directions_to_more_latents_than_samples(activations, method):
    trainer = make_trainer(activations, make_config(method))
    trainer.model.w_dec.data[:50] = trainer.model.w_dec[0].clone()

    resampled_count = resample_latents(trainer, torch.arange(50), trainer.normalizer(activations[:12]))

    directions = trainer.model.directions[:50]
    assert resampled_count == 50
    assert (directions @ directions.T).triu(1).max() < 0.99
