"""`sae prune`: a smaller SAE made of the most important latents of a larger one.

An SAE with too few latents mixes the features that it cannot represent into the directions of those that it can. A
pruned SAE keeps the directions of the larger one. With `z_j` the activation of latent `j` and `d_j` its decoder row:

    importance_j = mean(z_j^2) |d_j|^2
    b_dec       += sum over the removed latents of mean(z_j) d_j

To `pursuit`, the removed features are noise, which would activate other latents. Its thresholds are therefore raised
to `min_snr` times the noise, with the `min_snr` at which it best agrees with the larger SAE on which latents fire.
"""

from collections.abc import Iterable

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from sae.codes import Codes
from sae.errors import UserError
from sae.evaluation.reconstruction import EVAL_BATCH_SIZE, check_widths
from sae.evaluation.row_blocks import classify_rows, iterate_blocks
from sae.formats import native
from sae.models import SAE, CrossLayerTranscoder, PrunedPursuit, Pursuit

PRUNABLE_ARCHITECTURES = ("l1", "jumprelu", "gated", "batchtopk", "pursuit", "pruned-pursuit")
"""In the others, the index of a latent matters, or a removed latent would be replaced by the next largest one."""
NON_LATENT_TENSOR_NAMES = ("b_dec", "centre", "w_skip", "tied_gains")
MIN_SNR_RANGE = (1.0, 8.0)
MIN_SNR_TOLERANCE = 0.1
MAX_CALIBRATION_ROWS = 2**15


def check_prunable(model: SAE, latent_count: int) -> None:
    """Raise `UserError` unless `model` can be pruned to `latent_count` latents."""
    is_cross_layer = isinstance(model, CrossLayerTranscoder)
    if is_cross_layer or model.name not in PRUNABLE_ARCHITECTURES:
        subject = "A cross-layer transcoder" if is_cross_layer else f"A {model.name} SAE"
        raise UserError(f"{subject} cannot be pruned.", f"Pass one of: {', '.join(PRUNABLE_ARCHITECTURES)}.")
    if latent_count not in range(1, model.latents):
        raise UserError(
            f"--latents is {latent_count!r}, and the SAE has {model.latents:,}.",
            f"Pass an integer from 1 to {model.latents - 1:,}.",
        )


@torch.no_grad()
def prune_latents(model: SAE, batches: Iterable[Tensor], latent_count: int, data_name: str) -> SAE:
    """Return a new SAE with the `latent_count` most important latents of `model`, in their original order.

    Args:
        model: An SAE that passes `check_prunable`.
        batches: Raw activations, each [rows, columns]. Non-finite rows and sink rows are ignored.
        latent_count: The number of latents to keep.
        data_name: The name of the data in error messages.
    """
    firing_counts, activation_sums, squared_sums = torch.zeros(3, model.latents, dtype=torch.float64)
    row_count = 0
    calibration_batches = []
    for batch in iterate_blocks(check_widths(batches, model.layout, data_name), EVAL_BATCH_SIZE):
        ordinary_mask, _ = classify_rows(batch, model.layout, EVAL_BATCH_SIZE)
        x, _ = model.layout.split(batch[ordinary_mask].to(model.centre))
        codes = model.encode_sparse(x)
        values = codes.values.float()
        firing_counts += codes.count_firings().cpu()
        activation_sums += codes.with_values(values).sum_by_latent().cpu()
        squared_sums += codes.with_values(values.square()).sum_by_latent().cpu()
        if isinstance(model, Pursuit) and row_count < MAX_CALIBRATION_ROWS and len(x) > 0:
            calibration_batches.append((x, codes))
        row_count += len(x)
    if not firing_counts.any():
        raise UserError(f"No latent fires on {data_name}.", "Pass activations like those that the SAE was trained on.")

    importances = squared_sums * model.compute_decoder_norms().cpu().square()
    kept_indices = importances.argsort(descending=True, stable=True)[:latent_count].sort().values
    removed_means = (activation_sums / row_count).index_fill_(0, kept_indices, 0)
    l0 = firing_counts[kept_indices].sum().item() / row_count
    pruned_model = _copy_latents(model, kept_indices, l0)
    pruned_model.b_dec.add_(removed_means.to(model.w_dec) @ model.w_dec)
    if isinstance(pruned_model, PrunedPursuit):
        kept_indices = kept_indices.to(model.centre.device)
        _calibrate_thresholds(pruned_model, [(x, _select_latents(z, kept_indices)) for x, z in calibration_batches])
    return pruned_model


def _copy_latents(model: SAE, latent_indices: Tensor, l0: float) -> SAE:
    """Return an SAE with copies of some latents of `model` and of all else, which records `l0` as its L0."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        is_per_latent = tensor.ndim > 0 and name not in NON_LATENT_TENSOR_NAMES
        tensors[name] = tensor[latent_indices] if is_per_latent else tensor
    header = native.build_header(model) | {"trained_l0": l0}
    if model.HAS_FIXED_L0:
        header["options"] = model.options | {"l0": l0}
    if isinstance(model, Pursuit):
        header["arch"] = PrunedPursuit.name
    return native.build_sae(header, tensors).to(model.w_dec)


def _select_latents(codes: Codes, latent_indices: Tensor) -> Codes:
    """Return `codes[:, latent_indices]`, for ascending `latent_indices`."""
    selected = codes.filter(torch.isin(codes.indices, latent_indices))
    new_indices = torch.searchsorted(latent_indices, selected.indices)
    return Codes(selected.offsets, new_indices, selected.values, (codes.row_count, len(latent_indices)))


def _calibrate_thresholds(model: PrunedPursuit, batches: list[tuple[Tensor, Codes]]) -> None:
    """Set `min_snr` and `threshold`, given pairs of inputs and the larger SAE's codes for the kept latents."""
    noise_levels = [model.apply_tied_gains(x - model.decode(z)).square().mean(dim=1).sqrt() for x, z in batches]
    typical_noise = torch.cat(noise_levels).median().item()
    min_threshold = model.threshold.item()

    def set_min_snr(min_snr: float) -> None:
        model.options["min_snr"] = float(min_snr)
        model.threshold.fill_(max(min_threshold, min_snr * typical_noise))

    def compute_disagreement(min_snr: float) -> float:
        set_min_snr(min_snr)
        return 1 - _compute_mean_f1([(model.encode_sparse(x), expected) for x, expected in batches])

    options = {"xatol": MIN_SNR_TOLERANCE}
    set_min_snr(minimize_scalar(compute_disagreement, bounds=MIN_SNR_RANGE, method="bounded", options=options).x)


def _compute_mean_f1(code_pairs: list[tuple[Codes, Codes]]) -> float:
    """Return the mean over the latents of the F1 score of the actual firings against the expected ones."""
    actual, expected = (Codes.concatenate(parts) for parts in zip(*code_pairs, strict=True))
    actual_keys, expected_keys = (codes.rows * codes.latents + codes.indices for codes in (actual, expected))
    shared_counts = actual.filter(torch.isin(actual_keys, expected_keys)).count_firings()
    total_counts = actual.count_firings() + expected.count_firings()
    return (2 * shared_counts / total_counts.clamp_min(1)).mean().item()
