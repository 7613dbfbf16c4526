"""Reproduce every plot and metric of docs/superposition.md.

python scripts/reproduce.py OUT [PART ...]
"""

import argparse
import json
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import sae
from sae import superposition
from sae.data.synthetic.toy_model import compute_feature_variance
from sae.superposition import limits, pictures
from sae.superposition.phase_transitions import PHASE_TRAINING_DEFAULTS
from sae.utils.filesystem import lock_output_directory

FigureAndMetrics = tuple[Figure, dict[str, object]]

MIN_FEATURE_NORM = 0.5
"""A toy model represents a feature if its column of `W` has a larger norm."""


def plot_gram_matrices() -> FigureAndMetrics:
    toys = superposition.train_toys(20, 5, [0, 0.7, 0.9, 0.99], [0.7 ** torch.arange(20)])
    return pictures.gram(toys), {"polytopes": [superposition.polytopes(toy) for toy in toys]}


def plot_polytopes() -> FigureAndMetrics:
    settings = [(2, 1, 0.9), (3, 2, 0.35), (4, 3, 0.4), (5, 2, 0.95), (8, 3, 0.95)]
    toys = [superposition.train_toys(features, dims, [sparsity])[0] for features, dims, sparsity in settings]
    sparser_toys = [superposition.train_toys(features, features - 1, 0.6)[0] for features in (3, 4)]
    metrics = {
        "polytopes": [superposition.polytopes(toy) for toy in toys],
        "three_and_four_at_0.6": [superposition.polytopes(toy) for toy in sparser_toys],
        "dimensionality": [superposition.dimensionality(toy).mean() for toy in toys],
    }
    return pictures.directions(toys), metrics


def plot_phase_diagram() -> FigureAndMetrics:
    start_time = time.perf_counter()
    diagram = superposition.phase_diagram(30)
    batched_seconds = time.perf_counter() - start_time

    # Extrapolate the time to train the same models one by one.
    timed_model_count = 20
    start_time = time.perf_counter()
    for seed in range(timed_model_count):
        superposition.train_toys(2, 1, [0.9], **PHASE_TRAINING_DEFAULTS | {"starts": 1, "seed": seed})
    seconds_per_model = (time.perf_counter() - start_time) / timed_model_count
    model_count = diagram.trained.numel() * PHASE_TRAINING_DEFAULTS["starts"]

    firing_rates = torch.linspace(0.5, 0.8, 31)
    toys = superposition.train_toys(2, 1, (1 - firing_rates).tolist())
    superposition_mask = torch.tensor([toy.W.abs().min() > MIN_FEATURE_NORM for toy in toys])
    metrics = {
        "agreement": diagram.agreement,
        "densest_shared_at_equal_importance": firing_rates[superposition_mask].max(),
        "batched_s": batched_seconds,
        "one_by_one_s": seconds_per_model * model_count,
    }
    return pictures.phases(diagram), metrics


def plot_dimensionality() -> FigureAndMetrics:
    firing_rates = torch.logspace(0, math.log10(0.05), 20)
    toys = superposition.train_toys(200, 20, (1 - firing_rates).tolist(), starts=1, steps=8000, batch=512)
    metrics = {
        f"{firing_rate:.3f}": (superposition.dimensions_per_feature(toy), superposition.polytopes(toy))
        for firing_rate, toy in zip(firing_rates, toys, strict=True)
    }
    metrics["max_total_dimensionality"] = max(superposition.dimensionality(toy).sum() for toy in toys)
    return pictures.dimensionalities(toys), metrics


