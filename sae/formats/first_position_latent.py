"""An appended latent that reconstructs position 0, for frameworks that splice an SAE in at every position.

Training skips position 0. In a language model that row is an attention sink far outside the training data, so an SAE
reconstructs it badly, and splicing the result corrupts every later position. The appended latent is

    score(x) = (x - mean) @ detector          0 at the mean of the ordinary rows, and 1 at the mean of position 0
    z(x)     = gain * relu(score(x) - cutoff) / (1 - cutoff)
    w_dec    = argmin ||target - x_hat - z * w_dec||^2 over the rows of position 0

`cutoff` is above the score of every ordinary row, and no existing weight changes. So on ordinary rows the existing
latents and the output are exactly what they were. Without BOS the sink depends on the token, mostly in its magnitude.
A second latent with a higher cutoff then makes the correction an affine function of the score.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sae.data.site_statistics import OUTLIER_NORM_RATIO
from sae.models import SAE
from sae.models.row_norms import normalize_rows

RIDGE = 0.1
"""Added to the eigenvalues of the covariance matrix, as a fraction of their mean."""
MAX_ORDINARY_SCORE = 0.8
"""If an ordinary row scores higher, the margin to position 0 is too small to hold on other text."""
BIAS_OFFSETS = (0.0, -0.3)
"""Added to each latent's pre-activation, in units of the first latent's mean activation at position 0."""
MIN_SINGULAR_VALUE_RATIO = 1e-4
"""Smaller components of the activations are ignored, because the decoder rows would have to cancel precisely."""
PER_LATENT_TENSOR_NAMES = ("w_enc", "b_enc", "w_dec", "threshold", "r_mag", "b_mag")


@dataclass(frozen=True)
class CalibrationRows:
    """Activations at an SAE's site. A transcoder's target columns follow its input columns."""

    first: Tensor
    """Rows at position 0, [rows, columns]. There is one row if every sequence starts with BOS."""
    ordinary: Tensor
    """Rows at the later positions, [rows, columns]."""


@torch.no_grad()
def append_first_position_latents(model: SAE, rows: CalibrationRows) -> SAE | None:
    """Return a copy of `model` with one or two more latents, or None if no hyperplane isolates position 0."""
    if model.name == "groupmax":  # Its groups must be of equal size.
        return None
    first_inputs, first_targets = model.layout.split(rows.first)
    ordinary_inputs, _ = model.layout.split(rows.ordinary)
    detector = _fit_detector(_to_encoder_input(model, first_inputs), _to_encoder_input(model, ordinary_inputs))
    if detector is None:
        return None
    weight, bias = detector

    # At position 0 the latents must be among the top k, and above a threshold that all latents share.
    gain = 2 * torch.cat([model.encode(first_inputs).flatten(), model.floor()]).max().clamp_min(1)
    biases = bias + bias.new_tensor(BIAS_OFFSETS[: len(first_inputs)])
    extended = _append_zero_latents(model, len(biases))
    appended = slice(model.latents, None)
    extended.w_enc[appended] = gain * weight
    extended.b_enc[appended] = gain * biases
    if model.name == "gated":
        extended.get_parameter("b_mag")[appended] = gain * biases

    # The residual is that of `extended`, in which the new latents displace some of the top k.
    residuals = first_targets - extended(first_inputs)
    activations = extended.encode(first_inputs)[:, appended] * extended.compute_output_scale(first_inputs)
    pseudoinverse = torch.linalg.pinv(activations.cpu().double(), rtol=MIN_SINGULAR_VALUE_RATIO)
    extended.w_dec[appended].copy_(pseudoinverse @ residuals.cpu().double())
    return extended


@torch.no_grad()
def compute_relative_error(model: SAE, rows: Tensor) -> float:
    """Return `||target - x_hat|| / ||target||`, with both norms taken over all of `rows`, [rows, columns]."""
    inputs, targets = model.layout.split(rows)
    return ((targets - model(inputs)).norm() / targets.norm()).item()


def _to_encoder_input(model: SAE, x: Tensor) -> Tensor:
    """Return the rows that `w_enc` multiplies."""
    if model.row_norm:
        x = normalize_rows(model.row_norm, x).rows
    return x - model.centre


def _fit_detector(first: Tensor, ordinary: Tensor) -> tuple[Tensor, Tensor] | None:
    """Fit Fisher's linear discriminant, `inverse(covariance + ridge) @ (mean of first - mean of ordinary)`.

    Args:
        first: [rows, d_in].
        ordinary: [rows, d_in].

    Returns:
        The weight, [d_in], and the scalar bias of an affine function that is negative on `ordinary` and 1 at the mean
        of `first`, or None if the margin is too small.
    """
    ordinary = _drop_outliers(ordinary)
    mean = ordinary.mean(0)
    offset = first.mean(0) - mean

    # Only half of the rows determine the direction, so that the other half shows its scores on unseen rows.
    fitted_rows = ordinary[::2] - mean
    _, singular_values, components = torch.linalg.svd(fitted_rows, full_matrices=False)
    variances = singular_values.square()
    ridge = RIDGE * variances.sum() / len(mean)
    # The Woodbury identity, up to a scale factor. It avoids a [d_in, d_in] matrix for a wide site.
    direction = offset - (components @ offset * variances / (variances + ridge)) @ components
    direction /= direction @ offset

    max_ordinary_score = ((ordinary - mean) @ direction).max()
    if not max_ordinary_score < MAX_ORDINARY_SCORE:  # NaN if `offset` is zero.
        return None
    cutoff = (max_ordinary_score + 1) / 2
    return direction / (1 - cutoff), -(mean @ direction + cutoff) / (1 - cutoff)


def _drop_outliers(rows: Tensor) -> Tensor:
    """Remove the attention sinks that some models also form at later positions."""
    distances = (rows - rows.median(0).values).norm(dim=1)
    return rows[distances <= OUTLIER_NORM_RATIO * distances.median()]


def _append_zero_latents(model: SAE, count: int) -> SAE:
    """Return a copy of `model` with `count` more latents, whose parameters are zero."""
    state = model.state_dict()
    for name, tensor in state.items():
        if name in PER_LATENT_TENSOR_NAMES and tensor.ndim > 0:
            state[name] = torch.cat([tensor, tensor.new_zeros(count, *tensor.shape[1:])])
    extended = type(model)(model.layout, model.latents + count, skip=model.w_skip is not None, **model.options)
    extended.to(model.w_dec).load_state_dict(state)
    extended.origin_record = model.origin_record
    extended.row_norm = model.row_norm
    return extended
