"""Compares neurons with SAE latents: how many features each responds to, and how many its ablation affects."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sae.data.readers import to_finite_rows
from sae.errors import UserError
from sae.models import SAE

OutputFunction = Callable[[Tensor], Tensor]
"""The remaining layers of a model, from [rows, width] activations to [rows, features] outputs."""


class Ablation(NamedTuple):
    row_indices: Tensor | slice
    """The rows that the ablation changes."""
    activations: Tensor
    """The new values of those rows."""


def unit_weights(units: Any, features: Any) -> Tensor:
    """Regress each unit on known features by least squares, with an intercept.

    Args:
        units: [rows, units], neuron activations or the output of an SAE's `encode`.
        features: [rows, features], the feature values on the same rows.

    Returns:
        The regression coefficients, [units, features].
    """
    units = to_finite_rows(units, "The array of units").double()
    features = to_finite_rows(features, "The array of features").double()
    if len(units) != len(features):
        raise UserError(
            f"units has {len(units):,} rows, but features has {len(features):,}.", "Compute both on the same rows."
        )
    features = features - features.mean(0)
    coefficients = torch.linalg.pinv(features.T @ features, hermitian=True) @ (features.T @ units)
    return coefficients.T.float()


def features_per_unit(table: Any, share: float = 0.25) -> Tensor:
    """Count, in each row of `table`, [units, features], the magnitudes above `share` times the row's largest."""
    magnitudes = to_finite_rows(table, "The table").abs()
    return (magnitudes > share * magnitudes.amax(1, keepdim=True)).sum(1)


def neuron_damage(hidden: Any, read: OutputFunction, targets: Any = None) -> Tensor:
    """Return the increase in each output's root mean squared error when each neuron is zeroed, [neurons, features].

    Args:
        hidden: [rows, neurons], the activations.
        read: Maps activations to outputs, [rows, features].
        targets: [rows, features]. Default: the outputs without ablation.
    """
    activations = to_finite_rows(hidden, "The array of activations")
    neurons = torch.arange(activations.shape[1])
    ablations = (Ablation(slice(None), activations.masked_fill(neurons == neuron, 0)) for neuron in neurons)
    return _compute_error_increase(activations, _wrap_output_function(read, hidden), targets, ablations)


@torch.no_grad()
def latent_damage(model: SAE, hidden: Any, read: OutputFunction, targets: Any = None) -> Tensor:
    """Return the analogue of `neuron_damage` for the latents of `model`, [latents, features].

    Each latent's decoded contribution is subtracted from the activations, which keep the SAE's reconstruction error.
    """
    activations = to_finite_rows(hidden, "The array of activations")
    if model.layout.is_transcoder:
        raise UserError("model is a transcoder, whose latents do not decode to its input.", "Pass an autoencoder.")
    ablations = _iterate_latent_ablations(model, activations)
    return _compute_error_increase(activations, _wrap_output_function(read, hidden), targets, ablations)


def _iterate_latent_ablations(model: SAE, activations: Tensor) -> Iterator[Ablation]:
    codes = model.encode_sparse(activations)
    firing_counts = codes.indices.bincount(minlength=model.latents).tolist()
    nonzeros_by_latent = codes.indices.argsort(stable=True).cpu().split(firing_counts)
    nonzero_rows = codes.rows.cpu()
    values = codes.values.to(activations)
    for nonzeros, decoder_row in zip(nonzeros_by_latent, model.w_dec.to(activations), strict=True):
        row_indices = nonzero_rows[nonzeros]
        yield Ablation(row_indices, activations[row_indices] - values[nonzeros].outer(decoder_row))


def _wrap_output_function(read: OutputFunction, hidden: Any) -> OutputFunction:
    """Return a version of `read` that runs with the device and dtype of `hidden`, and returns float32 on the CPU."""

    def compute_outputs(activations: Tensor) -> Tensor:
        if isinstance(hidden, Tensor):
            activations = activations.to(hidden)
        return read(activations).to("cpu", torch.float32)

    return compute_outputs


@torch.no_grad()
def _compute_error_increase(
    activations: Tensor, compute_outputs: OutputFunction, targets: Any, ablations: Iterable[Ablation]
) -> Tensor:
    """Return the increase in root mean squared error, clamped at zero, [ablations, features]."""
    baseline_outputs = compute_outputs(activations)
    targets = baseline_outputs if targets is None else to_finite_rows(targets, "The array of targets")
    if targets.shape != baseline_outputs.shape:
        raise UserError(
            f"targets has shape {tuple(targets.shape)}.",
            f"Pass targets with the shape of the outputs, {tuple(baseline_outputs.shape)}.",
        )
    baseline_errors = (baseline_outputs - targets).square()
    error_increases = []
    for row_indices, ablated_activations in ablations:
        errors = (compute_outputs(ablated_activations) - targets[row_indices]).square()
        error_increases.append((errors - baseline_errors[row_indices]).sum(0))
    baseline_mse = baseline_errors.mean(0)
    ablated_mse = baseline_mse + torch.stack(error_increases).clamp_min(0) / len(baseline_errors)
    return ablated_mse.sqrt() - baseline_mse.sqrt()
