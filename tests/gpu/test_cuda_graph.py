"""Steps replayed in a CUDA graph, compared bit for bit with eager steps."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from sae.config.schemas import TrainConfig
from sae.data.synthetic.planted import generate_sparse_dataset
from sae.runs.training_job import TrainingJob
from sae.runs.training_loop import run_training_loop
from sae.training import cuda_graph
from sae.training.absorption_penalty import ParentTable
from sae.training.cuda_graph import CapturedGraph, CudaGraphExecutor
from sae.training.executor import EagerExecutor, StepInput
from tests.gpu import DEVICE
from tests.helpers.training import make_trainer, train_to_completion

pytestmark = pytest.mark.triton

ACTIVATIONS, _ = generate_sparse_dataset(200, 6, 10, 2)
BATCH = ACTIVATIONS[:5]
CONFIG = TrainConfig(latents=9, l0=2, batch=5, samples=58, dead_after=25)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """Lets a graph overflow at sizes that Triton's interpreter can run."""
    monkeypatch.setattr(cuda_graph, "MIN_CAPACITY", 1)
    monkeypatch.setattr(cuda_graph, "MAX_PENDING_STEPS", 2)


@pytest.fixture
def events(monkeypatch):
    """The graph executor's actions in order: the capacity of each capture, and "replay" or "eager" for each step."""
    recorded_events = []

    def record_calls(owner, method_name, make_event):
        method = getattr(owner, method_name)

        def wrapper(*args):
            recorded_events.append(make_event(*args))
            return method(*args)

        monkeypatch.setattr(owner, method_name, wrapper)

    record_calls(CapturedGraph, "__init__", lambda *args: args[-1])
    record_calls(CapturedGraph, "launch", lambda *_: "replay")
    record_calls(CudaGraphExecutor, "_run_eager_step", lambda *_: "eager")
    return recorded_events


def make_graph_trainer(config):
    if config.skip:
        return make_trainer(ACTIVATIONS[:, :4], config, DEVICE, target=ACTIVATIONS[:, 4:])
    return make_trainer(ACTIVATIONS, config, DEVICE)


def make_eager_trainer(config):
    trainer = make_graph_trainer(config)
    trainer.executor = EagerExecutor(trainer.fused_step)
    return trainer


def assert_same_state(actual, expected):
    assert_close(actual.fused_step.state_dict(), expected.fused_step.state_dict(), rtol=0, atol=0)
    for name, expected_state in expected.fused_step.optimizer.states.items():
        assert torch.equal(actual.fused_step.optimizer.get_compute_weight(name), expected_state.compute_weight)
    assert actual.get_summary() == expected.get_summary()


def run_steps(trainer, batches):
    records = []
    for index, batch in enumerate(batches):
        records += trainer.executor.submit(StepInput(batch.to(DEVICE), lr=0.002 * (index + 1), log_record={}))
    return records + trainer.executor.synchronize()


def assert_graph_matches_eager(batches, config=CONFIG):
    """Run `batches` with both executors, compare the results, and return the trainer that used the graph."""
    graph_trainer = make_graph_trainer(config)
    eager_trainer = make_eager_trainer(config)

    graph_records = run_steps(graph_trainer, batches)
    eager_records = run_steps(eager_trainer, batches)

    assert_same_state(graph_trainer, eager_trainer)
    assert_close(graph_records, eager_records, rtol=1e-5, atol=0)
    return graph_trainer


@pytest.mark.parametrize("arch", ["l1", "topk", "batchtopk", "matryoshka", "jumprelu", "gated", "pursuit"])
def test_executor_replays_one_graph_when_batches_are_similar(arch, events):
    batches = [BATCH + 0.01 * ACTIVATIONS[start : start + 5] for start in range(3)]

    assert_graph_matches_eager(batches, replace(CONFIG, arch=arch, skip=arch == "gated"))

    assert events[0] == "eager"
    assert events[2:] == ["replay", "replay"]


def test_executor_replays_coefficient_warmup_and_pre_bias(events):
    trainer = assert_graph_matches_eager([BATCH] * 3, replace(CONFIG, coefficient_warmup=0.5, pre_bias=True))

    assert events[2:] == ["replay", "replay"]
    assert trainer.fused_step.controller.step_count == 3
    assert trainer.model.centre.any()


def test_baseline_steps_run_eagerly():
    trainer = make_graph_trainer(replace(CONFIG, arch="topk", baseline=True))

    records = run_steps(trainer, [BATCH] * 2)

    assert isinstance(trainer.executor, EagerExecutor)
    assert records[1]["loss"] < records[0]["loss"]


