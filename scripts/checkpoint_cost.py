"""Measure the cost of checkpoints and checksums in a default run that saves ten times as often as usual.

python scripts/checkpoint_cost.py CACHE
"""

import argparse
import tempfile
import time

from call_timer import CallTimer

import sae
from sae.data.cache_dataset import CacheDataset
from sae.formats import native
from sae.runs import runner
from sae.runs.checkpoint_manager import DEFAULT_INTERVAL_SECONDS, CheckpointManager


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache")
    parser.add_argument("--samples", type=int, help="Default: that of `sae train`.")
    parser.add_argument("--checkpoint-every", type=float, default=DEFAULT_INTERVAL_SECONDS / 10, help="In seconds.")
    args = parser.parse_args()

    with CallTimer() as timer, tempfile.TemporaryDirectory() as output_directory:
        timer.time_calls(CheckpointManager, "save_if_due", "checkpoint scheduling and saving")
        timer.time_calls(CheckpointManager, "save", "checkpoint saving")
        timer.time_calls(CacheDataset, "_verify_rows", "row checksums, on the loader thread", time.thread_time)
        timer.time_calls(runner, "build_run_signature", "resume signature")
        timer.time_calls(native, "write_sae", "saving the SAE")
        start_time = time.perf_counter()
        run = sae.train(
            args.cache, out=output_directory, samples=args.samples, checkpoint_every=args.checkpoint_every, quiet=True
        )
        total_seconds = time.perf_counter() - start_time

    print({name: run.metrics[name] for name in ("explained_variance", "l0", "dead_fraction")})
    for label, seconds in timer.seconds.items():
        call_count = timer.call_counts[label]
        print(f"{label}: {call_count} calls, {seconds:.2f} s, {seconds / total_seconds:.2%} of {total_seconds:.0f} s")


if __name__ == "__main__":
    main()
