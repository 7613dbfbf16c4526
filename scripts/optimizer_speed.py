"""Time the CPU training loop of this checkout and of a baseline checkout, and count the bytes of training state.

    python scripts/optimizer_speed.py --baseline PATH [--data CACHE] [--shapes 256x768x24576 ...]

A shape is batch x width x latents. Each run uses its checkout's default optimizer, and is timed from its log records,
without the first quarter of the steps. A run that compiles a kernel is repeated: some are first used in mid-run.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch

from sae.kernels.cpu.quantized_weights import get_cached_copy
from sae.models import L1
from sae.training.optimizer import OptimizerConfig
from sae.training.step import FusedStep

CHECKOUT = Path(__file__).resolve().parents[1]
DEFAULT_SHAPES = ["256x768x24576", "4096x768x6144", "1024x256x2048", "256x64x512", "32x768x6144"]
MULTIPLY_ADDS_PER_RUN = 4e11
STEP_COUNT_LIMITS = (24, 600)

# This runs in both checkouts, so it uses only the public API.
TRAINING_PROGRAM = """
import json, sys, torch, sae
from numba.core.event import install_recorder
data, width, settings = json.loads(sys.argv[1])
activations = None if data is None else sae.open_activations(data)[:32768]
if activations is None or activations.shape[1] != width:
    torch.manual_seed(0)
    rates = torch.arange(1, 2049) ** -0.5
    codes = torch.rand(16384, 2048) < min(30, width / 8) * rates / rates.sum()
    activations = codes.float() @ torch.randn(2048, width) + 0.1 * torch.randn(16384, width)
while True:
    with install_recorder("numba:compile") as compilations:
        run = sae.train(activations, **settings, eval_rows=256, device="cpu", quiet=True, report=False)
    if not compilations.buffer:
        break
records = [record for record in run.history if record["event"] == "train"]
first, last = records[len(records) // 4], records[-1]
seconds = last["samples"] / last["samples_per_second"] - first["samples"] / first["samples_per_second"]
print(1e3 * seconds / (last["step"] - first["step"]))
"""


def measure_step_ms(checkout: Path, data: Path | None, arch: str, shape: str) -> float:
    """Return the mean time of a step of the training loop in `checkout`."""
    batch_size, width, latent_count = map(int, shape.split("x"))
    step_count = round(MULTIPLY_ADDS_PER_RUN / (batch_size * width * latent_count))
    step_count = min(max(step_count, STEP_COUNT_LIMITS[0]), STEP_COUNT_LIMITS[1])
    # The learning rate is explicit, because the default for such a short run is not that of a real one.
    settings = {"arch": arch, "batch": batch_size, "latents": latent_count, "lr": 0.05 / width**0.5}
    settings["samples"] = step_count * batch_size
    argument = json.dumps([data and str(data.resolve()), width, settings])
    # `python -c` imports the package from the working directory.
    return float(subprocess.check_output([sys.executable, "-c", TRAINING_PROGRAM, argument], cwd=checkout))


def count_state_bytes(optimizer: str, width: int = 768, latent_count: int = 2048) -> float:
    """Return the bytes of weights, optimizer state and cached copies per latent and dimension."""
    model = L1(width, latent_count)
    for weight in (model.w_enc, model.w_dec):
        torch.nn.init.normal_(weight, std=width**-0.5)
    torch.nn.init.constant_(model.b_enc, -2)
    step = FusedStep(model, optimizer_config=OptimizerConfig(optimizer))
    for _ in range(2):
        step(torch.randn(256, width), 1e-3)
    tensors = [*model.parameters(), *step.optimizer.state_dict().values()]
    for state in step.optimizer.states.values():
        if cached_copy := get_cached_copy(state.weight):
            tensors.extend(vars(cached_copy).values())
    return sum(tensor.nbytes for tensor in tensors) / (width * latent_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, required=True, help="A checkout of another release.")
    parser.add_argument("--data", type=Path, help="Activations for the shapes of their width. Default: synthetic.")
    parser.add_argument("--shapes", nargs="+", default=DEFAULT_SHAPES)
    parser.add_argument("--arch", nargs="+", default=["l1"])
    arguments = parser.parse_args()

    print(f"{torch.get_num_threads()} threads")
    for optimizer in ("adam", "rowwise"):
        print(f"{optimizer}: {count_state_bytes(optimizer):.2f} bytes of state per latent and dimension")
    print(
        "| Architecture | Batch x width x latents | Baseline, ms | This checkout, ms | Speedup |\n" + "|---" * 5 + "|"
    )
    for arch in arguments.arch:
        for shape in arguments.shapes:
            baseline_ms = measure_step_ms(arguments.baseline, arguments.data, arch, shape)
            current_ms = measure_step_ms(CHECKOUT, arguments.data, arch, shape)
            print(f"| {arch} | {shape} | {baseline_ms:.2f} | {current_ms:.2f} | {baseline_ms / current_ms:.2f} |")


if __name__ == "__main__":
    main()
