"""Train on the CPU twice: in float32, and with every rounding to bfloat16 that the GPU step makes.

python scripts/rounding_effect.py CACHE [ARCH]
"""

import argparse
from dataclasses import replace
from unittest.mock import patch

from torch import Tensor

import sae
from sae.codes import Codes
from sae.kernels import cpu
from sae.kernels.optimizer import Adam, FactoredGradient, LearningRate, Optimizer

BFLOAT16_EPSILON = 2**-7


def round_to_bfloat16(tensor: Tensor) -> Tensor:
    return tensor.bfloat16().float()


class RoundingBackend:
    """The CPU backend, with operands and results rounded wherever the GPU backend stores them in bfloat16."""

    def select_threshold(self, x: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor) -> Codes:
        # A value just below the threshold may round to one above it.
        candidate_threshold = threshold * (1 - BFLOAT16_EPSILON)
        codes = cpu.select_threshold(*map(round_to_bfloat16, (x, weight, bias)), candidate_threshold)
        values = round_to_bfloat16(codes.values)
        return codes.with_values(values).filter(values > threshold[codes.indices])

    def select_topk(self, x: Tensor, weight: Tensor, bias: Tensor, k: int) -> Codes:
        codes = cpu.select_topk(*map(round_to_bfloat16, (x, weight, bias)), k)
        return replace(codes, values=round_to_bfloat16(codes.values))

    def compute_residual(self, codes: Codes, weight: Tensor, bias: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return cpu.compute_residual(codes, round_to_bfloat16(weight), bias, target)

    def apply_factored_gradient(
        self, optimizer: Optimizer, gradient: FactoredGradient, lr: LearningRate, unit_norm: bool
    ) -> None:
        factors = [(values, round_to_bfloat16(source)) for values, source in gradient.factors]
        rounded_gradient = FactoredGradient(gradient.codes, factors, gradient.dense)
        cpu.apply_factored_gradient(optimizer, rounded_gradient, lr, unit_norm)
        if isinstance(optimizer, Adam):
            optimizer.exp_avg.copy_(optimizer.exp_avg.bfloat16())

    def __getattr__(self, name: str) -> object:
        return getattr(cpu, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache")
    parser.add_argument("arch", nargs="?", default="l1")
    parser.add_argument("--latents", type=int, default=3072)
    parser.add_argument("--l0", type=int, default=32)
    parser.add_argument("--samples", type=int, default=2**20)
    args = parser.parse_args()

    settings = {"arch": args.arch, "latents": args.latents, "l0": args.l0, "samples": args.samples}
    for precision, backend in (("float32", cpu), ("bfloat16", RoundingBackend())):
        with patch("sae.training.step.get_training_backend", return_value=backend):
            run = sae.train(args.cache, **settings, device="cpu", quiet=True)
        metrics = [f"{name} {run.metrics[name]:.4f}" for name in ("explained_variance", "l0", "dead_fraction")]
        print(args.arch, precision, *metrics)


if __name__ == "__main__":
    main()
