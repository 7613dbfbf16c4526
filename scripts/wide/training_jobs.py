"""The jobs of the wide benchmark that train, which are compared at equal quality.

Each peer trains for a fixed number of steps. `sae` then trains to the L0 that the peer reached, on increasing
multiples of those steps, until its held-out explained variance is at least the peer's. Only that last run is timed.
A peer's time is that of its setup and its steps on rows in memory. Ours also covers reading, logging and evaluation.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from equal_quality import Quality, compute_quality, find_matching_run
from peers import BASELINE_BUILDERS, SUPPORTED_ARCHITECTURES, BaselineConfig, InferenceFunction
from plain_pytorch import PlainLayers, PlainSAE, PlainTrainer
from torch import Tensor
from wide.comparison import PYTORCH_TRAINING, SAELENS, SPARSIFY, Peer, compare_command, format_flags, scale_seconds
from wide.cost import measure_call, measure_single_call
from wide.inputs import Shape, create_scratch_path, generate_activations, generate_layers, save_activations
from wide.results import Comparison, Cost, JobResult

import sae

BATCH_SIZE = 512
MAX_TRAINING_ROWS = 40_000
HELD_OUT_ROWS = 2048
STEP_FACTORS = (0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 3)
"""The lengths of our runs, as multiples of the peer's."""
SWEEP_SEEDS = [0, 1, 2]
LAYER_COUNT = 3

BASE_LEARNING_RATES = {"saelens": 0.1, "sparsify": 0.2, "plain": 0.1}
"""A peer's learning rate times the square root of the width, tuned over factors of 2 on 56 × 300 with other data."""
PENALTY_ARCHITECTURES = ("l1", "jumprelu", "gated")
PENALTY_LR_FACTOR = 2
SAELENS_COEFFICIENT = 2.5
"""These two apply to `PENALTY_ARCHITECTURES`, whose L0 is not fixed."""

PeerTraining = Callable[[], InferenceFunction]
"""Trains a peer, and returns its SAE as a function of raw activations."""


@dataclass(frozen=True, kw_only=True)
class TrainingTask:
    """What `sae` trains, and the rows on which all results are scored."""

    settings: Mapping[str, Any]
    """The arguments of `sae.train` or `sae.sweep`, except `l0`, `samples` and `batch`."""
    peer_step_count: int
    held_out_x: Tensor
    held_out_target: Tensor
    layer_count: int = 1
    command: str = "train"
    step_factors: Sequence[float] = STEP_FACTORS


@dataclass(frozen=True)
class TimedRun:
    cost: Cost
    quality: Quality
    step_count: int


def measure_training(shape: Shape, arch: str = "l1", include_command: bool = False, **settings: object) -> JobResult:
    """Measure `sae.train` with `settings`, beside peers that train on `shape.row_count` samples."""
    x, held_out_x = _split_rows(generate_activations(shape, _count_rows(shape)))
    task = TrainingTask(
        settings={"data": save_activations(x), "arch": arch, "latents": shape.latent_count, **settings},
        peer_step_count=shape.row_count // BATCH_SIZE,
        held_out_x=held_out_x,
        held_out_target=held_out_x,
    )
    return compare_training(task, _list_peer_trainings(shape, arch, x), include_command)


def measure_fixed_length_training(shape: Shape) -> Cost:
    """Measure `sae.train` alone, on `shape.row_count` samples."""
    data_path = save_activations(generate_activations(shape, _count_rows(shape)))
    settings = {"latents": shape.latent_count, "l0": shape.l0, "samples": shape.row_count, "batch": BATCH_SIZE}
    return measure_call(lambda: sae.train(data_path, **settings, quiet=True))


