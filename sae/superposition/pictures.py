"""Matplotlib plots of toy models and attention heads."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from sae.data.synthetic.toy_model import Toy
from sae.superposition.geometry import POLYTOPES, dimensionality, dimensions_per_feature
from sae.superposition.phase_transitions import PHASE_NAMES, PhaseDiagram
from sae.utils.filesystem import write_bytes_atomic

MAX_PLOTTED_FEATURES = 400
MAX_LAYER_TICKS = 16
PHASE_COLORS = ["#e4e4e4", "#4878b0", "#d1603d"]


def save(figure: Figure, path: Path) -> None:
    """Write `figure` to `path` as a PNG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    write_bytes_atomic(path, buffer.getvalue())


def panels(count: int, width: float, height: float, most_across: int = 5, **options: Any) -> tuple[Figure, list[Any]]:
    """Create a figure with `count` subplots of `width` × `height` inches, in at most `most_across` columns.

    `options` are passed to `Figure.add_subplot`.
    """
    column_count = min(count, most_across)
    row_count = math.ceil(count / column_count)
    figure = Figure((width * column_count, height * row_count), layout="constrained")
    axes = [figure.add_subplot(row_count, column_count, index + 1, **options) for index in range(count)]
    return figure, axes


def directions(toys: Sequence[Toy]) -> Figure:
    """Plot each column of `W` as an arrow. More than two dimensions are projected on two principal axes."""
    figure, axes = panels(len(toys), 2.8, 3.1, aspect="equal", xticks=(-1, 0, 1), yticks=(-1, 0, 1))
    for toy, ax in zip(toys, axes, strict=True):
        weights = toy.W
        title = _format_title(toy)
        if toy.dims > 2:
            principal_axes = torch.linalg.svd(weights, full_matrices=False).U[:, :2]
            weights = principal_axes.T @ weights
            title += ", projected"
        # The zeros provide the y coordinates of a one-dimensional model.
        x, y = torch.cat([weights, torch.zeros_like(weights)])[:2, :MAX_PLOTTED_FEATURES].numpy()
        origins = np.zeros_like(x)
        colors = colormaps["viridis"](torch.linspace(0, 0.9, len(x)).numpy())
        ax.quiver(origins, origins, x, y, color=colors, angles="xy", scale_units="xy", scale=1, width=0.012)
        limit = 1.1 * max(1.2, weights.abs().max().item())
        ax.set(xlim=(-limit, limit), ylim=(-limit, limit))
        ax.set_title(title, fontsize=10)
    return figure


def gram(toys: Sequence[Toy]) -> Figure:
    """Plot `WᵀW` as a heat map, with the biases in a column on its right."""
    figure, axes = panels(len(toys), 3.0 if len(toys) > 1 else 4.4, 3.3)
    style = {"cmap": "RdBu_r", "vmin": -1, "vmax": 1, "interpolation": "nearest"}
    for toy, ax in zip(toys, axes, strict=True):
        weights = toy.W[:, :MAX_PLOTTED_FEATURES]
        feature_count = weights.shape[1]
        image = ax.imshow((weights.T @ weights).numpy(), **style)
        bias_ax = ax.inset_axes((1.03, 0, 0.06, 1), yticks=())
        bias_ax.imshow(toy.b[:feature_count, None].numpy(), aspect="auto", **style)
        bias_ax.set_xticks([0], ["b"])
        ax.set_title(_format_title(toy), fontsize=10)
        ax.set_xlabel("WᵀW" if feature_count == toy.features else f"WᵀW, first {feature_count} features")
        _use_integer_ticks(ax)
    figure.colorbar(image, ax=axes, shrink=0.7)
    return figure


