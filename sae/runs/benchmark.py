"""The checks and timings of `sae bench`, on synthetic activations."""

import copy
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sae.config.schemas import BenchConfig, TrainConfig
from sae.data.buffer import open_buffer
from sae.data.readers import open_data
from sae.data.synthetic.planted import generate_sparse_dataset
from sae.errors import UserError
from sae.kernels import reference
from sae.kernels.verification import verify_kernels
from sae.runs.training_job import TrainingJob
from sae.runs.training_loop import run_training_loop
from sae.training.executor import EagerExecutor, StepExecutor, StepInput
from sae.training.memory_estimate import check_memory
from sae.training.resolved_config import resolve_config
from sae.training.step import FusedStep
from sae.training.trainer import Trainer
from sae.utils.device import resolve_device, training_context, translate_oom_errors

BATCH_COUNT = 16
TIED_THRESHOLD = 2.5
"""Keeps the checked codes sparse for an SAE that has no encoder bias."""
NEGLIGIBLE_LR = 1e-6
"""Leaves the weights, and therefore the amount of work, unchanged."""
MAX_GRAPH_ERROR = 1e-6
PROFILED_KERNEL_COUNT = 12


def run_benchmark(config: BenchConfig) -> dict[str, Any]:
    """Return the settings, the kernels' errors and the timings that `sae bench` prints."""
    device = resolve_device(config.device)
    step_count = config.steps or (4000 if device.type == "cuda" else 50)
    train_config = TrainConfig.from_dict(asdict(config) | {"samples": step_count * config.batch})
    activations, _ = generate_sparse_dataset(BATCH_COUNT * config.batch, config.width, config.latents, config.l0)
    activations = activations.bfloat16()  # as a cache stores them
    buffer = open_buffer(open_data(activations), None)
    resolved_config = resolve_config(train_config, buffer, device)
    check_memory([resolved_config] * 2, buffer.layout, device)  # the checks hold two trainers at once
    create_trainer = partial(Trainer, buffer, resolved_config)

    with training_context(device), translate_oom_errors("lower --latents or --batch"):
        batches = activations.to(device).split(config.batch)
        errors = _check_kernels(create_trainer, batches)
        step_timings = _time_step(create_trainer(), batches)
        trainer = create_trainer()
        x = trainer.normalizer(batches[0])
        model = copy.deepcopy(trainer.model)
        loop_ms = measure_median_ms(lambda: run_training_loop([TrainingJob(trainer)]), device, repeats=1) / step_count
        with torch.no_grad():
            inference_ms = measure_median_ms(lambda: model(x), device)
        dense_step = FusedStep(model, backend=reference)
        reference_ms = measure_median_ms(lambda: dense_step.update_weights(x, NEGLIGIBLE_LR, 1.0), device, repeats=3)
    return asdict(config) | {
        "steps": step_count,
        "device": str(device),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
        "kernels": "reference" if trainer.fused_step.backend is reference else "fused",
        **errors,
        "training_step_ms": loop_ms,
        "samples_per_second": 1e3 * config.batch / loop_ms,
        **step_timings,
        "reference_step_ms": reference_ms,
        "inference_ms": inference_ms,
    }


def measure_median_ms(function: Callable[[], object], device: torch.device, repeats: int = 7) -> float:
    """Return the median wall time of `function`, including the device work that it queues."""
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        torch.get_device_module(device).synchronize()
        durations.append(time.perf_counter() - start_time)
    return 1e3 * statistics.median(durations)


def _check_kernels(create_trainer: Callable[[], Trainer], batches: Sequence[Tensor]) -> dict[str, Any]:
    """Return the relative error of each kernel, of the CUDA graph, and of a whole step's encoder gradient."""
    trainer = create_trainer()
    model = trainer.model
    x = trainer.normalizer(batches[0])
    bias = model.b_enc - (TIED_THRESHOLD if model.TIED else model.floor())
    errors = verify_kernels(x, model.w_enc.detach(), bias.detach(), round(trainer.config.l0))
    actual = _compute_encoder_gradient(FusedStep(copy.deepcopy(model)), x)
    expected = _compute_encoder_gradient(FusedStep(copy.deepcopy(model), backend=reference), x)
    if not isinstance(trainer.executor, EagerExecutor):
        errors["graph"] = _check_cuda_graph(trainer, create_trainer(), batches)
    return {"kernel_errors": errors, "gradient_error": (torch.dist(actual, expected) / expected.norm()).item()}


def _check_cuda_graph(graph_trainer: Trainer, eager_trainer: Trainer, batches: Sequence[Tensor]) -> float:
    _run_steps(graph_trainer.executor, batches, graph_trainer.config.lr)
    _run_steps(EagerExecutor(eager_trainer.fused_step), batches, eager_trainer.config.lr)
    expected = eager_trainer.model.w_dec
    error = (torch.dist(graph_trainer.model.w_dec, expected) / expected.norm()).item()
    if not error <= MAX_GRAPH_ERROR:
        raise UserError(
            f"Steps inside a CUDA graph differ from eager steps, with relative error {error:.2g}.",
            "Set SAE_KERNELS=reference, and please report this.",
        )
    return error


def _compute_encoder_gradient(step: FusedStep, x: Tensor) -> Tensor:
    """Return Adam's first moment after one step, which is proportional to the gradient."""
    step.update_weights(x, NEGLIGIBLE_LR, 1.0)
    return step.optimizer.states[step.encoder_name].state_dict()["mean"]


def _time_step(trainer: Trainer, batches: Sequence[Tensor]) -> dict[str, Any]:
    """Time steps on batches that are already on the device, with normalization, L0 control and firing statistics."""
    device = trainer.device
    executor = trainer.executor
    if device.type != "cuda":
        return {"bare_step_ms": measure_median_ms(lambda: _run_steps(executor, batches[:1]), device)}

    torch.cuda.reset_peak_memory_stats(device)
    _run_steps(executor, batches)
    peak_bytes = torch.cuda.max_memory_allocated(device) - sum(batch.nbytes for batch in batches)
    repeated_batches = [*batches] * 8
    step_ms = measure_median_ms(lambda: _run_steps(executor, repeated_batches), device) / len(repeated_batches)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        _run_steps(executor, batches)
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    kernel_times = {event.key[:80]: event.device_time_total / len(batches) for event in events[:PROFILED_KERNEL_COUNT]}
    return {"bare_step_ms": step_ms, "peak_step_gib": peak_bytes / 2**30, "kernel_microseconds": kernel_times}


def _run_steps(executor: StepExecutor, batches: Sequence[Tensor], lr: float = NEGLIGIBLE_LR) -> None:
    for batch in batches:
        executor.submit(StepInput(batch, lr))
    executor.synchronize()