def plot_overlaps() -> FigureAndMetrics:
    figure, (overlap_axes, capacity_axes) = pictures.panels(2, 4.5, 3.4, yscale="log")

    directions = torch.randn(2000, 768)
    tolerances = torch.linspace(0.02, 0.16, 8).tolist()
    bounds = [limits.overlap_chance(768, tolerance) for tolerance in tolerances]
    fractions = [superposition.overlaps(directions, tolerance)["overlap_chance"] for tolerance in tolerances]
    overlap_axes.plot(tolerances, bounds, label="bound")
    overlap_axes.plot(tolerances, fractions, "o", label="random directions")
    overlap_axes.set(xlabel="tolerance", ylabel="fraction of pairs above it", title="width 768")
    overlap_axes.legend(fontsize=8)

    widths = range(128, 1537, 32)
    capacity_axes.plot(widths, [limits.guaranteed(width, 0.1, 1) for width in widths], label="guarantee, c = 1")
    capacity_axes.plot(widths, [limits.guaranteed(width, 0.1) for width in widths], label="guarantee, c = 1/4")
    capacity_axes.plot(widths, [limits.decoding_ceiling(0.99, 0.1)] * len(widths), label="decoding ceiling")
    capacity_axes.plot(widths, widths, label="orthogonal")
    capacity_axes.set(xlabel="width", ylabel="features", title="tolerance 0.1, sparsity 0.99")
    capacity_axes.legend(fontsize=8)
    return figure, superposition.overlaps(directions)


def plot_bias() -> FigureAndMetrics:
    figure, (axes,) = pictures.panels(1, 5.5, 3.6, xlabel="standard deviation of the interference", ylabel="bias")
    metrics = {}
    for toy in superposition.train_toys(64, 16, [0.8, 0.9, 0.95, 0.98, 0.995], starts=2):
        label = f"sparsity {toy.sparsity[0]:.3f}"
        statistics = superposition.bias_and_noise(toy)
        represented_mask = toy.W.norm(dim=0) > MIN_FEATURE_NORM
        axes.scatter(statistics["noise"][represented_mask], statistics["bias"][represented_mask], 10, label=label)
        metrics[label] = {name: values[represented_mask].mean() for name, values in statistics.items()}
    axes.legend(fontsize=8)
    return figure, metrics


def plot_neurons_and_latents() -> FigureAndMetrics:
    result = sae.toy(32, 12, 0.97, sae=True, quiet=True)
    toy = result.models[0]
    model = result.runs[0].sae
    x = toy.sample(2**15)
    hidden = toy.hidden(x)
    tables = {
        "neurons: weights": superposition.unit_weights(hidden, x),
        "latents: weights": superposition.unit_weights(model.encode(hidden), x),
        "neurons: damage when ablated": superposition.neuron_damage(hidden, toy.read, x),
        "latents: damage when ablated": superposition.latent_damage(model, hidden, toy.read, x),
    }
    figure, panels = pictures.panels(4, 2.9, 3, xlabel="feature", yticks=())
    for axes, (title, table) in zip(panels, tables.items(), strict=True):
        row_order = table.abs().argmax(1).argsort()
        max_magnitude = table.abs().max()
        axes.imshow(table[row_order], cmap="RdBu_r", vmin=-max_magnitude, vmax=max_magnitude, aspect="auto")
        axes.set_title(title, fontsize=10)
    feature_counts = {title: superposition.features_per_unit(table).float().mean() for title, table in tables.items()}
    return figure, result.metrics | feature_counts


def plot_rotation() -> FigureAndMetrics:
    figure, panels = pictures.panels(4, 2.9, 2.2, xlabel="feature", ylabel="neuron", xticks=(), yticks=())
    metrics = {}
    for variant, variant_panels in (("relu", panels[:2]), ("relu-hidden", panels[2:])):
        (toy,) = superposition.train_toys(10, 5, [0.8], [0.75 ** torch.arange(10)], variant=variant, starts=64)
        toys_by_title = {variant: toy, f"{variant}, rotated": superposition.rotated(toy)}
        for axes, (title, plotted_toy) in zip(variant_panels, toys_by_title.items(), strict=True):
            axes.imshow(plotted_toy.W, cmap="RdBu_r", vmin=-1.2, vmax=1.2)
            axes.set_title(f"{title}: W", fontsize=10)
            metrics[title] = {"alignment": superposition.basis_alignment(plotted_toy)}
        metrics[variant]["change"] = superposition.rotation_change(toy)
    return figure, metrics


