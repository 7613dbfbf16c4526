"""Convert the part of a SAELens config that describes the training activations to an `Origin`."""

import re
from dataclasses import replace
from typing import Any

from sae.formats.conversion import build_origin
from sae.origin import Origin, SiteOrigin

LAST_VERSION_WITH_WEIGHT_PROCESSING = (3, 19, 1)
"""Up to this version the trainer loaded models with TransformerLens' defaults, which centre and fold biases."""
CENTRED_HOOK_PATTERN = r"hook_(resid_.*|attn_out|mlp_out|mlp_in|embed)$"
RMS_NORM_MODEL_PATTERN = r"llama|gemma|mistral|mixtral|qwen|phi-[34]|t5|olmo-?[23e]|01-ai/|apertus|gpt-oss"
"""TransformerLens centres only models with LayerNorm, which excludes these hub ids in its list of models."""


def parse_origin(config: dict[str, Any], is_transcoder: bool) -> Origin:
    """Return the origin that `config`, the contents of a `cfg.json` of any version, records."""
    # Legacy files have the metadata keys at the top level.
    is_legacy = not config.get("metadata")
    metadata = config if is_legacy else config["metadata"]
    loading_options = metadata.get("model_from_pretrained_kwargs") or {}
    hook_names = [metadata.get("hook_name") or metadata.get("hook_point")]
    if is_transcoder:
        hook_names.append(metadata.get("hook_name_out"))
    excluded_tokens = metadata.get("exclude_special_tokens")

    origin = build_origin(
        metadata.get("model_name"),
        hook_names,
        metadata.get("context_size"),
        model_type=metadata.get("model_type"),
        weights_checksum=metadata.get("weights_checksum"),
        prepend_bos=metadata.get("prepend_bos", True if is_legacy else None),
        keep_special=None if excluded_tokens is None else not excluded_tokens,
        position_slice=_parse_position_slice(metadata.get("seqpos_slice")),
    )
    input_head = metadata.get("hook_head_index", metadata.get("hook_point_head_index"))
    inputs = tuple(replace(site, head=input_head) for site in origin.inputs)
    targets = tuple(replace(site, head=metadata.get("hook_head_index_out")) for site in origin.targets)
    origin = Origin(inputs, targets)

    is_processed_by_default = _is_processed_by_default(metadata, is_legacy)
    origin = origin.map_sites(lambda site: _record_weight_processing(site, loading_options, is_processed_by_default))
    return origin.map_sites(lambda site: _record_revision(site, loading_options))


def _parse_position_slice(slice_arguments: list[int | None] | None) -> tuple[int | None, ...] | None:
    if slice_arguments is None:
        return None
    positions = slice(*slice_arguments)
    return positions.start, positions.stop, positions.step


def _is_processed_by_default(metadata: dict[str, Any], is_legacy: bool) -> bool:
    """Return whether each of TransformerLens' weight-processing steps was on unless the file turns it off."""
    if metadata.get("model_class_name") not in (None, "HookedTransformer"):
        return False
    version = metadata.get("sae_lens_training_version")
    if version is None and is_legacy:
        version = metadata.get("sae_lens_version")
    if version is None:
        # The earliest files have neither a version nor loading options.
        return is_legacy and metadata.get("model_from_pretrained_kwargs") is None
    version_numbers = tuple(int(number) for number in re.findall(r"\d+", version)[:3])
    return version_numbers <= LAST_VERSION_WITH_WEIGHT_PROCESSING


def _record_weight_processing(
    site: SiteOrigin, loading_options: dict[str, Any], is_processed_by_default: bool
) -> SiteOrigin:
    hook_name = str(site.site)
    is_centring_enabled = bool(loading_options.get("center_writing_weights", is_processed_by_default))
    is_centred_hook = re.search(CENTRED_HOOK_PATTERN, hook_name) is not None
    # Only our exports have a model_type, and they enable centring only where it applies.
    is_rms_norm_model = site.model_type is None and re.search(RMS_NORM_MODEL_PATTERN, (site.model or "").lower())
    site = replace(site, centred=is_centring_enabled and is_centred_hook and not is_rms_norm_model)
    if hook_name.endswith("hook_z"):
        return replace(site, value_bias_folded=bool(loading_options.get("fold_value_biases", is_processed_by_default)))
    return site


def _record_revision(site: SiteOrigin, loading_options: dict[str, Any]) -> SiteOrigin:
    step = loading_options.get("checkpoint_value")
    if step is not None and "pythia" in str(site.model):
        return replace(site, revision=f"step{step}")
    if step is not None or loading_options.get("checkpoint_index") is not None:
        # Only TransformerLens can map these to a revision, and the default branch is another model.
        return replace(site, model=None)
    return replace(site, revision=loading_options.get("revision"))
