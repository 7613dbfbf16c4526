"""`--init`: training that starts from a pretrained SAE."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae.data.normalizer import Normalizer
from sae.data.origin_check import check_data_origin
from sae.data.shuffle_buffer import ShuffleBuffer
from sae.data.site_statistics import compute_column_variances, compute_large_variance_limit
from sae.errors import UserError
from sae.models import SAE, WEIGHT_MATRIX_NAMES, CrossLayerTranscoder

UNIT_NORM_TOLERANCE = 1e-2


def inherit_settings(pretrained_sae: SAE, user_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the training settings `user_settings`, with those added that `pretrained_sae` determines.

    Raises:
        UserError: If the user gave another value for one of those.
    """
    fixed_settings = {
        "arch": pretrained_sae.name,
        "latents": pretrained_sae.latents // pretrained_sae.layer_count,
        "skip": pretrained_sae.w_skip is not None,
        "transcoders": "cross-layer" if isinstance(pretrained_sae, CrossLayerTranscoder) else None,
    }
    for name, fixed_value in fixed_settings.items():
        user_value = user_settings.get(name, fixed_value)
        # Architecture names are case-insensitive.
        if fixed_value not in (user_value, str(user_value).lower()):
            raise UserError(f"The pretrained SAE has {name} = {fixed_value}, not {user_value}.", f"Omit --{name}.")
    return {**user_settings, **fixed_settings}


def check_data_compatible(pretrained_sae: SAE, buffer: ShuffleBuffer, allow_mismatch: bool) -> None:
    """Raise `UserError` if `pretrained_sae` cannot be fine-tuned on the data of `buffer`."""
    if pretrained_sae.layout != buffer.layout:
        raise UserError(
            f"The pretrained SAE has width {pretrained_sae.layout}, but {buffer.name} has width {buffer.layout}.",
            "Pass activations of the same width.",
        )
    if pretrained_sae.row_norm and pretrained_sae.w_skip is not None:
        raise UserError(
            "An SAE with both a row norm and a skip connection cannot be fine-tuned.", "Omit --init to train a new SAE."
        )
    check_data_origin(pretrained_sae.origin_record, buffer.origin_record, buffer.name, allow_mismatch)


@torch.no_grad()
def infer_target_l0(pretrained_sae: SAE, buffer: ShuffleBuffer) -> float | None:
    """Return the L0 that the SAE was trained to or, if that is unknown, its L0 on the new data.

    The result is None if the measured L0 is not a valid target, because no latent fires or all do.
    """
    trained_l0 = pretrained_sae.options.get("l0", pretrained_sae.trained_l0)
    if trained_l0:
        return trained_l0 / pretrained_sae.layer_count
    x, _ = buffer.layout.split(buffer.sample_rows(np.random.default_rng(0)))
    x = x[x.isfinite().all(dim=1)]
    measured_l0 = round(len(pretrained_sae.encode_sparse(x).indices) / max(1, len(x)), 1)
    return measured_l0 / pretrained_sae.layer_count if 0 < measured_l0 < pretrained_sae.latents else None


@torch.no_grad()
def infer_column_gains(pretrained_sae: SAE, ordinary_rows: Tensor, estimated_gains: Tensor) -> Tensor:
    """Return the column gains with which `pretrained_sae` was trained, so that fine-tuning minimizes the same loss.

    No format stores them, but they gave the decoder rows unit norm. With `w` the decoder with its sites at equal
    scale, `sum_j (w_ij g_j)^2 = 1` is linear in `g^2`, and `g_j` is 1 except where column j has a large variance. If
    this has no solution, the SAE was trained without gains.

    Args:
        pretrained_sae: The SAE to fine-tune.
        ordinary_rows: [rows, columns]. A sample of the new data without outliers, in any scale per site.
        estimated_gains: [columns]. The gains of a new run. A transcoder's inputs, which no loss weighs, keep these.
    """
    if pretrained_sae.tied_gains is not None:
        return pretrained_sae.tied_gains.cpu()
    if not pretrained_sae.HAS_UNIT_NORM_DECODER:
        return estimated_gains
    layout = pretrained_sae.layout
    gains = estimated_gains.clone()
    _, output_gains = layout.split(gains)
    output_gains.fill_(1)

    _, variances = layout.split(compute_column_variances(ordinary_rows))
    large_mask = torch.cat([site > compute_large_variance_limit(site) for site in variances.split(layout.outputs)])
    _, site_gains = layout.split(layout.expand_to_columns(pretrained_sae.gains).float())
    squared_weights = (pretrained_sae.w_dec.cpu() * site_gains).square_()
    if not large_mask.any() or _has_unit_norms(squared_weights.sum(dim=1).sqrt()):
        return gains

    coefficients = squared_weights[:, large_mask].double()
    remainders = 1 - squared_weights @ (~large_mask).float()
    squared_gains = torch.linalg.lstsq(coefficients, remainders.double()[:, None], driver="gelsd").solution[:, 0]
    errors = coefficients @ squared_gains - remainders
    if (squared_gains > 0).all() and errors.abs().median() < UNIT_NORM_TOLERANCE:
        output_gains[large_mask] = squared_gains.sqrt().float()
    return gains


@torch.no_grad()
def load_pretrained_weights(model: SAE, pretrained_sae: SAE, normalizer: Normalizer) -> None:
    """Make `model` compute on normalized activations what `pretrained_sae` computes on raw ones."""
    local_state = {
        name: tensor[model.get_weight_shard(name).local_slice] if name in WEIGHT_MATRIX_NAMES else tensor
        for name, tensor in pretrained_sae.state_dict().items()
        if name != "tied_gains"
    }
    model.load_state_dict(local_state)
    model.gains = pretrained_sae.gains
    model.coefficient = pretrained_sae.coefficient

    # Fold in the inverse of the normalization: raw = normalized / (column_gains * scales) + centre.
    # The centre is subtracted before scaling, which is exact however large the mean is.
    input_centre, output_centre = model.layout.split(normalizer.centre)
    model.centre.sub_(input_centre)
    model.b_dec.sub_(output_centre)
    model.fold_input_normalization(torch.zeros_like(normalizer.centre), [1 / scale for scale in normalizer.scales])
    model.fold_column_gains(1 / normalizer.column_gains)
    model.tied_gains = None  # The normalizer applies them.
    # The step needs centred data: with a large mean, each update of an encoder row would also move its threshold.
    model.fold_centre()

    if not model.HAS_UNIT_NORM_DECODER or _has_unit_norms(model.compute_decoder_norms()):
        return
    if model.HAS_FIXED_L0:
        warnings.warn(
            "The pretrained SAE has decoder rows of unequal norm. Normalizing them changes which latents are selected.",
            stacklevel=1,
        )
    model.fold_decoder_norms()


def fold_normalizer(model: SAE, normalizer: Normalizer) -> None:
    """Convert `model` in place from normalized to raw activations. `load_pretrained_weights` does the opposite."""
    model.fold_column_gains(normalizer.column_gains)
    model.fold_input_normalization(normalizer.centre.to(model.centre), normalizer.scales)


def _has_unit_norms(norms: Tensor) -> bool:
    return torch.allclose(norms, norms.new_ones(()), atol=UNIT_NORM_TOLERANCE)
