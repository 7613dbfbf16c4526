"""Time other frameworks and `sae train` in one run on one machine. Needs `pip install '.[peers]'`.

    python scripts/compare_peers.py step CACHE --arch l1 topk --peer saelens sparsify    # time per step
    python scripts/compare_peers.py run CACHE --peer saelens plain    # complete runs, at equal held-out quality
    python scripts/compare_peers.py run CACHE --arch batchtopk --step-factors 1    # complete runs of equal length

In `run`, `sae train` gets the lowest L0 that a baseline reached, and each of `--step-factors` times `--steps` in turn,
until it matches that baseline's explained variance. `plain` is the SAE of `plain_pytorch.py`, and `pytorch` the
minimal one of `peers.py`, which is for timing steps.

For `sae train`, `seconds` covers the entire command: imports, loading, logging, resampling, evaluation and saving.
`loop_seconds` covers its training loop. For a baseline, only the training loop is timed.
"""

import argparse
import itertools
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from equal_quality import Quality, find_matching_run
from peers import BASELINE_BUILDERS, SUPPORTED_ARCHITECTURES, BaselineConfig, InferenceFunction
from plain_pytorch import PlainSAE, PlainTrainer
from torch import Tensor

import sae
from sae.dashboards.diagnostics import get_last_record
from sae.dashboards.jsonl_logger import read_metrics_log
from sae.data.device_transfer import create_device_transfer
from sae.data.normalizer import Normalizer
from sae.data.random_access_buffer import RandomAccessBuffer
from sae.runs.benchmark import measure_median_ms

DEFAULT_COEFFICIENTS = {"l1": 0.8, "jumprelu": 1.0, "gated": 1.5}
UNTIMED_STEPS = 10
"""A baseline compiles in its first steps. They are counted at the mean time of the later steps."""
EVAL_BATCH_SIZE = 4096
WARM_UP_STEPS = 32
"""An untimed run of this length compiles the kernels of `sae`."""
DEFAULT_STEP_FACTORS = [0.25, 0.5, 0.75, 1, 1.5, 2]


@dataclass(frozen=True)
class CommandRun:
    """One `sae train`, with the metrics of `run_sae_train`."""

    step_count: int
    metrics: dict[str, float]

    @property
    def quality(self) -> Quality:
        return get_quality(self.metrics)


class PlainBaseline(PlainTrainer):
    """The SAE of `plain_pytorch.py`, with the interface of `peers.Baseline`."""

    def __init__(self, config: BaselineConfig) -> None:
        model = PlainSAE(config.width, config.latent_count, config.l0 if config.arch == "topk" else None)
        super().__init__(model.to(config.device), config.lr, config.step_count, config.l0)

    def finalize(self) -> InferenceFunction:
        return self.model.run_dense


BUILDERS = BASELINE_BUILDERS | {"plain": PlainBaseline}
ARCHITECTURES = SUPPORTED_ARCHITECTURES | {"plain": ("l1", "topk")}


class BaselineRun:
    """A baseline that trains on the shuffled, normalized batches of `args.cache`."""

    def __init__(self, args: argparse.Namespace, name: str, arch: str, l0: float | None = None) -> None:
        torch.manual_seed(0)
        rng = np.random.default_rng(0)
        self.device = torch.device(args.device)
        self.buffer = RandomAccessBuffer(sae.open_activations(args.cache), eval_rows=None)
        self.normalizer = Normalizer(self.buffer.sample_rows(rng), self.buffer.name, self.device)
        self.raw_batches = self.buffer.iterate_batches(args.batch, rng, create_device_transfer(self.device, math.inf))
        config = BaselineConfig(
            arch=arch,
            width=self.buffer.dataset.width,
            latent_count=args.latents,
            l0=l0 or args.l0,
            batch_size=args.batch,
            step_count=args.steps,
            device=args.device,
            lr=args.peer_lr,
            coefficient=args.peer_coefficient or DEFAULT_COEFFICIENTS.get(arch, 0.0),
        )
        self.baseline = BUILDERS[name](config)

    def read_batches(self, batch_count: int) -> Iterator[Tensor]:
        for raw_batch in itertools.islice(self.raw_batches, batch_count):
            # Unlike calling the normalizer, this does not synchronize with a GPU.
            batch, _, _ = self.normalizer.normalize_and_clip(raw_batch)
            yield batch

    def train_on(self, batches: Iterator[Tensor] | list[Tensor]) -> None:
        for batch in batches:
            self.baseline.train_step(batch)

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        """End training, and return the metrics on the held-out rows."""
        raw_rows = torch.cat(list(self.buffer.iterate_eval_batches(EVAL_BATCH_SIZE))).to(self.normalizer.centre)
        x = (raw_rows - self.normalizer.centre) * self.normalizer.scale
        run_inference = self.baseline.finalize()
        squared_error = 0.0
        firing_counts = 0
        for batch in x.split(EVAL_BATCH_SIZE):
            codes, reconstruction = run_inference(batch)
            squared_error += (reconstruction - batch).square().sum().item()
            firing_counts += (codes > 0).sum(0)
        return {
            "explained_variance": 1 - squared_error / (x - x.mean(0)).square().sum().item(),
            "l0": firing_counts.sum().item() / len(x),
            "dead_fraction": (firing_counts == 0).float().mean().item(),
        }


