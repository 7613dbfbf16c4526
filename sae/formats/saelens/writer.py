"""Convert an `SAE` to a SAELens directory."""

from pathlib import Path
from typing import Any

from torch import Tensor

from sae.errors import UserError
from sae.formats.conversion import fold_input_shift, get_float32_state, write_config
from sae.formats.saelens.hook_names import HookNames, resolve_hook_names
from sae.formats.saelens.schema import (
    ARCHITECTURE_BY_SAELENS_NAME,
    CONFIG_FILE_NAME,
    ROW_NORM_BY_SAELENS_NAME,
    WEIGHTS_FILE_NAME,
)
from sae.models import SAE
from sae.origin import Origin
from sae.utils.tensor_io import write_safetensors
from sae.utils.tensors import copy_matrix

SAELENS_VERSION = "6.0.0"
"""The release whose config schema is written."""
SAELENS_NAME_BY_ARCHITECTURE = {
    **{arch: saelens_name for saelens_name, arch in ARCHITECTURE_BY_SAELENS_NAME.items()},
    # At inference these two apply one threshold to all latents.
    "batchtopk": "jumprelu",
    "matryoshka": "jumprelu",
}
SAELENS_NAME_BY_ROW_NORM = {row_norm: saelens_name for saelens_name, row_norm in ROW_NORM_BY_SAELENS_NAME.items()}


def write_sae(model: SAE, directory: Path) -> None:
    """Write `model` to `directory`. Raise UserError if SAELens cannot represent it."""
    check_exportable(model)
    base_name = SAELENS_NAME_BY_ARCHITECTURE[model.name]
    tensors = _convert_tensors(model, base_name)
    config = _build_config(model, base_name)
    write_safetensors(directory / WEIGHTS_FILE_NAME, tensors)
    write_config(directory / CONFIG_FILE_NAME, config)


def check_exportable(model: SAE) -> None:
    """Raise UserError if SAELens has no architecture that represents `model`."""
    remedy = "Export it with --format sae."
    if len(model.layout.inputs) > 1 or len(model.layout.targets) > 1:
        raise UserError("SAELens has no SAE of several sites.", remedy)
    is_supported = model.name in SAELENS_NAME_BY_ARCHITECTURE
    if model.layout.is_transcoder:
        if not is_supported or model.name == "gated":
            raise UserError(f"SAELens has no {model.name} transcoder.", remedy)
    elif model.w_skip is not None:
        raise UserError(f"SAELens has no {model.name} SAE with a skip connection.", remedy)
    elif not is_supported:
        raise UserError(f"SAELens has no {model.name} SAE.", remedy)


def list_limitations(model: SAE) -> list[str]:
    """Return the ways in which SAELens treats the site differently. Raise UserError if it has no hook for it."""
    hook_names = resolve_hook_names(model.origin_record)
    output_name = hook_names.output_name or hook_names.input_name or ""
    if hook_names.model_class_name is not None:
        return [
            f"TransformerLens has no name for {output_name}, so `run_with_saes` would skip this SAE. "
            f"SAELens hooks it with the model class {hook_names.model_class_name}."
        ]
    if output_name.endswith("hook_resid_mid"):
        return [f"When TransformerBridge splices an SAE in at {output_name}, it changes only the input of the MLP."]
    return []


def _convert_tensors(model: SAE, base_name: str) -> dict[str, Tensor]:
    """Return their state dict. Their encoder can subtract only `b_dec`, so `centre` is folded into the biases."""
    state = get_float32_state(model)
    input_shift = -state["centre"]
    tensors = {"W_enc": copy_matrix(state["w_enc"].T), "W_dec": state["w_dec"], "b_dec": state["b_dec"]}

    encoder_bias = fold_input_shift(state["b_enc"], state["w_enc"], input_shift)
    if base_name == "gated":
        magnitude_weight = state["w_enc"] * state["r_mag"].exp()[:, None]
        tensors["b_gate"] = encoder_bias
        tensors["r_mag"] = state["r_mag"]
        tensors["b_mag"] = fold_input_shift(state["b_mag"], magnitude_weight, input_shift)
    else:
        tensors["b_enc"] = encoder_bias
    if base_name == "jumprelu":
        tensors["threshold"] = state["threshold"].expand(model.latents)
    if "w_skip" in state:
        tensors["W_skip"] = state["w_skip"]
        tensors["b_dec"] = fold_input_shift(state["b_dec"], state["w_skip"], input_shift)
    return tensors


def _build_config(model: SAE, base_name: str) -> dict[str, Any]:
    config: dict[str, Any] = {
        "architecture": _format_architecture_name(model, base_name),
        "d_in": model.width,
        "d_sae": model.latents,
        "dtype": "float32",
        "device": "cpu",
    }
    if model.layout.is_transcoder:
        config["d_out"] = model.out_width
    if base_name == "topk":
        config["k"] = model.options["l0"]
        config["rescale_acts_by_decoder_norm"] = False
    config["apply_b_dec_to_input"] = False
    config["normalize_activations"] = SAELENS_NAME_BY_ROW_NORM[model.row_norm]
    config["metadata"] = _build_metadata(model.origin_record)
    config["reshape_activations"] = "hook_z" if _reads_all_heads(model.origin_record) else "none"
    return config


def _format_architecture_name(model: SAE, base_name: str) -> str:
    """Return their `architecture`, such as "jumprelu", "transcoder" or "topk_skip_transcoder"."""
    if not model.layout.is_transcoder:
        return base_name
    suffix = "transcoder" if model.w_skip is None else "skip_transcoder"
    return suffix if base_name == "standard" else f"{base_name}_{suffix}"


def _reads_all_heads(origin: Origin) -> bool:
    """Return whether the SAE reads the concatenated attention heads, which SAELens must flatten first."""
    hook_name = resolve_hook_names(origin).input_name or ""
    return len(origin.sites) == 1 and hook_name.endswith("hook_z") and origin.inputs[0].head is None


def _build_metadata(origin: Origin) -> dict[str, Any]:
    """Return their record of the training data. A key whose value is unknown is omitted."""
    site = origin.inputs[0]
    hook_names = resolve_hook_names(origin)
    metadata = {
        "sae_lens_version": SAELENS_VERSION,
        # HookedTransformer names GPT-2 without its owner.
        "model_name": site.model and site.model.removeprefix("openai-community/"),
        "model_class_name": hook_names.model_class_name,
        "model_from_pretrained_kwargs": _build_model_kwargs(origin, hook_names),
        "hook_name": hook_names.input_name,
        "hook_name_out": hook_names.output_name,
        "hook_head_index": site.head,
        "context_size": site.context,
        "prepend_bos": site.prepend_bos,
        "exclude_special_tokens": None if site.keep_special is None else not site.keep_special,
        "seqpos_slice": site.position_slice or ((1, None) if site.keep_special is False else None),
        # SAELens ignores these keys.
        "model_type": site.model_type,
        "weights_checksum": site.weights_checksum,
    }
    return {key: value for key, value in metadata.items() if value is not None}


def _build_model_kwargs(origin: Origin, hook_names: HookNames) -> dict[str, Any]:
    """Return the arguments with which SAELens must load the language model."""
    kwargs: dict[str, Any] = {}
    # The `from_pretrained` of transformers rejects TransformerLens' options.
    if hook_names.model_class_name is None:
        kwargs["center_writing_weights"] = any(site.centred for site in origin.sites)
        if any(site.value_bias_folded for site in origin.sites):
            kwargs["fold_value_biases"] = True
    if origin.inputs[0].revision is not None:
        kwargs["revision"] = origin.inputs[0].revision
    return kwargs
