"""Check every GPU kernel, then print every GPU timing beside the other frameworks. Needs `pip install '.[dev,peers]'`.

    python scripts/gpu_benchmark.py
    python scripts/gpu_benchmark.py training inference

Each section runs in its own process. A section that fails or exceeds its time limit is reported, and the others still
run. The limits add up to less than eight minutes. The exit status is 0 only if every section finished.
"""

import argparse
import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
from peers import BASELINE_BUILDERS, BaselineConfig
from torch import Tensor

import sae
from sae.data.synthetic.planted import generate_sparse_dataset
from sae.runs.benchmark import measure_median_ms

TIME_LIMITS = {"kernels": 130, "training": 200, "inference": 50, "million": 90}
"""Seconds, by section."""
L0 = 32
TRAINING_CASES = [
    # architecture, batch, width, latents, steps, baseline
    ("l1", 4096, 768, 24_576, 4000, "saelens"),
    ("topk", 4096, 768, 24_576, 4000, "sparsify-signum"),
    ("l1", 4096, 2304, 65_536, 1000, "saelens"),
    ("batchtopk", 4096, 768, 24_576, 4000, "saelens"),
]
STEPS_PER_TIMING = 10
"""Several calls per timing let the host run ahead of the device, as it does in a real run."""


def check_kernels(_: argparse.Namespace) -> None:
    """Compare each kernel with the reference on odd shapes, and graph replays with eager steps."""
    tests = Path(__file__).parents[1] / "tests/gpu"
    command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "12", "--dist", "load"]
    subprocess.run([*command, "--tb=short", tests, "--ignore", tests / "test_compiling.py"], check=True)


def time_training(args: argparse.Namespace) -> None:
    """Time our whole loop, with loading, logging and resampling, and the baseline's step on a resident batch."""
    for arch, batch_size, width, latent_count, step_count, baseline_name in TRAINING_CASES:
        batch_size, width, latent_count, step_count = shrink(args, batch_size, width, latent_count, step_count)
        sizes = {"batch": batch_size, "width": width, "latents": latent_count}
        result = sae.bench(arch=arch, l0=L0, steps=step_count, device=args.device, **sizes)
        baseline_config = BaselineConfig(
            arch=arch,
            width=width,
            latent_count=latent_count,
            l0=L0,
            batch_size=batch_size,
            step_count=step_count,
            device=args.device,
            lr=1e-4,
            coefficient=1.0,
        )
        train_step = BASELINE_BUILDERS[baseline_name](baseline_config).train_step
        baseline_ms = time_calls(partial(train_step, torch.randn(batch_size, width, device=args.device)), args.device)
        torch.set_float32_matmul_precision("highest")  # sparsify lowers it
        speedup = baseline_ms / result["training_step_ms"]
        print(json.dumps(result | {"baseline": baseline_name, "baseline_ms": baseline_ms, "speedup": speedup}))


@torch.no_grad()
def time_inference(args: argparse.Namespace) -> None:
    """Time `model(x)` beside the same SAE in dense bfloat16 PyTorch."""
    width, latent_count = shrink(args, 768, 24_576)
    activations, _ = generate_sparse_dataset(8192, width, latent_count, L0)
    for arch in ("l1", "topk"):
        settings = {"arch": arch, "latents": latent_count, "l0": L0, "samples": 8192, "device": args.device}
        model = sae.train(activations, quiet=True, **settings).sae.to(args.device)
        weights = [tensor.bfloat16() for tensor in (model.w_enc, model.b_enc, model.w_dec, model.b_dec, model.centre)]
        for dtype in (torch.float32, torch.bfloat16):
            for row_count in (1, 128, 4096):
                x = activations[:row_count].to(args.device, dtype)
                sae_ms = time_calls(partial(model.to(dtype), x), args.device)
                dense_ms = time_calls(partial(run_dense_sae, arch, x.bfloat16(), *weights), args.device)
                case = {"arch": arch, "dtype": str(dtype), "rows": row_count}
                print(json.dumps(case | {"ms": sae_ms, "dense_bfloat16_ms": dense_ms, "speedup": dense_ms / sae_ms}))


def train_million_latents(args: argparse.Namespace) -> None:
    """Train 2^20 latents of width 2,304 for a few steps, and print the peak memory."""
    batch_size, width, latent_count = shrink(args, 4096, 2304, 2**20)
    activations, _ = generate_sparse_dataset(8 * batch_size, width, 4096, L0)
    settings = {"latents": latent_count, "l0": L0, "batch": batch_size, "samples": 50 * batch_size}
    run = sae.train(activations, arch="batchtopk", eval_rows=batch_size, device=args.device, quiet=True, **settings)
    last_record = [record for record in run.history if record["event"] == "train"][-1]
    peak_gib = torch.cuda.max_memory_allocated() / 2**30 if args.device.startswith("cuda") else None
    print(
        json.dumps(settings | {"step_ms": 1e3 * batch_size / last_record["samples_per_second"], "peak_gib": peak_gib})
    )


def run_dense_sae(
    arch: str, x: Tensor, w_enc: Tensor, b_enc: Tensor, w_dec: Tensor, b_dec: Tensor, centre: Tensor
) -> Tensor:
    z = torch.nn.functional.linear(x - centre, w_enc, b_enc).relu_()
    if arch == "topk":
        values, indices = z.topk(L0, sorted=False)
        z = torch.zeros_like(z).scatter_(1, indices, values)
    return torch.addmm(b_dec, z, w_dec)


def time_calls(function: partial, device: str) -> float:
    """Return the median milliseconds per call. The median discards the first timing, which includes compilation."""

    def call_repeatedly() -> None:
        for _ in range(STEPS_PER_TIMING):
            function()

    return measure_median_ms(call_repeatedly, torch.device(device)) / STEPS_PER_TIMING


def shrink(args: argparse.Namespace, *sizes: int) -> list[int]:
    return [size // args.divide_sizes for size in sizes]


SECTIONS = {
    "kernels": check_kernels,
    "training": time_training,
    "inference": time_inference,
    "million": train_million_latents,
}


def run_in_subprocess(section: str, args: argparse.Namespace) -> bool:
    """Run one section within its time limit, and return whether it finished."""
    options = ["--in-process", "--device", args.device, "--divide-sizes", str(args.divide_sizes)]
    start_time = time.perf_counter()
    try:
        subprocess.run([sys.executable, "-u", __file__, section, *options], timeout=TIME_LIMITS[section], check=True)
        outcome = "finished"
    except subprocess.SubprocessError as error:
        outcome = type(error).__name__
    print(json.dumps({"section": section, "outcome": outcome, "seconds": time.perf_counter() - start_time}), flush=True)
    return outcome == "finished"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=f"Default: {' '.join(SECTIONS)}.")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--divide-sizes", type=int, default=1, help="Divide every size by this, for a quick trial.")
    parser.add_argument("--in-process", action="store_true", help="Run in this process, without time limits.")
    args = parser.parse_args()
    if unknown_sections := set(args.sections) - SECTIONS.keys():
        parser.error(f"Unknown section {min(unknown_sections)!r}. The sections are: {', '.join(SECTIONS)}.")

    if args.in_process:
        for section in args.sections:
            SECTIONS[section](args)
    else:
        outcomes = [run_in_subprocess(section, args) for section in args.sections]
        sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
