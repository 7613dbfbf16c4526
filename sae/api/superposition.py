"""The `toy`, `capacity` and `circuits` entry points."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from torch import nn

from sae.api.train import train
from sae.config.fields import StrPath, check_setting_names
from sae.config.superposition import CapacityConfig, CircuitsConfig, ToyConfig
from sae.data.readers import Data
from sae.data.synthetic.toy_model import Toy
from sae.errors import UserError
from sae.formats.loader import resolve_sae
from sae.lm.loading import load_meta_causal_lm, load_model
from sae.models import SAE
from sae.runs.results import Run
from sae.superposition.attention_heads import use_eager_attention
from sae.superposition.capacity_analysis import compute_sae_capacity, compute_theoretical_capacity
from sae.superposition.experiment_output import write_experiment_metrics
from sae.superposition.induction import check_model_supported, count_evaluated_sequences, find_circuit
from sae.superposition.phase_transitions import PhaseDiagram
from sae.superposition.toy_experiments import (
    TrainedToy,
    get_recovery_settings,
    run_phase_experiment,
    run_sparsity_sweep,
)
from sae.utils.command_context import command_context
from sae.utils.console import ConsoleOutput
from sae.utils.device import resolve_device, translate_oom_errors
from sae.utils.filesystem import lock_output_directory

RECOVERY_METRIC_NAMES = ("mcc", "mcc_chance", "f1", "explained_variance", "l0")


@dataclass(frozen=True)
class ToyRun:
    """The result of `toy`."""

    metrics: dict[str, Any]
    """With several sparsities, `metrics["models"]` lists the metrics of each model."""
    models: list[Toy] = field(default_factory=list, repr=False)
    runs: list[Run] = field(default_factory=list, repr=False)
    """With `sae=True`, the SAE training run of each model."""
    diagram: PhaseDiagram | None = field(default=None, repr=False)


@command_context("lower --features or --starts")
def toy(
    features: int | None = None,
    dims: int | None = None,
    sparsity: Any = None,
    *,
    out: StrPath | None = None,
    quiet: bool = False,
    **settings: Any,
) -> ToyRun:
    """Train one toy model for each sparsity, or the models of a phase diagram.

    Args:
        out: A new directory for the models, metrics and plots.
        settings: The other fields of `ToyConfig`.
    """
    check_setting_names(settings, ToyConfig.get_field_names())
    config = ToyConfig.from_dict({"features": features, "dims": dims, "sparsity": sparsity} | settings)
    console = ConsoleOutput(quiet)
    with _open_output_directory(out) as output_directory:
        if config.phases:
            diagram = run_phase_experiment(config, output_directory, console)
            result = ToyRun(diagram.compute_metrics(), diagram=diagram)
        else:
            trained_toys = run_sparsity_sweep(config, output_directory, console)
            result = _build_toy_run(trained_toys, config, quiet)
        if output_directory:
            write_experiment_metrics(output_directory, config, result.metrics)
    return result


@command_context()
def capacity(
    width: int | None = None,
    sparsity: float | None = None,
    tolerance: float | None = None,
    *,
    sae: SAE | StrPath | None = None,
    data: Data | None = None,
    allow_mismatch: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Compute how many features fit in a space, and how much they interfere.

    Args:
        sae: An SAE or its path. It determines the width, feature count and sparsity, and adds `measured` metrics.
        data: Activations on which to measure `sae`.
        allow_mismatch: Accept a cache of another model or site than `sae` was trained on.
        settings: The other fields of `CapacityConfig`.
    """
    check_setting_names(settings, CapacityConfig.get_field_names())
    arguments = {"width": width, "sparsity": sparsity, "tolerance": tolerance} | settings
    user_settings = {name: value for name, value in arguments.items() if value is not None}
    if sae is None:
        if data is not None:
            raise UserError("--data requires an SAE to measure.", "Pass --sae, or omit --data.")
        return compute_theoretical_capacity(CapacityConfig.from_dict(user_settings))
    if not isinstance(sae, SAE | str | os.PathLike):
        raise UserError(
            f"sae has type {type(sae).__name__}.",
            "Pass an SAE or its path. For an array of weights, use `sae.superposition.overlaps`.",
        )
    return compute_sae_capacity(resolve_sae(sae), data, user_settings, allow_mismatch)


@command_context()
def circuits(model: Any, *, out: StrPath | None = None, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """Find and ablate the induction circuit of a causal language model.

    Args:
        model: A Hugging Face model name or directory, or a loaded model.
        out: A new directory for the metrics and a heat map of the head scores.
        settings: The other fields of `CircuitsConfig`.
    """
    check_setting_names(settings, CircuitsConfig.get_field_names())
    is_loaded = isinstance(model, nn.Module)
    config = CircuitsConfig.from_dict(settings | {"model": type(model).__name__ if is_loaded else model})
    if is_loaded and config.device:
        raise UserError("device does not apply to a loaded model.", "Move the model with `.to`, and omit device.")
    # Reject an unsupported model before its weights are downloaded.
    check_model_supported(model if is_loaded else load_meta_causal_lm(config.model), config)

    with _open_output_directory(out) as output_directory, translate_oom_errors("lower --length"):
        if not is_loaded:
            model = load_model(config.model, resolve_device(config.device), causal=True, attn_implementation="eager")
        console = ConsoleOutput(quiet)
        total_sequences = count_evaluated_sequences(config)
        with use_eager_attention(model), console.progress_bar("Ablating", total_sequences, "sequences") as progress_bar:
            metrics = find_circuit(model, config, progress_bar.advance)
        if output_directory:
            from sae.superposition import pictures

            write_experiment_metrics(output_directory, config, metrics)
            pictures.save(pictures.heads(metrics), output_directory / "heads.png")
    return metrics


@contextmanager
def _open_output_directory(out: StrPath | None) -> Iterator[Path | None]:
    """Lock the output directory and yield its path, or yield None if `out` is None."""
    if out is None:
        yield None
        return
    output_directory = Path(out).expanduser()
    with lock_output_directory(output_directory):
        yield output_directory


def _build_toy_run(trained_toys: list[TrainedToy], config: ToyConfig, quiet: bool) -> ToyRun:
    """Collect the results of a sweep. With `config.sae`, first train an SAE on each model's hidden activations."""
    runs = []
    model_metrics = []
    for model, metrics, directory in trained_toys:
        if config.sae:
            run = train(
                directory or model,
                out=directory / "sae" if directory else None,
                quiet=quiet,
                seed=config.seed,
                device=config.device,
                **get_recovery_settings(model),
            )
            runs.append(cast(Run, run))
            metrics = metrics | {name: run.metrics[name] for name in RECOVERY_METRIC_NAMES}
        model_metrics.append(metrics)
    summary = {"models": model_metrics} if len(model_metrics) > 1 else model_metrics[0]
    return ToyRun(summary, [trained_toy.model for trained_toy in trained_toys], runs)
