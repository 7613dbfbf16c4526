"""Time training alone and beside one busy process, through the command and through Python with torch imported first.

python scripts/cpu_contention.py --baseline CHECKOUT

Run it on an idle machine. The variant "always spinning" is this checkout with OpenMP's default spin count set
explicitly, which disables the throttling, so its difference from "current" is the cost of monitoring alone.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
DEFAULT_SPIN_COUNT = "300000"
WARMUP_SAMPLES = 4096
PYTHON_PROGRAM = """
import sys, time
import torch
import sae

settings = {"latents": int(sys.argv[2]), "l0": 8, "batch": 256, "quiet": True}
sae.train(sys.argv[1], samples=4096, **settings)
start_time = time.perf_counter()
sae.train(sys.argv[1], samples=int(sys.argv[3]), **settings)
print(time.perf_counter() - start_time)
"""


class Variant:
    """A checkout and the OpenMP variables to run it with."""

    def __init__(self, checkout: Path, **variables: str) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
        self.checkout = checkout.resolve()
        self.environment = inherited | variables | {"PYTHONPATH": str(self.checkout)}

    def run_python(self, *arguments: object, timeout: float | None) -> str:
        """Run the interpreter and return its stdout."""
        command = [sys.executable, *map(str, arguments)]
        options = {"cwd": self.checkout, "env": self.environment, "timeout": timeout}
        return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def time_command(variant: Variant, data_path: Path, latents: int, samples: int, timeout: float | None) -> float:
    """Return the seconds that the whole command takes, including its imports."""
    with tempfile.TemporaryDirectory() as output_directory:
        flags = ["--data", data_path, "--latents", latents, "--samples", samples, "--out", output_directory]
        start_time = time.perf_counter()
        variant.run_python("-m", "sae", "train", *flags, "--l0", 8, "--batch", 256, "--quiet", timeout=timeout)
        return time.perf_counter() - start_time


def time_python(variant: Variant, data_path: Path, latents: int, samples: int, timeout: float | None) -> float:
    """Return the seconds that one call of `sae.train` takes after a warm-up call."""
    return float(variant.run_python("-c", PYTHON_PROGRAM, data_path, latents, samples, timeout=timeout))


@contextmanager
def run_busy_process() -> Iterator[None]:
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, help="A checkout of an earlier release.")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--latents", type=int, default=1024)
    parser.add_argument("--samples", type=int, default=200_000)
    parser.add_argument("--repeats", type=int, default=1, help="Alone, the fastest of this many runs is reported.")
    parser.add_argument("--timeout", type=float, default=15, help="The seconds allowed beside the busy process.")
    args = parser.parse_args()

    variants = {
        "current": Variant(REPOSITORY_ROOT),
        "always spinning": Variant(REPOSITORY_ROOT, GOMP_SPINCOUNT=DEFAULT_SPIN_COUNT),
    }
    if args.baseline:
        variants["baseline"] = Variant(args.baseline)

    with tempfile.TemporaryDirectory() as directory:
        data_path = Path(directory, "x.npy")
        np.save(data_path, np.random.default_rng(0).standard_normal((20_000, args.width), dtype=np.float32))
        for name in variants.keys() - {"always spinning"}:
            time_command(variants[name], data_path, args.latents, WARMUP_SAMPLES, timeout=None)  # Compiles the kernels.

        for interface, time_run in (("command", time_command), ("Python", time_python)):
            for name, variant in variants.items():
                run_arguments = (variant, data_path, args.latents, args.samples)
                alone_seconds = min(time_run(*run_arguments, timeout=None) for _ in range(args.repeats))
                line = f"{interface}, {name}: {alone_seconds:.2f} s alone"
                if name != "always spinning":
                    try:
                        with run_busy_process():
                            shared_seconds = time_run(*run_arguments, timeout=args.timeout)
                        line += (
                            f", {shared_seconds:.2f} s beside a busy process ({shared_seconds / alone_seconds:.2f}x)"
                        )
                    except subprocess.TimeoutExpired:
                        line += f", timed out after {args.timeout:g} s beside a busy process"
                print(line, flush=True)


if __name__ == "__main__":
    main()