def measure_sweep(shape: Shape, include_command: bool = False) -> JobResult:
    """The worst of our runs must match a peer, whose time is that of one run multiplied by the number of runs."""
    x, held_out_x = _split_rows(generate_activations(shape, _count_rows(shape)))
    task = TrainingTask(
        settings={"data": save_activations(x), "latents": shape.latent_count, "seed": SWEEP_SEEDS},
        peer_step_count=shape.row_count // BATCH_SIZE,
        held_out_x=held_out_x,
        held_out_target=held_out_x,
        command="sweep",
    )
    return compare_training(task, _list_peer_trainings(shape, "l1", x), include_command)


def measure_layers(shape: Shape, transcoders: str | None, include_command: bool = False) -> JobResult:
    """Measure a set of SAEs, or `transcoders`, for `LAYER_COUNT` layers that each have `shape`."""
    inputs, targets = generate_layers(shape, _count_rows(shape), LAYER_COUNT)
    x, held_out_x = _split_rows(inputs)
    target, held_out_target = _split_rows(targets if transcoders else inputs)
    settings = {"data": [save_activations(site) for site in x.split(shape.width, 1)], "latents": shape.latent_count}
    settings["arch"] = "batchtopk" if transcoders == "cross-layer" else "topk"
    if transcoders:
        settings["transcoders"] = transcoders
        settings["target"] = [save_activations(site) for site in target.split(shape.width, 1)]
    else:
        settings["per_site"] = True
    task = TrainingTask(
        settings=settings,
        peer_step_count=shape.row_count // BATCH_SIZE,
        held_out_x=held_out_x,
        held_out_target=held_out_target,
        layer_count=LAYER_COUNT,
    )
    create_model = partial(PlainLayers, LAYER_COUNT, shape.width, shape.latent_count, shape.l0, transcoders)
    peer_training = partial(train_plain_model, create_model, shape, x, target if transcoders else None)
    return compare_training(task, {PYTORCH_TRAINING: peer_training}, include_command)


def compare_training(
    task: TrainingTask, peer_trainings: Mapping[Peer, PeerTraining], include_command: bool
) -> JobResult:
    """Train each peer, and find the shortest run of `task` that matches it."""

    def get_target_l0(peer_quality: Quality) -> float:
        is_integer = task.settings.get("arch") in ("topk", "pursuit")
        return round(peer_quality.l0 / task.layer_count, 0 if is_integer else 1)

    def get_settings(l0: float, step_count: int) -> dict[str, Any]:
        return {**task.settings, "l0": l0, "samples": step_count * BATCH_SIZE, "batch": BATCH_SIZE}

    @cache
    def train_once(l0: float, step_count: int) -> TimedRun:
        settings = get_settings(l0, step_count)
        result, cost = measure_single_call(lambda: getattr(sae, task.command)(**settings, quiet=True))
        runs = result.runs.values() if task.command == "sweep" else [result]
        qualities = [_score_inference(task, partial(_run_inference, run.sae)) for run in runs]
        return TimedRun(cost, min(qualities, key=lambda quality: quality.explained_variance), step_count)

    def get_arguments(comparison: Comparison) -> list[object]:
        settings = get_settings(get_target_l0(comparison.peer_quality), comparison.step_count)
        return [task.command, *format_flags(**settings, out=create_scratch_path())]

    step_counts = [math.ceil(factor * task.peer_step_count) for factor in task.step_factors]
    run_count = len(SWEEP_SEEDS) if task.command == "sweep" else 1
    comparisons = {}
    for peer, train_peer in peer_trainings.items():
        torch.manual_seed(0)
        run_inference, peer_cost = measure_single_call(train_peer)
        peer_quality = _score_inference(task, run_inference)
        run = find_matching_run(partial(train_once, get_target_l0(peer_quality)), step_counts, peer_quality)
        comparisons[peer] = Comparison(
            peer=peer.name,
            cost=run.cost,
            peer_cost=scale_seconds(peer_cost, run_count),
            quality=run.quality,
            peer_quality=peer_quality,
            step_count=run.step_count,
            peer_step_count=task.peer_step_count,
        )
    command = compare_command(comparisons, get_arguments) if include_command else None
    return JobResult(list(comparisons.values()), command)