def run_sae_train(args: argparse.Namespace, arch: str, l0: float, step_count: int) -> dict[str, float]:
    """Run `sae train` in a new process, and return its timings and held-out metrics."""
    settings = {
        "data": args.cache,
        "arch": arch,
        "l0": l0,
        "latents": args.latents,
        "batch": args.batch,
        "samples": step_count * args.batch,
        "device": args.device,
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "sae", "train", "--json", "--quiet", "--out", output_directory, *flags]
        start_time = time.perf_counter()
        output = subprocess.check_output(command)
        seconds = time.perf_counter() - start_time
        last_record = get_last_record(read_metrics_log(Path(output_directory)), "train")
    metrics = json.loads(output)
    return {
        "seconds": seconds,
        "loop_seconds": last_record["samples"] / last_record["samples_per_second"],
        **{name: metrics[name] for name in ("explained_variance", "l0", "dead_fraction")},
    }


def list_baselines(args: argparse.Namespace, arch: str) -> list[str]:
    return [name for name in args.peer if arch in ARCHITECTURES[name]]


def compare_steps(args: argparse.Namespace, arch: str) -> None:
    """Compare the mean time per step of an entire `sae train` with the median step of each baseline."""
    metrics = run_sae_train(args, arch, args.l0, args.steps)
    sae_ms = 1e3 * metrics["seconds"] / args.steps
    print_result(f"sae {arch}", metrics | {"ms": sae_ms})
    for name in list_baselines(args, arch):
        run = BaselineRun(args, name, arch)
        # Several steps per timing let the host run ahead of a GPU, as it does in a real run.
        steps_per_timing = 10 if run.device.type == "cuda" else 1
        batches = list(run.read_batches(steps_per_timing))
        baseline_ms = measure_median_ms(partial(run.train_on, batches), run.device, repeats=9) / steps_per_timing
        print_result(f"{name} {arch}", {"ms": baseline_ms, "speedup": baseline_ms / sae_ms})


def compare_runs(args: argparse.Namespace, arch: str) -> None:
    """Compare the time of complete runs that reach the same held-out metrics."""
    l0 = args.l0
    baseline_metrics = {}
    for name in list_baselines(args, arch):
        baseline_metrics[name] = run_baseline(args, name, arch, l0)
        print_result(f"{name} {arch}", baseline_metrics[name])
        # A baseline that takes a coefficient reaches an arbitrary L0, which becomes the target of later runs.
        if arch in DEFAULT_COEFFICIENTS:
            l0 = round(min(metrics["l0"] for metrics in baseline_metrics.values()), 1)

    @cache
    def train_once(step_count: int) -> CommandRun:
        run = CommandRun(step_count, run_sae_train(args, arch, l0, step_count))
        print_result(f"sae {arch} --l0 {l0:g}", {"steps": step_count} | run.metrics)
        return run

    run_sae_train(args, arch, l0, WARM_UP_STEPS)
    step_counts = [math.ceil(factor * args.steps) for factor in sorted(args.step_factors)]
    for name, metrics in baseline_metrics.items():
        run = find_matching_run(train_once, step_counts, get_quality(metrics))
        comparison = {
            "matches_quality": int(run.quality.matches(get_quality(metrics))),
            "steps": run.step_count,
            "speedup": metrics["seconds"] / run.metrics["seconds"],
            "loop_speedup": metrics["seconds"] / run.metrics["loop_seconds"],
        }
        print_result(f"sae / {name} {arch}", comparison)


def run_baseline(args: argparse.Namespace, name: str, arch: str, l0: float) -> dict[str, float]:
    """Train the baseline `name`, and return the time of its loop and its held-out metrics."""
    run = BaselineRun(args, name, arch, l0)
    run.train_on(run.read_batches(UNTIMED_STEPS))
    timed_steps = args.steps - UNTIMED_STEPS
    timed_ms = measure_median_ms(partial(run.train_on, run.read_batches(timed_steps)), run.device, repeats=1)
    return {"seconds": timed_ms / 1e3 * args.steps / timed_steps} | run.evaluate()


def get_quality(metrics: dict[str, float]) -> Quality:
    return Quality(metrics["explained_variance"], metrics["l0"])


def print_result(name: str, metrics: dict[str, float]) -> None:
    rounded_metrics = {key: round(value, 4) for key, value in metrics.items()}
    print(json.dumps({"name": name} | rounded_metrics), flush=True)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(required=True)
    for mode, compare, defaults in (
        ("step", compare_steps, {"latents": 12288, "batch": 2048, "steps": 512, "l0": 40}),
        ("run", compare_runs, {"latents": 3072, "batch": 512, "steps": 1024, "l0": 32}),
    ):
        subparser = subparsers.add_parser(mode, help=compare.__doc__)
        subparser.set_defaults(compare=compare)
        subparser.add_argument("cache", type=Path)
        subparser.add_argument("--arch", nargs="+", default=["l1"])
        subparser.add_argument("--peer", nargs="+", default=["saelens"], choices=BUILDERS)
        subparser.add_argument("--peer-coefficient", type=float, help=f"Default: {DEFAULT_COEFFICIENTS}.")
        if mode == "run":
            subparser.add_argument("--step-factors", type=float, nargs="+", default=DEFAULT_STEP_FACTORS)
        for name, default in (defaults | {"device": "cpu", "peer-lr": 2e-3}).items():
            subparser.add_argument(f"--{name}", type=type(default), default=default, help=f"Default: {default}.")
    return parser


def main() -> None:
    args = build_parser().parse_args()
    for arch in args.arch:
        args.compare(args, arch)


if __name__ == "__main__":
    main()
