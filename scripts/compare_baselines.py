"""Train `--baseline` and SAELens on the same rows with the same settings, and print a Markdown table of both.

    python scripts/compare_baselines.py CACHE

The rows are projected onto their principal components, centred, and scaled to a mean squared norm of their width. Each
framework draws its own initial weights and data order from the seed. A difference of the means is within seed noise if
its 95% confidence interval, from Welch's t-test, contains zero.
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
import torch
from peers import BaselineConfig, build_saelens_baseline
from scipy import stats
from torch import Tensor

import sae

MAX_EVAL_ROWS = 32_768
PCA_ROW_COUNT = 32_768
METRIC_DIGITS = {"explained_variance": 4, "l0": 2, "dead_fraction": 3}
DEFAULT_COEFFICIENTS = {"l1": 2.0, "jumprelu": 0.5}
ARCHITECTURES = ("l1", "topk", "batchtopk", "jumprelu")


def load_rows(cache: Path, component_count: int) -> tuple[Tensor, Tensor]:
    """Return the training rows and the held-out rows, [rows, component_count]."""
    dataset = sae.open_activations(cache)
    sample = dataset.read_rows(np.linspace(0, len(dataset) - 1, PCA_ROW_COUNT).astype(np.int64)).float()
    components = torch.linalg.eigh(sample.T.cov()).eigenvectors[:, -component_count:]
    starts = range(0, len(dataset), PCA_ROW_COUNT)
    rows = torch.cat([dataset[start : start + PCA_ROW_COUNT].float() @ components for start in starts])
    rows -= rows.mean(dim=0)
    rows /= rows.square().mean().sqrt()
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    eval_row_count = min(MAX_EVAL_ROWS, len(rows) // 10)
    return rows[eval_row_count:], rows[:eval_row_count]


def get_saelens_options(config: BaselineConfig) -> dict[str, object]:
    """Return the options with which SAELens trains the recipe of `--baseline`. All others keep SAELens' defaults."""
    if config.arch == "l1":
        return {
            "l1_coefficient": config.coefficient,
            "l1_warm_up_steps": config.warmup_steps,
            "apply_b_dec_to_input": False,
        }
    if config.arch == "jumprelu":
        return {
            "l0_coefficient": config.coefficient,
            "l0_warm_up_steps": config.warmup_steps,
            "jumprelu_bandwidth": 1.0,
            "jumprelu_init_threshold": 1.0,
            "decoder_init_norm": 0.5,
        }
    return {"k": config.l0}


def train_saelens(rows: Tensor, config: BaselineConfig, seed: int) -> sae.SAE:
    torch.manual_seed(seed)
    baseline = build_saelens_baseline(config, get_saelens_options(config))
    epoch_count = math.ceil(config.step_count * config.batch_size / len(rows))
    order = torch.cat([torch.randperm(len(rows)) for _ in range(epoch_count)])
    for indices in order.split(config.batch_size)[: config.step_count]:
        baseline.train_step(rows[indices])
    with tempfile.TemporaryDirectory() as directory:
        baseline.model.save_inference_model(directory)
        return sae.load(directory)


def get_train_settings(config: BaselineConfig) -> dict[str, object]:
    """Return the arguments of `sae.train` that correspond to `config`."""
    sparsity = {"coefficient": config.coefficient} if config.arch in DEFAULT_COEFFICIENTS else {"l0": config.l0}
    return sparsity | {
        "baseline": True,
        "arch": config.arch,
        "latents": config.latent_count,
        "samples": config.step_count * config.batch_size,
        "batch": config.batch_size,
        "lr": config.lr,
        # SAELens counts a latent as dead after more than this many steps.
        "dead_after": (config.dead_window_steps + 1) * config.batch_size,
        "device": config.device,
    }


@torch.no_grad()
def score_sae(model: sae.SAE, rows: Tensor) -> dict[str, float]:
    codes, reconstruction = model.run(rows)
    unexplained = (reconstruction - rows).square().sum() / (rows - rows.mean(dim=0)).square().sum()
    firing_counts = codes.count_firings()
    return {
        "explained_variance": 1 - unexplained.item(),
        "l0": firing_counts.sum().item() / len(rows),
        "dead_fraction": (firing_counts == 0).float().mean().item(),
    }


def format_comparison(our_values: list[float], peer_values: list[float], digits: int) -> list[str]:
    """Return both means with their standard deviations, their difference with its interval, and the verdict."""
    cells = [
        f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1):.{digits}f}" for values in (our_values, peer_values)
    ]
    difference = np.mean(our_values) - np.mean(peer_values)
    half_width = 0.0
    if np.ptp(our_values) > 0 or np.ptp(peer_values) > 0:
        half_width = stats.ttest_ind(our_values, peer_values, equal_var=False).confidence_interval().high - difference
    verdict = "yes" if abs(difference) <= half_width else "no"
    return [*cells, f"{difference:+.{digits}f} ± {half_width:.{digits}f}", verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--arch", choices=ARCHITECTURES, nargs="+", default=ARCHITECTURES)
    parser.add_argument("--components", type=int, default=64)
    parser.add_argument("--latents", type=int, default=512)
    parser.add_argument("--l0", type=int, default=8, help="For topk and batchtopk.")
    parser.add_argument("--coefficient", type=float, help=f"Default: {DEFAULT_COEFFICIENTS}.")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    if len(arguments.seeds) < 2:
        parser.error("--seeds needs at least two values")

    training_rows, eval_rows = load_rows(arguments.cache, arguments.components)
    print("| `--arch` | Metric | `--baseline` | SAELens | Difference, with its 95% interval | Within seed noise |")
    print("|---|---|---|---|---|---|")
    for arch in arguments.arch:
        config = BaselineConfig(
            arch=arch,
            width=arguments.components,
            latent_count=arguments.latents,
            l0=arguments.l0,
            batch_size=arguments.batch,
            step_count=arguments.steps,
            device="cpu",
            lr=arguments.lr,
            coefficient=arguments.coefficient or DEFAULT_COEFFICIENTS.get(arch, 0.0),
        )
        our_scores = []
        peer_scores = []
        for seed in arguments.seeds:
            run = sae.train(training_rows, seed=seed, eval_rows=2, quiet=True, **get_train_settings(config))
            our_scores.append(score_sae(run.sae, eval_rows))
            peer_scores.append(score_sae(train_saelens(training_rows, config, seed), eval_rows))
        for metric, digits in METRIC_DIGITS.items():
            our_values, peer_values = ([score[metric] for score in scores] for scores in (our_scores, peer_scores))
            cells = [f"`{arch}`", f"`{metric}`", *format_comparison(our_values, peer_values, digits)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
