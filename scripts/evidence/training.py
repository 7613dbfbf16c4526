"""Train one SAE with this package or with SAELens, and save it in a format that `sae.load` reads."""

import time
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from compare_peers import BaselineRun

import sae
from sae.data.normalizer import Normalizer

VALIDATION_METRICS = ("l0", "explained_variance", "dead_fraction")
WARMUP_SAMPLES = 4096


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What all runs have in common."""

    cache: Path
    latents: int
    samples: int
    batch: int


def train_sae(workload: Workload, settings: dict[str, Any], model_path: Path) -> dict[str, float]:
    """Run `sae.train` with `settings`. Return its CPU time and its metrics on the cache's validation rows."""
    arguments = {"latents": workload.latents, "batch": workload.batch, "device": "cpu", "quiet": True, **settings}
    # An untimed run loads or compiles the kernels.
    sae.train(workload.cache, samples=WARMUP_SAMPLES, eval_rows=workload.batch, **arguments)
    start_time = time.process_time()
    run = sae.train(workload.cache, samples=workload.samples, **arguments)
    cpu_seconds = time.process_time() - start_time

    model_path.unlink(missing_ok=True)
    sae.save(run.sae, model_path)
    return {"cpu_seconds": cpu_seconds} | {name: run.metrics[name] for name in VALIDATION_METRICS}


def train_saelens(workload: Workload, settings: dict[str, Any], model_path: Path) -> dict[str, float]:
    """Train SAELens' L1 SAE on the same rows. Return its loop's CPU time and its metrics on the validation rows.

    Args:
        settings: `lr` and `coefficient`.
    """
    step_count = workload.samples // workload.batch
    arguments = Namespace(
        cache=workload.cache,
        latents=workload.latents,
        batch=workload.batch,
        steps=step_count,
        device="cpu",
        l0=None,
        peer_lr=settings["lr"],
        peer_coefficient=settings["coefficient"],
    )
    run = BaselineRun(arguments, "saelens", "l1")
    start_time = time.process_time()
    run.train_on(run.read_batches(step_count))
    cpu_seconds = time.process_time() - start_time

    save_for_raw_activations(run.baseline.model, run.normalizer, model_path)
    metrics = sae.evaluate(sae.load(model_path), run.buffer.dataset.read_rows(run.buffer.eval_indices))
    return {"cpu_seconds": cpu_seconds} | {name: metrics[name] for name in VALIDATION_METRICS}


@torch.no_grad()
def save_for_raw_activations(training_model: Any, normalizer: Normalizer, model_path: Path) -> None:
    """Save SAELens' inference model with the normalization `(x - centre) * scale` folded into its weights."""
    import sae_lens

    training_model.save_inference_model(model_path)
    model = sae_lens.SAE.load_from_disk(model_path)
    # The loaded tensors may map the file that is about to be overwritten.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    model.W_enc.mul_(normalizer.scale[:, None])
    model.W_dec.div_(normalizer.scale)
    model.b_dec.div_(normalizer.scale).add_(normalizer.centre)
    model.save_model(model_path)
