"""The metrics of `sae capacity`: the bounds in `limits` combined, and the same quantities measured on an SAE."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import normalize

from sae.config.superposition import CapacityConfig
from sae.data.centring import apply_training_centring
from sae.data.dataset import Activations
from sae.data.eval_split import get_evenly_spaced_indices
from sae.data.origin_check import check_data_origin
from sae.data.readers import Data, open_dataset
from sae.errors import UserError
from sae.models import SAE
from sae.superposition import limits
from sae.superposition.geometry import get_feature_vectors, overlaps, readout
from sae.utils.chunking import get_chunk_size

MAX_MEASURED_ROWS = 2048


def compute_theoretical_capacity(config: CapacityConfig) -> dict[str, Any]:
    """Return the capacity of a space, and the interference among `config.features` features or at that capacity."""
    width = config.width
    tolerance = config.tolerance
    guaranteed_count = limits.guaranteed(width, tolerance, config.constant)
    welch_limit = limits.welch_limit(width, tolerance)
    decoding_ceiling = limits.decoding_ceiling(config.sparsity, tolerance, config.snr)
    # `width` orthogonal directions always fit, and do not interfere.
    geometric_limit = max(width, min(guaranteed_count, welch_limit))
    capacity = min(geometric_limit, max(width, decoding_ceiling))

    feature_count = config.features or capacity
    active_count = feature_count * (1 - config.sparsity)
    random_overlap = width**-0.5
    random_interference = limits.interference(active_count, random_overlap, config.magnitude)
    return {
        "guaranteed": guaranteed_count,
        "welch_limit": welch_limit,
        "decoding_ceiling": decoding_ceiling,
        "binds": "geometry" if geometric_limit < decoding_ceiling else "decoding",
        "capacity": capacity,
        "sparsity_budget": limits.sparsity_budget(width, config.sparsity),
        "overlap_spread": random_overlap,
        "overlap_chance": limits.overlap_chance(width, tolerance),
        "features": feature_count,
        "active": active_count,
        "welch_overlap": limits.welch_overlap(width, feature_count),
        "interference": limits.interference(active_count, tolerance, config.magnitude),
        "random_interference": random_interference,
        "silencing_bias": limits.silencing_bias(feature_count, random_interference),
        "one_step_active": limits.one_step_active(width, feature_count),
    }


def compute_sae_capacity(
    model: SAE, data: Data | None, user_settings: Mapping[str, Any], allow_mismatch: bool = False
) -> dict[str, Any]:
    """Return the theoretical metrics for the size and sparsity of `model`, and its own values under `measured`.

    Args:
        data: Activations on which to measure sparsity and interference. Without them, the trained L0 is used.
        user_settings: Fields of `CapacityConfig`, which override the values derived from `model` and `data`.
        allow_mismatch: Accept data of another model or site than `model` was trained on.
    """
    derived_settings: dict[str, Any] = {"width": model.out_width, "features": model.latents}
    for name, value in derived_settings.items():
        if user_settings.get(name, value) != value:
            raise UserError(f"The SAE has {name} {value}, not {user_settings[name]}.", f"Omit --{name}.")

    data_metrics = {}
    if data is not None:
        dataset = open_dataset(data)
        check_data_origin(model.origin_record, dataset.origin_record, dataset.name, allow_mismatch)
        data_metrics = _measure_interference(model, dataset)
    l0 = data_metrics.get("active", model.options.get("l0", model.trained_l0))
    if l0:
        derived_settings["sparsity"] = max(0, 1 - l0 / model.latents)
        derived_settings["magnitude"] = data_metrics.get("magnitude")
    config = CapacityConfig.from_dict({**derived_settings, **user_settings})

    metrics = compute_theoretical_capacity(config)
    measured = overlaps(model, config.tolerance)
    measured["independent_interference"] = limits.interference(
        metrics["active"], measured["overlap_spread"], config.magnitude
    )
    metrics["measured"] = measured | data_metrics
    return metrics


@torch.no_grad()
def _measure_interference(model: SAE, dataset: Activations) -> dict[str, float]:
    """Return the mean L0, and the root mean square magnitude and interference, of the codes of a data sample."""
    dataset = apply_training_centring(model.origin_record, dataset)
    row_indices = get_evenly_spaced_indices(len(dataset), min(MAX_MEASURED_ROWS, len(dataset)))
    x, _ = dataset.layout.split(dataset.read_rows(row_indices))
    codes = model.encode_sparse(x[x.isfinite().all(1)])
    if not len(codes.values):
        raise UserError(f"No latent fires on {dataset.name}.", "Pass the activations that the SAE was trained on.")

    # Fold the decoder norms into the codes, so that their values are magnitudes along unit directions.
    w_dec = get_feature_vectors(model)
    directions = normalize(w_dec, dim=1)
    decoder_norms = w_dec.norm(dim=1).to(codes.values.device)
    codes = codes.with_values(codes.values.float() * decoder_norms[codes.indices])

    squared_interference_sum = 0.0
    for chunk in codes.split(get_chunk_size(directions)):
        _, interference = readout(directions, chunk.to_dense())
        squared_interference_sum += interference.square().sum().item()
    return {
        "active": len(codes.values) / codes.row_count,
        "magnitude": codes.values.square().mean().sqrt().item(),
        "interference": math.sqrt(squared_interference_sum / (codes.row_count * model.latents)),
    }