def test_executor_runs_eagerly_when_batchtopk_selects_too_few_entries(events):
    assert_graph_matches_eager([3 * BATCH, 3 * BATCH, 0.3 * BATCH, 3 * BATCH], replace(CONFIG, arch="batchtopk"))

    assert "eager" in events[events.index("replay") :]


def test_executor_runs_eagerly_when_auxk_has_dead_latents(events):
    assert_graph_matches_eager([BATCH] * 4, replace(CONFIG, arch="topk", l0=1, auxk=1, dead_after=10))

    assert events[2] == "replay"
    assert events[-2:] == ["eager", "eager"]


def test_executor_adapts_capacity_to_entry_count(events):
    sparse_batch = torch.cat([ACTIVATIONS[:2], ACTIVATIONS.mean(0).expand(3, 6)])
    dense_batch = 3 * ACTIVATIONS[5:10]

    assert_graph_matches_eager([sparse_batch] * 2 + [dense_batch] * 2 + [sparse_batch] * 5)

    initial_capacity, increased_capacity, decreased_capacity = (event for event in events if isinstance(event, int))
    assert initial_capacity < increased_capacity > decreased_capacity


def test_executor_matches_eager_when_batches_are_non_finite_or_short(events):
    nan_batch = BATCH.clone()
    nan_batch[1, 2] = torch.nan
    outlier_batch = BATCH.clone()
    outlier_batch[4] *= 1000

    trainer = assert_graph_matches_eager(
        [BATCH, outlier_batch, nan_batch, BATCH * torch.inf, outlier_batch, BATCH, BATCH[:3], BATCH]
    )

    assert trainer.get_summary()["non_finite_samples"] == 6
    assert trainer.get_summary()["outlier_samples"] == 2
    assert "replay" in events


def test_executor_runs_eagerly_when_codes_are_dense(events, monkeypatch):
    monkeypatch.setattr("sae.kernels.gpu.backend.DENSE_OVERHEAD_ELEMENTS", 0)

    assert_graph_matches_eager([BATCH, ACTIVATIONS[5:10]])

    assert events == ["eager", "eager"]


def test_run_matches_eager_with_robust_loss_and_absorption_penalty(events, monkeypatch):
    monkeypatch.setattr("sae.training.resampling.MIN_MEAN_FIRINGS", 1)
    monkeypatch.setattr("sae.training.resampling.MIN_INTERVAL_STEPS", 1)
    monkeypatch.setattr("sae.training.absorption_penalty.COSINE_MARGIN", 0)
    config = replace(CONFIG, robust=True, recycle=0.25, samples=68)
    graph_trainer = make_graph_trainer(config)
    eager_trainer = make_eager_trainer(config)

    for trainer in (graph_trainer, eager_trainer):
        parents = ParentTable(torch.arange(9, device=DEVICE).roll(1)[:, None], torch.ones(9, 1, device=DEVICE))
        trainer.absorption_penalty.update_pairs(parents, torch.ones(9, device=DEVICE))
        train_to_completion(trainer)

    assert_same_state(graph_trainer, eager_trainer)
    assert graph_trainer.get_summary()["resampled"] >= 2
    assert "replay" in events


def test_run_matches_eager_with_logging_and_resampling(events):
    graph_trainer = make_graph_trainer(CONFIG)
    eager_trainer = make_eager_trainer(CONFIG)
    for trainer in (graph_trainer, eager_trainer):
        trainer.model.b_enc.data[:3] = -100

    graph_history = train_to_completion(graph_trainer).history
    eager_history = train_to_completion(eager_trainer).history

    assert_same_state(graph_trainer, eager_trainer)
    for actual, expected in zip(graph_history, eager_history, strict=True):
        for key in ("firing_rate_histogram", "methods"):
            assert actual.pop(key, None) == expected.pop(key, None)
        assert actual | {"samples_per_second": 0} == pytest.approx(expected | {"samples_per_second": 0})
    assert graph_trainer.get_summary()["resampled"] >= 3
    low_precision_w_dec = graph_trainer.fused_step.optimizer.get_compute_weight("w_dec")
    assert_close(low_precision_w_dec.float(), graph_trainer.model.w_dec, rtol=2**-7, atol=0)
    assert events.count("replay") > 5


def test_run_stops_when_replayed_step_diverges(monkeypatch):
    trainer = make_graph_trainer(replace(CONFIG, resample="none"))
    original_train_step = trainer.train_step

    def corrupt_decoder_before_third_step(batch):
        if trainer.step_count == 2:
            trainer.fused_step.optimizer.get_compute_weight("w_dec").fill_(torch.inf)
        return original_train_step(batch)

    monkeypatch.setattr(trainer, "train_step", corrupt_decoder_before_third_step)
    job = TrainingJob(trainer)

    run_training_loop([job])

    assert job.failure.step in (2, 3)
