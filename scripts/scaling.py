"""Count the bytes that ranks exchange in a step, or predict the speedup of several GPUs from those counts.

    torchrun --nproc-per-node 2 scripts/scaling.py CACHE     # count, with 3,072 latents
    python scripts/scaling.py                                # predict

The count is the size of each collective's result. A ring sends those bytes twice for an all-reduce, and once for an
all-gather.
"""

import argparse
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor

import sae
from sae.training.absorption_penalty import AbsorptionPenalty
from sae.training.resampling import Resampler
from sae.training.trainer import Trainer

L0 = 32

# The counted runs.
ARCHITECTURES = ("l1", "topk", "batchtopk", "matryoshka", "jumprelu", "gated", "pursuit")
COUNTED_BATCH_SIZE = 512
COUNTED_STEPS = 256
PHASE_METHODS = {
    "step": (Trainer, "train_step"),
    "absorption penalty": (AbsorptionPenalty, "apply_gradient"),
    "resampling": (Resampler, "resample"),
}

# The assumptions of the prediction. This script measures none of them.
PREDICTED_BATCH_SIZE = 4096
PREDICTED_SHAPES = ((768, 24_576), (4096, 262_144), (4096, 4_194_304))
"""Width and latent count."""
FLOPS = 600e12
MEMORY_BYTES_PER_SECOND = 3e12
LINK_BYTES_PER_SECOND = {8: 300e9, 64: 100e9}
"""By GPU count, as is the latency."""
COLLECTIVE_LATENCY_SECONDS = {8: 30e-6, 64: 100e-6}
COLLECTIVES_PER_STEP = 5
HOST_SECONDS_PER_STEP = 2e-3
PARENT_FRACTION = 0.2
"""The fraction of latents whose decoder rows the absorption penalty exchanges."""


def count_exchanged_bytes(data: object, **settings: object) -> Counter[str]:
    """Train with the `settings` of `sae.train`, and return the bytes exchanged in each phase of `PHASE_METHODS`."""
    byte_counts: Counter[str] = Counter()
    phase_stack = ["other"]
    all_reduce = dist.all_reduce
    all_gather = dist.all_gather

    def count_all_reduce(tensor: Tensor) -> None:
        byte_counts[phase_stack[-1]] += tensor.nbytes
        all_reduce(tensor)

    def count_all_gather(outputs: list[Tensor], tensor: Tensor) -> None:
        byte_counts[phase_stack[-1]] += tensor.nbytes * len(outputs)
        all_gather(outputs, tensor)

    def track_phase(phase: str, owner: type, name: str) -> None:
        method = getattr(owner, name)

        def call_in_phase(*args: object, **kwargs: object) -> object:
            phase_stack.append(phase)
            result = method(*args, **kwargs)
            phase_stack.pop()
            return result

        patches.enter_context(patch.object(owner, name, call_in_phase))

    with ExitStack() as patches:
        patches.enter_context(patch.multiple(dist, all_reduce=count_all_reduce, all_gather=count_all_gather))
        for phase, (owner, name) in PHASE_METHODS.items():
            track_phase(phase, owner, name)
        sae.train(data, **settings, device="cpu", distributed=True, quiet=True)
    return byte_counts


def print_exchanged_bytes(cache: str) -> None:
    """Print the megabytes per step of every architecture. Each rank calls this."""
    dist.init_process_group("gloo")
    settings = {"latents": 3072, "l0": L0, "batch": COUNTED_BATCH_SIZE, "eval_rows": 512}
    for arch in ARCHITECTURES:
        byte_counts = count_exchanged_bytes(cache, arch=arch, samples=COUNTED_BATCH_SIZE * COUNTED_STEPS, **settings)
        if dist.get_rank() == 0:
            cells = [f"{phase} {byte_counts[phase] / COUNTED_STEPS / 1e6:.2f} MB" for phase in PHASE_METHODS]
            print(f"{arch}: {', '.join(cells)}")
    dist.destroy_process_group()


def print_predicted_speedup(width: int, latent_count: int) -> None:
    matmul_seconds = 2 * PREDICTED_BATCH_SIZE * width * latent_count / FLOPS
    # The update moves 24 bytes per weight of both matrices. Each bfloat16 pre-activation is written and read once.
    memory_bytes = (48 * width + 4 * PREDICTED_BATCH_SIZE) * latent_count
    single_gpu_seconds = matmul_seconds + memory_bytes / MEMORY_BYTES_PER_SECOND
    reduced_bytes = 4 * PREDICTED_BATCH_SIZE * (width + L0)
    gathered_bytes = 12 * PREDICTED_BATCH_SIZE * L0
    penalty_bytes = PARENT_FRACTION * latent_count * width  # 4 bytes per weight, every fourth step

    line = f"{width} x {latent_count}: {single_gpu_seconds * 1e3:.1f} ms on one GPU"
    line += f", {(reduced_bytes + gathered_bytes) / 1e6:.0f} MB + {penalty_bytes / 1e6:.0f} MB"
    for gpu_count, bandwidth in LINK_BYTES_PER_SECOND.items():
        latency_seconds = COLLECTIVES_PER_STEP * COLLECTIVE_LATENCY_SECONDS[gpu_count]
        transfer_seconds = (2 * reduced_bytes + gathered_bytes) / bandwidth
        step_seconds = single_gpu_seconds / gpu_count + HOST_SECONDS_PER_STEP + latency_seconds + transfer_seconds
        speedup = single_gpu_seconds / (step_seconds + penalty_bytes / bandwidth)
        speedup_without_penalty = single_gpu_seconds / step_seconds
        line += f"; {gpu_count} GPUs {speedup:.1f}x, without the absorption penalty {speedup_without_penalty:.1f}x"
    print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache", nargs="?")
    args = parser.parse_args()

    if args.cache is not None:
        print_exchanged_bytes(args.cache)
        return
    for width, latent_count in PREDICTED_SHAPES:
        print_predicted_speedup(width, latent_count)


if __name__ == "__main__":
    main()