def dimensionalities(toys: Sequence[Toy]) -> Figure:
    """Plot each feature's dimensionality against its inverse firing rate, with the values of known polytopes."""
    figure, (ax,) = panels(1, 8, 5.2, xscale="log", xlabel="1 / (1 − sparsity)", ylabel="dimensionality")
    toys = sorted(toys, key=lambda toy: toy.sparsity.mean().item())
    for name, (dimension_count, feature_count, _) in POLYTOPES.items():
        level = dimension_count / feature_count
        ax.axhline(level, color="0.8", linewidth=0.8, zorder=0)
        label = f"{dimension_count}/{feature_count} {name}"
        ax.text(1.01, level, label, transform=ax.get_yaxis_transform(), va="center", fontsize=7)
    for toy in toys:
        # Horizontal jitter separates features with equal values.
        jitter = torch.linspace(0.97, 1.03, toy.features)
        x = (jitter / (1 - toy.sparsity)).numpy()
        ax.scatter(x, dimensionality(toy).numpy(), s=6, c="black", alpha=0.4, lw=0)
    inverse_rates = [1 / (1 - toy.sparsity.mean().item()) for toy in toys]
    ax.plot(inverse_rates, [dimensions_per_feature(toy) for toy in toys], ".-", color="tab:red", label="dims / ‖W‖²")
    ax.set(ylim=(-0.04, 1.08), title=f"{toys[0].features} features in {toys[0].dims} dimensions")
    ax.xaxis.set_major_formatter("{x:g}")
    # Over a wide range, minor tick labels would overlap.
    ax.xaxis.set_minor_formatter("{x:g}" if max(inverse_rates) < 30 * min(inverse_rates) else "")
    ax.tick_params("x", which="both", labelsize=8)
    ax.legend(loc="upper right")
    return figure


def phases(diagram: PhaseDiagram) -> Figure:
    """Plot the trained and the theoretical phase diagram side by side."""
    figure, axes = panels(2, 4.2, 4.3, xscale="log", yscale="log", xlabel="importance of the second feature")
    x_edges = _compute_log_cell_edges(diagram.importances)
    y_edges = _compute_log_cell_edges(diagram.rates)
    for ax, title, phase_indices in zip(axes, ("trained", "theory"), (diagram.trained, diagram.theory), strict=True):
        ax.pcolormesh(x_edges, y_edges, phase_indices.numpy(), cmap=ListedColormap(PHASE_COLORS), vmin=0, vmax=2)
        ax.set(title=title, ylabel="1 − sparsity")
    patches = [Patch(color=color, label=name) for color, name in zip(PHASE_COLORS, PHASE_NAMES, strict=True)]
    figure.legend(handles=patches, loc="outside lower center", ncols=3, frameon=False)
    return figure


def heads(figures: dict[str, Any]) -> Figure:
    """Plot the head scores in `figures`, the result of `sae.circuits`, and circle the heads that it lists."""
    figure, axes = panels(2, 4.4, 4.4, xlabel="head", ylabel="layer")
    layers = figures["scores"]["layers"]
    layer_ticks = range(0, len(layers), math.ceil(len(layers) / MAX_LAYER_TICKS))
    for ax, head_type in zip(axes, ("previous_token", "induction"), strict=True):
        image = ax.imshow(figures["scores"][head_type], cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for layer, head in figures[f"{head_type}_heads"]:
            ax.scatter(head, layers.index(layer), s=60, c="none", edgecolors="tab:orange", linewidths=1.5)
        ax.set_title(f"{head_type.replace('_', '-')} score")
        _use_integer_ticks(ax)
        ax.set_yticks(layer_ticks, [layers[index] for index in layer_ticks])
    figure.colorbar(image, ax=axes)
    return figure


def _format_title(toy: Toy) -> str:
    return f"sparsity {toy.sparsity.mean():.5g}"


def _use_integer_ticks(ax: Any) -> None:
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True))


def _compute_log_cell_edges(centres: torch.Tensor) -> np.ndarray:
    """Return the n + 1 edges of n cells whose `centres` are evenly spaced on a logarithmic axis."""
    half_ratio = (centres[1] / centres[0]).sqrt()
    return torch.cat([centres / half_ratio, centres[-1:] * half_ratio]).numpy()
