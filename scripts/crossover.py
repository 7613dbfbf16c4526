"""Time the sparse and the dense code path at several densities, to choose each backend's `MAX_SPARSE_DENSITY`.

python scripts/crossover.py [DEVICE]
"""

import argparse
from unittest.mock import patch

import torch
from torch import Tensor

from sae.codes import Codes
from sae.kernels.backend import TrainingBackend
from sae.kernels.cpu import threshold_selection
from sae.models import L1
from sae.runs.benchmark import measure_median_ms
from sae.training.initialization import initialize_latents
from sae.training.step import FusedStep

SHAPES = {
    "cpu": [(1024, 64, 1024), (1024, 768, 6144), (512, 2048, 8192)],
    "cuda": [(4096, 768, 3072), (4096, 768, 24576), (4096, 2048, 65536)],
}
"""The batch size, width and latent count of each measurement, by device."""
DENSITIES = {
    "cpu": [0.01, 0.05, 0.1, 0.2, 0.3, 0.5],
    "cuda": [0.005, 0.01, 0.02, 0.04, 0.08, 0.16],
}
NEGLIGIBLE_LR = 1e-9
"""Keeps the density constant over the timed steps."""


class FixedPathBackend:
    """Delegates to `backend`, but always chooses the same code path."""

    def __init__(self, backend: TrainingBackend, use_dense: bool) -> None:
        self.backend = backend
        self.use_dense = use_dense

    def prefers_dense(self, codes: Codes, width: int) -> bool:
        return self.use_dense

    def __getattr__(self, name: str) -> object:
        return getattr(self.backend, name)


def measure_step_ms(x: Tensor, latent_count: int, density: float, use_dense: bool) -> float:
    """Return the time of a step on `x`, [batch, width], of an L1 SAE whose latents fire at the rate `density`."""
    width = x.shape[1]
    model = L1(width, latent_count).to(x.device)
    directions = torch.randn(latent_count, width, device=x.device)
    initialize_latents(model, slice(None), directions, directions, 1.0, x, density)
    step = FusedStep(model)
    step.backend = FixedPathBackend(step.backend, use_dense)
    # Selection on the CPU compares the density with the same constant.
    with patch.object(threshold_selection, "MAX_SPARSE_DENSITY", 0.0 if use_dense else 1.0):
        return measure_median_ms(lambda: step.update_weights(x, NEGLIGIBLE_LR, 1.0), x.device, repeats=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", nargs="?", default="cpu", choices=SHAPES)
    args = parser.parse_args()

    print("batch width latents density sparse_ms dense_ms")
    for batch_size, width, latent_count in SHAPES[args.device]:
        x = torch.randn(batch_size, width, device=args.device)
        for density in DENSITIES[args.device]:
            sparse_ms = measure_step_ms(x, latent_count, density, use_dense=False)
            dense_ms = measure_step_ms(x, latent_count, density, use_dense=True)
            print(f"{batch_size} {width} {latent_count} {density} {sparse_ms:.1f} {dense_ms:.1f}", flush=True)


if __name__ == "__main__":
    main()
