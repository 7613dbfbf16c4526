"""The two experiments of `sae toy`: a sweep over sparsities, and a phase diagram."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from sae.config.superposition import ToyConfig
from sae.data.synthetic.toy_model import Toy, compute_feature_variance
from sae.superposition.geometry import MIN_FEATURE_NORM, dimensions_per_feature, polytopes
from sae.superposition.perturbation import feature_errors
from sae.superposition.phase_transitions import PHASE_TRAINING_DEFAULTS, PhaseDiagram, phase_diagram
from sae.superposition.toy_training import DEFAULT_STARTS, DEFAULT_STEPS, train_toys
from sae.utils.console import ConsoleOutput

RECOVERY_SAMPLES = 2**19


class TrainedToy(NamedTuple):
    model: Toy
    metrics: dict[str, Any]
    directory: Path | None
    """The directory in which the model is saved, if any."""


def run_phase_experiment(config: ToyConfig, output_directory: Path | None, console: ConsoleOutput) -> PhaseDiagram:
    """Train the models of a phase diagram, and save its plot to `output_directory`."""
    assert config.phases
    options = _resolve_training_options(config, PHASE_TRAINING_DEFAULTS)
    total_steps = config.phases**2 * options["starts"] * options["steps"]
    with console.progress_bar("Training", total_steps, "steps") as progress_bar:
        diagram = phase_diagram(config.phases, progress_bar.advance, **options)
    if output_directory:
        from sae.superposition import pictures

        pictures.save(pictures.phases(diagram), output_directory / "phases.png")
    return diagram


def run_sparsity_sweep(config: ToyConfig, output_directory: Path | None, console: ConsoleOutput) -> list[TrainedToy]:
    """Train one toy model for each sparsity, and save the models and their plots to `output_directory`."""
    assert config.features and config.dims and config.sparsity
    importance = config.importance or (1.0,)
    # A single importance r means r^i for feature i.
    importances = torch.tensor(importance) if len(importance) > 1 else importance[0] ** torch.arange(config.features)
    options = _resolve_training_options(config, {"starts": DEFAULT_STARTS, "steps": DEFAULT_STEPS})
    total_steps = len(config.sparsity) * options["starts"] * options["steps"]
    with console.progress_bar("Training", total_steps, "steps") as progress_bar:
        toys = train_toys(
            config.features, config.dims, config.sparsity, [importances], advance=progress_bar.advance, **options
        )

    results = []
    for sparsity, toy in zip(config.sparsity, toys, strict=True):
        directory = None
        if output_directory:
            directory = output_directory / f"sparsity={sparsity}" if len(toys) > 1 else output_directory
            toy.save(directory)
        results.append(TrainedToy(toy, {"sparsity": sparsity, **_compute_toy_metrics(toy)}, directory))
    if output_directory:
        _save_plots(toys, output_directory)
    return results


def get_recovery_settings(toy: Toy) -> dict[str, Any]:
    """Return the training settings of an SAE with one latent per feature of `toy`, and the true L0 if feasible."""
    true_l0 = (1 - toy.sparsity).sum().item()
    return {"latents": toy.features, "l0": min(true_l0, toy.dims, toy.features / 2), "samples": RECOVERY_SAMPLES}


def _resolve_training_options(config: ToyConfig, defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of `train_toys`."""
    return defaults | {
        "starts": config.starts or defaults["starts"],
        "steps": config.steps or defaults["steps"],
        "variant": config.variant,
        "seed": config.seed,
        "device": config.device,
    }


def _compute_toy_metrics(toy: Toy) -> dict[str, Any]:
    feature_losses = toy.importance * feature_errors(toy) * compute_feature_variance(1 - toy.sparsity)
    return {
        "loss": feature_losses.sum().item(),
        "represented": int((toy.W.norm(dim=0) > MIN_FEATURE_NORM).sum()),
        "dims_per_feature": dimensions_per_feature(toy),
        "mean_bias": toy.b.mean().item(),
        "polytopes": polytopes(toy),
    }


def _save_plots(toys: list[Toy], output_directory: Path) -> None:
    from sae.superposition import pictures

    pictures.save(pictures.directions(toys), output_directory / "directions.png")
    pictures.save(pictures.gram(toys), output_directory / "gram.png")
    pictures.save(pictures.dimensionalities(toys), output_directory / "dimensionality.png")
