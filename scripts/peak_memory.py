"""Measure the peak resident memory of `sae train` and `sae eval` on a cache and on one ten times larger. Linux only.

    python scripts/peak_memory.py

A child process's peak starts from its parent's, so the parent imports no torch and runs all work in child processes.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

BASE_ROW_COUNT = 200_000
WIDTH = 768
LATENT_COUNT = 1024
ROWS_PER_BATCH = 10_000
BYTES_PER_ELEMENT = 2
"""A cache stores bfloat16."""


def write_cache(cache_directory: Path, row_count: int) -> None:
    """Write a cache that repeats one batch of synthetic activations."""
    import torch

    from sae.data.cache import CacheWriter
    from sae.data.synthetic.planted import generate_sparse_dataset
    from sae.origin import SiteOrigin

    activations, _ = generate_sparse_dataset(ROWS_PER_BATCH, WIDTH, LATENT_COUNT, active_count=40)
    zeros = torch.zeros(ROWS_PER_BATCH)
    writer = CacheWriter(cache_directory)
    for _ in range(row_count // ROWS_PER_BATCH):
        writer.add_batch({"activations": activations, "token_ids": zeros, "positions": zeros})
    writer.finalize(SiteOrigin())


def measure_peak_mib(*arguments: object) -> int:
    """Run Python with `arguments`, and return its peak resident memory."""
    command = [sys.executable, *map(str, arguments)]
    discard_stdout = (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)
    process_id = os.posix_spawn(sys.executable, command, os.environ, file_actions=[discard_stdout])
    _, wait_status, usage = os.wait4(process_id, 0)
    if wait_status:
        sys.exit(f"{' '.join(command)} failed with exit code {os.waitstatus_to_exitcode(wait_status)}.")
    return usage.ru_maxrss // 1024


def print_peak_memory(row_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        cache_directory = Path(directory, "cache")
        run_directory = Path(directory, "run")
        measure_peak_mib(__file__, cache_directory, row_count)
        train_flags = ["--data", cache_directory, "--latents", LATENT_COUNT, "--quiet", "--out", run_directory]
        train_mib = measure_peak_mib("-m", "sae", "train", *train_flags)
        eval_mib = measure_peak_mib("-m", "sae", "eval", run_directory, "--data", cache_directory)
    cache_mib = row_count * WIDTH * BYTES_PER_ELEMENT // 2**20
    print(f"{row_count:,} rows ({cache_mib:,} MiB): train {train_mib} MiB, eval {eval_mib} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache", nargs="?", type=Path, help="Only write a synthetic cache to this directory.")
    parser.add_argument("rows", nargs="?", type=int, default=BASE_ROW_COUNT, help="The row count of that cache.")
    args = parser.parse_args()

    if args.cache is not None:
        write_cache(args.cache, args.rows)
        return
    print_peak_memory(BASE_ROW_COUNT)
    print_peak_memory(10 * BASE_ROW_COUNT)


if __name__ == "__main__":
    main()
