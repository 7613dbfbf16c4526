"""Feature recovery on SynthSAEBench-16k, with SAELens' generator and evaluator. Needs `pip install '.[peers]'`.

    python scripts/synthsaebench.py generate DATA --version 1
    sae train configs/recovery.toml --data DATA/activations.npy --latents 16384 --l0 35 --samples N --out RUN
    python scripts/synthsaebench.py score DATA RUN

`generate` writes the synthetic model to DATA/model and its samples to DATA/activations.npy, the only file that training
reads. `score` prints SAELens' metrics on new samples. Version 1 is the released benchmark, on which the published
scores were measured. Version 2 is the paper's, in which a child's magnitude scales with its parent's.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import sae_lens
import torch
from sae_lens import synthetic
from torch import Tensor
from torch.nn.functional import normalize

import sae

SEED_OFFSET = 1_000_003
"""Keeps the synthetic model's random numbers apart from those that initialize an SAE of the same seed."""
FEATURES_PER_ROOT = 128
ORTHOGONALIZATION_STEPS = 100
ORTHOGONALIZATION_LR = 3e-4
BATCH_SIZE = 64


def orthogonalize_directions(directions: Tensor) -> Tensor:
    """Return what SAELens' `orthogonalize_embeddings` returns, up to rounding, for `directions`, [features, width].

    It minimizes the same loss with the same optimizer, but evaluates the sum of squared dot products through
    `|G G^T|^2 = |G^T G|^2`, which costs `features / width` times less. With `s_i = |g_i|^2` and `n` features:

        loss         = |G^T G|^2 - sum_i s_i^2 + n sum_i (s_i - 1)^2
        d loss / d g = 4 g G^T G - 4 s g + 4 n (s - 1) g
    """
    directions = normalize(directions.detach(), dim=1)
    optimizer = torch.optim.Adam([directions], lr=ORTHOGONALIZATION_LR, fused=True)
    for _ in range(ORTHOGONALIZATION_STEPS):
        squared_norms = directions.square().sum(dim=1, keepdim=True)
        radial_factors = len(directions) * (squared_norms - 1) - squared_norms
        directions.grad = 4 * (directions @ (directions.T @ directions) + radial_factors * directions)
        optimizer.step()
    return normalize(directions, dim=1)


def build_synthetic_model(args: argparse.Namespace) -> synthetic.SyntheticModel:
    config = synthetic.SyntheticModelConfig(
        num_features=args.features,
        hidden_dim=args.width,
        firing_probability=synthetic.ZipfianFiringProbabilityConfig(exponent=0.5, max_prob=0.4, min_prob=5e-4),
        hierarchy=synthetic.HierarchyConfig(
            total_root_nodes=args.features // FEATURES_PER_ROOT,
            branching_factor=4,
            max_depth=3,
            mutually_exclusive_portion=1.0,
            compensate_probabilities=True,
            scale_children_by_parent=args.version == 2,
        ),
        orthogonalization=None,
        correlation=synthetic.LowRankCorrelationConfig(rank=25, correlation_scale=0.1),
        mean_firing_magnitudes=synthetic.LinearMagnitudeConfig(start=5.0, end=4.0),
        std_firing_magnitudes=synthetic.FoldedNormalMagnitudeConfig(mean=0.5, std=0.5),
        bias=0.5,
        seed=SEED_OFFSET + args.seed,
    )
    model = synthetic.SyntheticModel(config, device=args.device)
    directions = model.feature_dict.feature_vectors
    directions.data = orthogonalize_directions(directions)
    return model


def generate_data(args: argparse.Namespace) -> None:
    model = build_synthetic_model(args)
    args.data.mkdir(parents=True)
    model.save(args.data / "model")
    write_samples(model, args)


@torch.no_grad()
def write_samples(model: synthetic.SyntheticModel, args: argparse.Namespace) -> None:
    torch.manual_seed(2 * SEED_OFFSET + args.seed)
    activations = np.lib.format.open_memmap(args.data / "activations.npy", "w+", np.float16, (args.rows, args.width))
    for start in range(0, args.rows, BATCH_SIZE):
        batch = activations[start : start + BATCH_SIZE]
        feature_activations = model.activation_generator.sample(len(batch))
        batch[:] = model.feature_dict(feature_activations.to_sparse()).half().cpu().numpy()
    activations.flush()


@torch.no_grad()
def score_sae(args: argparse.Namespace) -> None:
    model = synthetic.SyntheticModel.load_from_disk(args.data / "model", device=args.device)
    trained_sae = sae.load(args.sae).to(args.device)
    # The evaluator reads only `W_dec`, `encode` and `decode`.
    adapter = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(trained_sae.width, trained_sae.latents))
    adapter.W_dec.data = trained_sae.directions
    adapter.encode = trained_sae.encode
    adapter.decode = lambda z: torch.sparse.addmm(trained_sae.b_dec, z.to_sparse(), trained_sae.w_dec)

    torch.manual_seed(3 * SEED_OFFSET)
    generator = model.activation_generator
    result = synthetic.eval_sae_on_synthetic_data(adapter, model.feature_dict, generator, args.rows, BATCH_SIZE)
    metrics = {
        "mcc": result.mcc,
        "f1": result.classification.f1_score,
        "precision": result.classification.precision,
        "recall": result.classification.recall,
        "l0": result.sae_l0,
        "true_l0": result.true_l0,
        "explained_variance": result.explained_variance,
        "dead_latents": result.dead_latents,
    }
    print(json.dumps({name: round(value, 4) for name, value in metrics.items()}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    commands = parser.add_subparsers(required=True)

    generate = commands.add_parser("generate", help="Create a synthetic model, and store samples of it.")
    generate.add_argument("data", type=Path, help="A new directory.")
    generate.add_argument("--version", type=int, choices=(1, 2), default=1)
    generate.add_argument("--seed", type=int, default=0)
    generate.add_argument("--features", type=int, default=16384)
    generate.add_argument("--width", type=int, default=768)
    generate.add_argument("--rows", type=int, default=2**20, help="The number of samples to store.")
    generate.set_defaults(command=generate_data)

    score = commands.add_parser("score", help="Evaluate an SAE on new samples.")
    score.add_argument("data", type=Path, help="The directory that generate wrote.")
    score.add_argument("sae", type=Path)
    score.add_argument("--rows", type=int, default=1_000_000, help="The number of samples. The benchmark uses 10^6.")
    score.set_defaults(command=score_sae)

    args = parser.parse_args()
    args.command(args)


if __name__ == "__main__":
    main()
