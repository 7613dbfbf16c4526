"""Convert a SAELens directory to an `SAE`."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from sae.formats.conversion import build_imported_sae, fold_activation_scale, pop_decoder_scale, read_optional_json
from sae.formats.releases import get_corrections
from sae.formats.saelens.metadata import parse_origin
from sae.formats.saelens.schema import (
    ARCHITECTURE_BY_SAELENS_NAME,
    CONFIG_FILE_NAME,
    ROW_NORM_BY_SAELENS_NAME,
    SCALER_FILE_NAME,
    WEIGHTS_FILE_NAME,
)
from sae.formats.validation import build_unsupported_error, check_declared_shape, check_setting, reject_unknown_tensors
from sae.models import SAE
from sae.utils.json_io import read_json

TRANSCODER_PATTERN = r"(?:(?P<base>topk|jumprelu)_)?(?P<skip>skip_)?transcoder"
BATCH_TOPK_ARCHITECTURES = ("batchtopk", "matryoshka_batchtopk")
"""Found only in training checkpoints. At inference they are a JumpReLU with one threshold for all latents."""
SUPPORTED_ACTIVATIONS = ("relu", "topk", "tanh-relu")
FOLDED_NORMALIZATIONS = ("expected_average_only_in", "covariance_whitening")
"""SAELens folds these into the weights when training ends, so a file that names one may lack its scale."""
SUPPORTED_NORMALIZATIONS = (*ROW_NORM_BY_SAELENS_NAME, *FOLDED_NORMALIZATIONS)
MIN_DECODER_NORM = 1e-30


@dataclass(frozen=True, kw_only=True)
class _Variant:
    """What a config's architecture and activation function mean in our terms."""

    arch: str
    is_batch_topk: bool
    is_transcoder: bool
    has_skip: bool
    normalization: str


def read_sae(directory: Path) -> SAE:
    """Read the SAE in `directory`."""
    corrections = get_corrections(directory)
    config = read_json(directory / CONFIG_FILE_NAME) | dict(corrections.config)
    variant = _parse_variant(config, directory)
    weights_path = directory / WEIGHTS_FILE_NAME
    stored = safetensors.torch.load_file(weights_path)
    stored = {name: tensor.float() for name, tensor in stored.items()}
    tensors = _pop_tensors(stored, config, variant)
    reject_unknown_tensors(weights_path, stored)

    k = None
    if variant.arch == "topk":
        k = config.get("k") or config["activation_fn_kwargs"]["k"]
    model = build_imported_sae(
        variant.arch,
        tensors,
        subtracts_b_dec=config.get("apply_b_dec_to_input", True) and not variant.is_transcoder,
        is_transcoder=variant.is_transcoder,
        k=k,
        row_norm=ROW_NORM_BY_SAELENS_NAME.get(variant.normalization),
    )
    check_declared_shape(weights_path, model, config.get("d_in"), config.get("d_sae"))
    if variant.normalization in FOLDED_NORMALIZATIONS:
        published_scale = corrections.activation_scales.get(directory.absolute().name)
        _fold_normalization(model, variant, directory, published_scale)
    model.origin_record = parse_origin(config, variant.is_transcoder)
    return model


def check_config(config: dict[str, Any], directory: Path) -> None:
    """Raise UserError if `config` describes an unsupported architecture."""
    _parse_variant(config, directory)


def _parse_variant(config: dict[str, Any], directory: Path) -> _Variant:
    saelens_name = config.get("architecture") or "standard"
    transcoder = re.fullmatch(TRANSCODER_PATTERN, saelens_name)
    is_batch_topk = saelens_name in BATCH_TOPK_ARCHITECTURES
    base_name = saelens_name
    if transcoder is not None:
        base_name = transcoder["base"] or "standard"
    elif is_batch_topk:
        base_name = "jumprelu"

    activation = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    activation_options = config.get("activation_fn_kwargs") or {}
    if activation_options.get("signed"):
        activation = "abstopk"

    normalization = config.get("normalize_activations") or "none"
    if normalization is True:
        normalization = "expected_average_only_in"

    check_setting(directory, "SAELens architecture", base_name, ARCHITECTURE_BY_SAELENS_NAME)
    check_setting(directory, "SAELens activation function", activation, SUPPORTED_ACTIVATIONS)
    check_setting(directory, "normalize_activations", normalization, SUPPORTED_NORMALIZATIONS)
    if activation != "relu" and base_name not in ("standard", activation):
        raise build_unsupported_error(directory, f"SAELens' {saelens_name} architecture with {activation} activation")

    arch = ARCHITECTURE_BY_SAELENS_NAME[base_name]
    if base_name == "standard" and activation != "relu":
        arch = activation  # Legacy files express topk and tanh-relu as activation functions.
    return _Variant(
        arch=arch,
        is_batch_topk=is_batch_topk,
        is_transcoder=transcoder is not None,
        has_skip=transcoder is not None and transcoder["skip"] is not None,
        normalization=normalization,
    )


def _pop_tensors(stored: dict[str, Tensor], config: dict[str, Any], variant: _Variant) -> dict[str, Tensor]:
    """Remove the weights from `stored`. Return them with our names and shapes, and any rescaling folded in."""
    tensors = {"w_enc": stored.pop("W_enc").T, "w_dec": stored.pop("W_dec"), "b_dec": stored.pop("b_dec")}
    if variant.arch == "gated":
        tensors["b_enc"] = stored.pop("b_gate")
        tensors["r_mag"] = stored.pop("r_mag")
        tensors["b_mag"] = stored.pop("b_mag")
    else:
        tensors["b_enc"] = stored.pop("b_enc")
    if variant.arch == "jumprelu":
        tensors["threshold"] = _pop_threshold(stored, variant)
    if variant.has_skip:
        tensors["w_skip"] = stored.pop("W_skip")

    if config.get("rescale_acts_by_decoder_norm") and (variant.arch == "topk" or variant.is_batch_topk):
        decoder_norms = tensors["w_dec"].norm(dim=1, keepdim=True)
        tensors["w_enc"] = tensors["w_enc"] * decoder_norms
        tensors["b_enc"] = tensors["b_enc"] * decoder_norms[:, 0]
        tensors["w_dec"] = tensors["w_dec"] / decoder_norms.clamp_min(MIN_DECODER_NORM)
    tensors["w_dec"] = pop_decoder_scale(stored, tensors["w_dec"])
    return tensors


def _pop_threshold(stored: dict[str, Tensor], variant: _Variant) -> Tensor:
    if "log_threshold" in stored:
        return stored.pop("log_threshold").exp()
    return stored.pop("topk_threshold" if variant.is_batch_topk else "threshold")


def _fold_normalization(model: SAE, variant: _Variant, directory: Path, published_scale: float | None) -> None:
    """Fold in the activation scale of an unfinished run or an early release. Warn if nothing records one."""
    scaler = read_optional_json(directory / SCALER_FILE_NAME)
    if scaler.get("has_whitening"):
        raise build_unsupported_error(directory, "a SAELens training checkpoint with covariance whitening")
    scale = scaler.get("scaling_factor") or published_scale
    if scale is not None:
        fold_activation_scale(model, scale)
        return
    warnings.warn(
        f"{directory} has normalize_activations={variant.normalization!r}, so it may expect scaled activations, "
        "but it does not store the scale. Check its explained variance.",
        stacklevel=1,
    )
