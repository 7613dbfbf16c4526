"""The effect of interference, quantization and rotation on a toy model's features or an SAE's latents."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae.data.readers import to_finite_rows
from sae.data.synthetic.toy_model import Toy, compute_feature_variance
from sae.data.synthetic.world import orthonormalize_columns
from sae.errors import UserError
from sae.models import SAE
from sae.superposition.geometry import readout
from sae.superposition.importance_sampling import ImportanceSampler
from sae.utils.chunking import get_chunk_size

DEFAULT_ROW_COUNT = 2**17
CALIBRATION_ROW_COUNT = 2**14
EVALUATION_SEED = 2**31
MIN_BITS = 2
MAX_BITS = 32


def quantize(tensor: Tensor, bits: int | None, max_value: Tensor | None = None) -> Tensor:
    """Round `tensor` to a symmetric grid of signed `bits`-bit integers, and return it in its original units.

    The grid spans ±`max_value`, by default the largest absolute element. With `bits=None`, `tensor` is unchanged.
    """
    if bits is None:
        return tensor
    if bits not in range(MIN_BITS, MAX_BITS + 1):
        raise UserError(f"Cannot quantize to {bits!r} bits.", f"Pass an integer from {MIN_BITS} to {MAX_BITS}.")
    if max_value is None:
        max_value = tensor.abs().max()
    max_value = max_value.clamp_min(1e-20)
    step = max_value / (2 ** (bits - 1) - 1)
    return (tensor.clamp(-max_value, max_value) / step).round() * step


def feature_errors(
    toy: Toy, weight_bits: int | None = None, activation_bits: int | None = None, rows: int = DEFAULT_ROW_COUNT
) -> Tensor:
    """Return each feature's mean squared error divided by its variance, [features]. A dropped feature has 1.

    `weight_bits` quantizes `W`, and `activation_bits` quantizes the hidden activations.
    """
    _check_toy(toy)
    toy = replace(toy, W=quantize(toy.W, weight_bits))
    max_activation = toy.W.abs().max()
    if activation_bits is not None:
        calibration_inputs = toy.sample(min(CALIBRATION_ROW_COUNT, get_chunk_size(toy.b)))
        max_activation = max_activation.maximum(toy.hidden(calibration_inputs).abs().max())

    squared_error_sums = torch.zeros(toy.features)
    for x, row_weights in _iterate_batches(toy, rows):
        hidden = quantize(toy.hidden(x), activation_bits, max_activation)
        squared_error_sums += (row_weights.T @ (toy.read(hidden) - x).square())[0]
    return squared_error_sums / (rows * compute_feature_variance(1 - toy.sparsity))


@torch.no_grad()
def latent_errors(model: SAE, x: Any, bits: int) -> dict[str, Tensor]:
    """Measure how quantizing the activations `x`, [rows, width], to `bits` bits changes each latent.

    Returns:
        firing_rate: [latents], on the unquantized activations.
        error: [latents], `Σ(z_quantized − z)² / Σz²`. It is NaN for a latent that never fires.
    """
    x = to_finite_rows(x, "The data")
    firing_counts = torch.zeros(model.latents)
    squared_value_sums = torch.zeros(model.latents)
    squared_change_sums = torch.zeros(model.latents)
    chunk_size = get_chunk_size(firing_counts)
    for chunk, quantized_chunk in zip(x.split(chunk_size), quantize(x, bits).split(chunk_size), strict=True):
        z = model.encode(chunk).cpu()
        firing_counts += z.count_nonzero(0)
        squared_value_sums += z.square().sum(0)
        squared_change_sums += (model.encode(quantized_chunk).cpu() - z).square().sum(0)
    errors = (squared_change_sums / squared_value_sums).where(firing_counts > 0, torch.nan)
    return {"firing_rate": firing_counts / len(x), "error": errors}


def bias_and_noise(toy: Toy, rows: int = DEFAULT_ROW_COUNT) -> dict[str, Tensor]:
    """Compare each feature's bias with the interference that it suppresses. Each result is [features].

    Returns:
        bias: The output bias.
        noise: The standard deviation of the interference.
        leak: The probability that the output is positive when the feature is inactive.
        shaved: The mean amount that the bias and the ReLU subtract when the feature is active.
    """
    _check_toy(toy)
    means = torch.zeros(6, toy.features, dtype=torch.float64)
    for x, row_weights in _iterate_batches(toy, rows):
        hidden = toy.hidden(x)
        linear_output = hidden @ toy.W
        output = toy.read(hidden)
        is_active = x > 0
        signal, _ = readout(toy, x)
        noise = linear_output - signal
        is_leaking = (output > 0) & ~is_active
        reduction = (linear_output - output).where(is_active, 0)
        statistics = (noise, noise.square(), is_leaking, ~is_active, reduction, is_active)
        means += torch.stack([(row_weights * statistic).sum(0) for statistic in statistics]) / rows

    mean_noise, mean_squared_noise, leak_rate, inactive_rate, mean_reduction, active_rate = means
    noise_variance = (mean_squared_noise - mean_noise.square()).clamp_min(0)
    return {
        "bias": toy.b.float(),
        "noise": noise_variance.sqrt().float(),
        "leak": (leak_rate / inactive_rate).float(),
        "shaved": (mean_reduction / active_rate).float(),
    }


def rotated(toy: Toy, seed: int = 0) -> Toy:
    """Return a copy of `toy` with a random rotation applied to its hidden space."""
    _check_toy(toy)
    # NumPy's generator is independent of torch's, which initialized a model with the same seed.
    gaussian = np.random.default_rng(seed).standard_normal((toy.dims, toy.dims), np.float32)
    rotation = orthonormalize_columns(torch.from_numpy(gaussian))
    return replace(toy, W=rotation @ toy.W)


def rotation_change(toy: Toy, seed: int = 0, rows: int = 2**13) -> float:
    """Return `‖rotated(toy)(x) − toy(x)‖ / ‖toy(x)‖`. It is zero if the hidden space has no privileged basis."""
    rotated_toy = rotated(toy, seed)
    squared_norms = []
    for x, row_weights in _iterate_batches(toy, rows):
        output = toy(x)
        change_and_output = torch.stack([rotated_toy(x) - output, output])
        squared_norms.append((row_weights * change_and_output.square()).sum((1, 2)))
    change_norm, output_norm = torch.stack(squared_norms).sum(0).sqrt()
    return (change_norm / output_norm).item()


def _iterate_batches(toy: Toy, row_count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield `row_count` inputs of `toy` in batches, with their importance weights."""
    sampler = ImportanceSampler(toy.sparsity, torch.Generator().manual_seed(EVALUATION_SEED))
    batch_size = get_chunk_size(toy.b)
    for offset in range(0, row_count, batch_size):
        yield sampler.sample_batch(min(batch_size, row_count - offset))


def _check_toy(toy: object) -> None:
    if not isinstance(toy, Toy):
        raise UserError(
            f"toy must be a Toy, not {type(toy).__name__}.", "For an SAE, pass Toy.of(model.directions.T, sparsity=…)."
        )