def plot_width_and_bits() -> FigureAndMetrics:
    figure, (width_axes, weight_axes, activation_axes) = pictures.panels(
        3, 3.9, 3.4, xscale="log", xlabel="firing rate"
    )
    firing_rates = torch.logspace(-1, -2.7, 64)
    metrics = {}

    def plot_errors(axes: Axes, label: str, relative_errors: Tensor) -> None:
        axes.plot(firing_rates, relative_errors, ".", label=label)
        absolute_errors = relative_errors * compute_feature_variance(firing_rates)
        for unit, errors in (("relative", relative_errors), ("absolute", absolute_errors)):
            quartile_means = {"commonest": errors[:16].mean(), "rarest": errors[-16:].mean()}
            metrics[f"{axes.get_title()}, {label}, {unit}"] = quartile_means

    width_axes.set(title="width", ylabel="error / variance")
    for dims in (8, 16, 32):
        (toy,) = superposition.train_toys(64, dims, [1 - firing_rates], starts=2, steps=4000, batch=1024)
        unquantized_errors = superposition.feature_errors(toy, rows=2**20)
        plot_errors(width_axes, f"{dims} dimensions", unquantized_errors)

    # Quantize the last, widest model.
    for axes, tensor_name in ((weight_axes, "weight"), (activation_axes, "activation")):
        axes.set(title=f"rounded {tensor_name}s", ylabel="added error / variance")
        for bits in (8, 4):
            quantized_errors = superposition.feature_errors(toy, **{f"{tensor_name}_bits": bits}, rows=2**20)
            plot_errors(axes, f"INT{bits}", quantized_errors - unquantized_errors)
    for axes in figure.axes:
        axes.legend(fontsize=8)
    return figure, metrics


def plot_circular_feature() -> FigureAndMetrics:
    x, true_basis = superposition.planted_circle(100_000, 64, 96, 2)
    run = sae.train(x, latents=128, l0=2.5, samples=2**20, quiet=True)
    planes = superposition.find_planes(run.sae, x[:20_000])
    # No correlation reaches 2, so this clusters latents by their decoder directions only.
    planes_by_direction = superposition.find_planes(run.sae, x[:20_000], correlation=2)

    figure, panels = pictures.panels(min(3, len(planes)), 3.2, 3.4, aspect="equal", xticks=(), yticks=())
    for axes, plane in zip(panels, planes, strict=False):
        axes.scatter(*plane.points.T, 2, lw=0)
        axes.set_title(f"{len(plane.latents)} latents, score {plane.score:.2f}", fontsize=10)
    # The singular values are the cosines of the principal angles between the two planes.
    metrics = {repr(plane): torch.linalg.svdvals(plane.basis @ true_basis.T).tolist() for plane in planes}
    metrics["by_direction_alone"] = [plane.latents for plane in planes_by_direction]
    return figure, metrics


def plot_induction_heads(model_name: str) -> FigureAndMetrics:
    metrics = sae.circuits(model_name, quiet=True)
    return pictures.heads(metrics), {name: value for name, value in metrics.items() if name != "scores"}


PARTS: dict[str, Callable[[], FigureAndMetrics]] = {
    "gram": plot_gram_matrices,
    "polytopes": plot_polytopes,
    "phase_diagram": plot_phase_diagram,
    "dimensionality": plot_dimensionality,
    "overlaps": plot_overlaps,
    "bias": plot_bias,
    "neurons_and_latents": plot_neurons_and_latents,
    "rotation": plot_rotation,
    "width_and_bits": plot_width_and_bits,
    "circle": plot_circular_feature,
    "gpt2": partial(plot_induction_heads, "openai-community/gpt2"),
    "smollm2": partial(plot_induction_heads, "HuggingFaceTB/SmolLM2-135M-Instruct"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="A new directory for the plots.")
    parser.add_argument("parts", nargs="*", help=f"Any of {', '.join(PARTS)}. Default: all.")
    args = parser.parse_args()
    unknown_parts = set(args.parts) - PARTS.keys()
    if unknown_parts:
        parser.error(f"unknown part {min(unknown_parts)!r}")

    with lock_output_directory(args.out):
        for name in args.parts or PARTS:
            torch.manual_seed(0)
            start_time = time.perf_counter()
            figure, metrics = PARTS[name]()
            pictures.save(figure, args.out / f"{name}.png")
            record = {"part": name, "seconds": time.perf_counter() - start_time, **metrics}
            print(json.dumps(record, default=float), flush=True)


if __name__ == "__main__":
    main()