def train_plain_model(
    create_model: Callable[[], PlainSAE | PlainLayers], shape: Shape, x: Tensor, target: Tensor | None = None
) -> InferenceFunction:
    """Train the plain PyTorch model that `create_model` returns, on `shape.row_count` samples."""
    model = create_model()
    lr = _compute_peer_lr("plain", shape, "l1" if model.k is None else "topk")
    trainer = PlainTrainer(model, lr, shape.row_count // BATCH_SIZE, shape.l0)
    return _train_on_normalized_rows(trainer.train_step, lambda: model.run, shape, x, target)


def _train_framework(name: str, shape: Shape, arch: str, x: Tensor) -> InferenceFunction:
    config = BaselineConfig(
        arch=arch,
        width=shape.width,
        latent_count=shape.latent_count,
        l0=shape.l0,
        batch_size=BATCH_SIZE,
        step_count=shape.row_count // BATCH_SIZE,
        device="cpu",
        lr=_compute_peer_lr(name, shape, arch),
        coefficient=SAELENS_COEFFICIENT,
    )
    baseline = BASELINE_BUILDERS[name](config)
    return _train_on_normalized_rows(baseline.train_step, baseline.finalize, shape, x, None)


def _list_peer_trainings(shape: Shape, arch: str, x: Tensor) -> dict[Peer, PeerTraining]:
    peer_arch = "topk" if arch == "pursuit" else arch  # No other framework has pursuit.
    trainings = {
        peer: partial(_train_framework, name, shape, peer_arch, x)
        for peer, name in ((SAELENS, "saelens"), (SPARSIFY, "sparsify"))
        if peer_arch in SUPPORTED_ARCHITECTURES[name]
    }
    if peer_arch in ("l1", "topk"):
        create_model = partial(PlainSAE, shape.width, shape.latent_count, shape.l0 if peer_arch == "topk" else None)
        trainings[PYTORCH_TRAINING] = partial(train_plain_model, create_model, shape, x)
    return trainings


def _train_on_normalized_rows(
    train_step: Callable[..., None], finalize: PeerTraining, shape: Shape, x: Tensor, target: Tensor | None
) -> InferenceFunction:
    """Call `train_step` with shuffled batches of centred and scaled `x`, and of `target` if there is one."""
    tensors = [x] if target is None else [x, target]
    means = [tensor.mean(0) for tensor in tensors]
    stds = [(tensor[:HELD_OUT_ROWS] - mean).std() for tensor, mean in zip(tensors, means, strict=True)]
    order = torch.cat([torch.randperm(len(x)) for _ in range(math.ceil(shape.row_count / len(x)))])
    for indices in itertools.islice(order.split(BATCH_SIZE), shape.row_count // BATCH_SIZE):
        train_step(*((tensor[indices] - mean) / std for tensor, mean, std in zip(tensors, means, stds, strict=True)))
    run_normalized = finalize()

    def run_inference(batch: Tensor) -> tuple[Tensor, Tensor]:
        z, x_hat = run_normalized((batch - means[0]) / stds[0])
        return z, x_hat * stds[-1] + means[-1]

    return run_inference


def _compute_peer_lr(name: str, shape: Shape, arch: str) -> float:
    factor = PENALTY_LR_FACTOR if arch in PENALTY_ARCHITECTURES else 1
    return factor * BASE_LEARNING_RATES[name] / math.sqrt(shape.width)


def _run_inference(model: sae.SAE | sae.SAESet, x: Tensor) -> tuple[Tensor, Tensor]:
    return model.encode(x), model(x)


def _score_inference(task: TrainingTask, run_inference: InferenceFunction) -> Quality:
    return compute_quality(run_inference, task.held_out_x, task.held_out_target)


def _count_rows(shape: Shape) -> int:
    return min(shape.row_count, MAX_TRAINING_ROWS) + HELD_OUT_ROWS


def _split_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the training rows and the held-out rows."""
    return rows[:-HELD_OUT_ROWS], rows[-HELD_OUT_ROWS:]
