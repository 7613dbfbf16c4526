"""Measure the cost of examples, the report and logging. Needs `pip install '.[dashboards]'`; wandb stays offline.

python scripts/dashboard_cost.py CACHE OUT
"""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from call_timer import CallTimer

import sae
from sae.analysis.example_index import CHUNK_ROWS
from sae.runs import runner, training_loop
from sae.runs.training_job import TrainingJob
from sae.training.step import FusedStep

EXAMPLE_ROW_COUNT = 10**6
LOGGING_CALLS = {
    "writing records": (TrainingJob, "log"),
    "step metrics": (FusedStep, "compute_metrics"),
    "snapshot metrics": (training_loop, "compute_snapshot_metrics"),
}


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return round(time.perf_counter() - start_time, 1)


def print_logging_cost(name: str, data: object, **settings: object) -> None:
    """Train with the `settings` of `sae.train`, and print the fraction of the training loop that logging takes."""
    with CallTimer() as timer:
        for label, (owner, attribute) in LOGGING_CALLS.items():
            timer.time_calls(owner, attribute, label)
        timer.time_calls(runner, "run_training_loop", "training loop")
        timer.time_calls(runner, "write_final_report", "report")
        sae.train(data, **settings, quiet=True)

    logging_seconds = sum(timer.seconds[label] for label in LOGGING_CALLS)
    print(f"{name}: logging takes {logging_seconds / timer.seconds['training loop']:.2%} of training")
    for label, seconds in timer.seconds.items():
        print(f"  {label}: {timer.call_counts[label]} calls, {seconds:.2f} s")


@torch.no_grad()
def print_report_cost(run_directory: Path, cache: str, row_count: int) -> None:
    """Print the seconds that examples and the report take on `row_count` rows, beside those of only encoding them."""
    model = sae.load(run_directory)
    dataset = sae.open_activations(cache)

    def encode_rows() -> None:
        for batch in dataset.iterate_batches(CHUNK_ROWS, np.arange(row_count)):
            model.encode_sparse(batch)

    print("one encoding pass:", measure_seconds(encode_rows))
    print("examples:", measure_seconds(lambda: sae.examples(model, cache, rows=row_count, quiet=True)))
    print("report:", measure_seconds(lambda: sae.report(run_directory, rows=row_count, quiet=True)))
    print("page, MB:", (run_directory / "report.html").stat().st_size / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache")
    parser.add_argument("out", type=Path, help="A new directory for the runs and their reports.")
    args = parser.parse_args()
    os.environ.update(WANDB_MODE="offline", WANDB_SILENT="true")

    run = sae.train(args.cache, latents=24576, samples=2**18, out=args.out / "wide", quiet=True)
    print_report_cost(run.folder, args.cache, EXAMPLE_ROW_COUNT)
    for name, data, latent_count in (("cache", args.cache, 3072), ("world", sae.World(), 512)):
        print_logging_cost(name, data, latents=latent_count, out=args.out / name, wandb="cost", tensorboard=True)


if __name__ == "__main__":
    main()
