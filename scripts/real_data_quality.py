"""Compare the default training with plain PyTorch TopK and L1 SAEs on real activations, one JSON line per comparison.

    sae cache --model openai-community/gpt2 --site 10 --text FILE --tokens 81920 --keep-special --out CACHE
    python scripts/real_data_quality.py CACHE... --latents 1024 --l0 32 --samples 150000

Each cache must include position 0. Every tenth sequence is held out, and all figures are measured on its ordinary rows:
those after position 0 whose norm is not that of an attention sink. The plain SAEs see only ordinary rows, and the best
of their learning rates is reported. `sae.train` runs once on the ordinary rows and once on all rows.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import sae

HELD_OUT_PERIOD = 10
SINK_NORM_RATIO = 10
PLAIN_BATCH_SIZE = 256
PLAIN_DECAY_FRACTION = 0.2
PLAIN_CONTROLLER_GAIN = 0.03


class PlainSAE(nn.Module):
    """The published recipe: centred and scaled data, a unit-norm decoder, and its transpose as the initial encoder."""

    def __init__(self, rows: Tensor, latent_count: int, k: int | None) -> None:
        super().__init__()
        self.k = k
        self.mean = rows.mean(dim=0)
        self.std = (rows - self.mean).square().mean().sqrt()
        directions = nn.functional.normalize(torch.randn(latent_count, rows.shape[1]), dim=1)
        self.w_enc = nn.Parameter(directions.clone())
        self.w_dec = nn.Parameter(directions)
        self.b_enc = nn.Parameter(torch.zeros(latent_count))
        self.b_dec = nn.Parameter(torch.zeros(rows.shape[1]))

    def encode(self, rows: Tensor) -> Tensor:
        z = nn.functional.linear((rows - self.mean) / self.std - self.b_dec, self.w_enc, self.b_enc).relu()
        if self.k is None:
            return z
        values, indices = z.topk(self.k, sorted=False)
        return torch.zeros_like(z).scatter(1, indices, values)

    def decode(self, z: Tensor) -> Tensor:
        return (z @ self.w_dec + self.b_dec) * self.std + self.mean


def train_plain_sae(rows: Tensor, arch: str, lr: float, arguments: argparse.Namespace) -> PlainSAE:
    """Train with Adam. The L1 coefficient is adjusted after each step, so that the run ends at the same L0."""
    torch.manual_seed(arguments.seed)
    model = PlainSAE(rows, arguments.latents, arguments.l0 if arch == "topk" else None)
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    step_count = arguments.samples // PLAIN_BATCH_SIZE
    epoch_count = math.ceil(arguments.samples / len(rows))
    order = torch.cat([torch.randperm(len(rows)) for _ in range(epoch_count)])
    coefficient = 1.0 if arch == "l1" else 0.0
    for step, indices in enumerate(order.split(PLAIN_BATCH_SIZE)[:step_count]):
        optimizer.param_groups[0]["lr"] = lr * min(1, (step_count - step) / (PLAIN_DECAY_FRACTION * step_count))
        batch = rows[indices]
        z = model.encode(batch)
        squared_error = ((model.decode(z) - batch) / model.std).square().sum()
        optimizer.zero_grad()
        ((squared_error + coefficient * z.sum()) / len(batch)).backward()
        with torch.no_grad():
            model.w_dec.grad -= torch.linalg.vecdot(model.w_dec.grad, model.w_dec)[:, None] * model.w_dec
            optimizer.step()
            model.w_dec /= model.w_dec.norm(dim=1, keepdim=True)
        l0_ratio = max(1, int(z.count_nonzero())) / (arguments.l0 * len(batch))
        coefficient *= min(2, max(0.5, l0_ratio)) ** PLAIN_CONTROLLER_GAIN
    return model


@torch.no_grad()
def score_sae(model: PlainSAE | sae.SAE, rows: Tensor) -> dict[str, float]:
    """Return the raw explained variance and the L0, computed without the package's evaluation."""
    z = model.encode(rows)
    unexplained = (model.decode(z) - rows).square().sum() / (rows - rows.mean(dim=0)).square().sum()
    return {"explained_variance": round(1 - unexplained.item(), 4), "l0": round(int(z.count_nonzero()) / len(rows), 1)}


def compare_on_cache(cache: Path, arch: str, arguments: argparse.Namespace) -> dict[str, object]:
    dataset = sae.open_activations(cache)
    rows = dataset[:].float()
    _, positions = dataset.tokens.read_tokens(np.arange(len(rows)))
    first_mask = torch.from_numpy(positions == 0)
    norms = rows.norm(dim=1)
    ordinary_mask = ~first_mask & (norms < SINK_NORM_RATIO * norms.median())
    held_out_mask = first_mask.cumsum(dim=0) % HELD_OUT_PERIOD == 0
    held_out_rows = rows[ordinary_mask & held_out_mask]
    ordinary_rows = rows[ordinary_mask & ~held_out_mask]

    result: dict[str, object] = {"cache": cache.name, "arch": arch}
    settings = {name: getattr(arguments, name) for name in ("latents", "l0", "samples", "seed")}
    for name, training_rows in (("ours", ordinary_rows), ("ours_with_position_0", rows[~held_out_mask])):
        run = sae.train(training_rows, arch=arch, eval_rows=256, device="cpu", quiet=True, **settings)
        result[name] = score_sae(run.sae, held_out_rows)
    plain_scores = [
        score_sae(train_plain_sae(ordinary_rows, arch, lr, arguments), held_out_rows) | {"lr": lr}
        for lr in arguments.plain_lr
    ]
    return result | {"plain": max(plain_scores, key=lambda score: score["explained_variance"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("caches", type=Path, nargs="+")
    parser.add_argument("--arch", choices=["topk", "l1"], nargs="+", default=["topk", "l1"])
    parser.add_argument("--latents", type=int, default=1024)
    parser.add_argument("--l0", type=int, default=32)
    parser.add_argument("--samples", type=int, default=150_000)
    parser.add_argument("--plain-lr", type=float, nargs="+", default=[1e-3, 3e-3])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    for cache in arguments.caches:
        for arch in arguments.arch:
            print(json.dumps(compare_on_cache(cache, arch, arguments)), flush=True)


if __name__ == "__main__":
    main()
