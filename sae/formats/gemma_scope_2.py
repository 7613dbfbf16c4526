"""The reader for Gemma Scope 2: JumpReLU weights in `params.safetensors`, and usually a `config.json`.

A cross-layer transcoder has one `params_layer_<N>.safetensors` per layer instead.
"""

import re
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from sae.errors import UserError
from sae.formats.conversion import build_imported_sae, build_origin, read_optional_json
from sae.formats.gemma_scope import CONTEXT_LENGTH
from sae.formats.layer_files import build_cross_layer_transcoder, list_layer_files
from sae.formats.releases import search_path
from sae.formats.validation import check_setting, reject_unknown_tensors, resolve_setting
from sae.models import SAE, CrossLayerTranscoder

CONFIG_FILE_NAME = "config.json"
WEIGHTS_FILE_NAME = "params.safetensors"
LAYER_FILE_TEMPLATE = "params_layer_{}.safetensors"
CROSS_LAYER_TYPE = "clt"
MAX_NONCAUSAL_WEIGHT_RATIO = 1e-3
"""The largest decoder weight toward an earlier layer that is ignored, relative to the largest other weight."""
TRANSCODER_INPUT_HOOK = "mlp.hook_in"
TRANSCODER_OUTPUT_HOOK = "hook_mlp_out"
HOOK_BY_MODULE_TENSOR = {
    "output": "hook_resid_post",
    "self_attn.o_proj.input": "attn.hook_z",
    "post_feedforward_layernorm.output": "hook_mlp_out",
    "pre_feedforward_layernorm.output": TRANSCODER_INPUT_HOOK,
}
"""The key is what follows `model.layers.N.` in their hook points."""
HOOK_BY_SITE_TYPE = {
    "resid_post": "hook_resid_post",
    "attn_out": "attn.hook_z",
    "mlp_out": "hook_mlp_out",
    "transcoder": TRANSCODER_INPUT_HOOK,
}
SITE_PATH_PATTERN = rf"/(?P<site_type>{'|'.join(HOOK_BY_SITE_TYPE)})(_all)?/layer_(?P<layer>\d+)_[^/]*/[^/]*$"
RELEASE_PATTERN = r"gemma-scope-2-(?P<model>\d+[mb]-(pt|it))/"


def read_sae(path: Path) -> SAE:
    """Read the weights file at `path`. Without a config, the published path identifies the model and the site."""
    config = read_optional_json(path.with_name(CONFIG_FILE_NAME))
    check_config(config, path.parent)
    check_setting(path, "Gemma Scope 2 type", config.get("type", "sae"), ("sae", "transcoder"))
    input_site, target_site = _resolve_sites(config, path)

    tensors = _read_tensors(path, config)
    model = build_imported_sae("jumprelu", tensors, subtracts_b_dec=False, is_transcoder=target_site is not None)
    sites = [input_site] if target_site is None else [input_site, target_site]
    model.origin_record = build_origin(_get_model_name(config, path), sites, CONTEXT_LENGTH, prepend_bos=True)
    return model


def read_cross_layer_transcoder(directory: Path) -> CrossLayerTranscoder:
    """Read the cross-layer transcoder in `directory`, which its config or its published path must identify."""
    config = read_optional_json(directory / CONFIG_FILE_NAME)
    check_config(config, directory)
    if config.get("type") != CROSS_LAYER_TYPE and not search_path(rf"/{CROSS_LAYER_TYPE}/[^/]+$", directory):
        raise UserError(
            f"{directory} may be a crosscoder or a cross-layer transcoder, because no config has the type 'clt'.",
            f"Copy its {CONFIG_FILE_NAME} from the Gemma Scope 2 repository into that directory.",
        )
    paths = list_layer_files(directory, LAYER_FILE_TEMPLATE)
    model_name = _get_model_name(config, paths[0])
    layers = []
    origins = []
    for layer, path in enumerate(paths):
        tensors = _read_tensors(path, config)
        tensors["w_dec"] = _select_causal_blocks(tensors["w_dec"], layer)
        # They apply a ReLU before the threshold, so a negative threshold is equivalent to zero.
        tensors["threshold"] = tensors["threshold"].clamp_min(0)
        layers.append(tensors)
        sites = [f"blocks.{layer}.{hook}" for hook in (TRANSCODER_INPUT_HOOK, TRANSCODER_OUTPUT_HOOK)]
        origins.append(build_origin(model_name, sites, CONTEXT_LENGTH, prepend_bos=True))
    return build_cross_layer_transcoder(layers, origins)


def check_config(config: dict[str, Any], directory: Path) -> None:
    """Raise UserError if `config` describes an unsupported architecture."""
    check_setting(directory, "Gemma Scope 2 type", config.get("type", "sae"), ("sae", "transcoder", CROSS_LAYER_TYPE))
    check_setting(directory, "Gemma Scope 2 architecture", config.get("architecture", "jump_relu"), ("jump_relu",))


def _read_tensors(path: Path, config: dict[str, Any]) -> dict[str, Tensor]:
    """Return the tensors of one file, with the encoder and the skip connection transposed to this package's shapes."""
    stored = safetensors.torch.load_file(path)
    tensors = {name: stored.pop(name) for name in ("w_enc", "w_dec", "b_enc", "b_dec", "threshold")}
    tensors["w_enc"] = tensors["w_enc"].T
    if config.get("affine_connection", "affine_skip_connection" in stored):
        tensors["w_skip"] = stored.pop("affine_skip_connection").T
    reject_unknown_tensors(path, stored)
    return tensors


def _select_causal_blocks(decoder: Tensor, layer: int) -> Tensor:
    """Return `decoder[:, layer:]` of [latents, layers, width]. Raise ValueError if the rest is not negligible."""
    causal_blocks = decoder[:, layer:].clone()
    if layer > 0 and decoder[:, :layer].abs().max() > MAX_NONCAUSAL_WEIGHT_RATIO * causal_blocks.abs().max():
        raise ValueError(f"the w_dec of layer {layer} writes to earlier layers")
    return causal_blocks


def _resolve_sites(config: dict[str, Any], path: Path) -> tuple[str, str | None]:
    """Return the TransformerLens names of the input, and of the target if it is a transcoder."""
    match = search_path(SITE_PATH_PATTERN, path)
    path_site = match and f"blocks.{match['layer']}.{HOOK_BY_SITE_TYPE[match['site_type'].lower()]}"
    config_site = _convert_hook_point(config.get("hf_hook_point_in"), path)
    input_site = resolve_setting(path, "the site", {"its config": config_site, "its path": path_site})
    if input_site is None:
        raise UserError(
            f"{path} may be an SAE or a transcoder, because no hf_hook_point_in names its site.",
            f"Copy its {CONFIG_FILE_NAME} from the Gemma Scope 2 repository into the same directory.",
        )

    output_site = input_site.replace(TRANSCODER_INPUT_HOOK, TRANSCODER_OUTPUT_HOOK)
    config_output_site = _convert_hook_point(config.get("hf_hook_point_out"), path)
    resolve_setting(path, "the output site", {"its config": config_output_site, "the format": output_site})
    return input_site, None if output_site == input_site else output_site


def _convert_hook_point(hook_point: str | None, path: Path) -> str | None:
    """Convert a name such as "model.layers.17.output" to a TransformerLens name, which suits every size of model."""
    if hook_point is None:
        return None
    match = re.fullmatch(r"[\w.]*layers\.(?P<layer>\d+)\.(?P<tensor>.+)", hook_point)
    if match is None or match["tensor"] not in HOOK_BY_MODULE_TENSOR:
        raise UserError(
            f"{path} has the unsupported Gemma Scope 2 hook point {hook_point!r}.",
            f"Pass an SAE of model.layers.N followed by one of: {', '.join(HOOK_BY_MODULE_TENSOR)}.",
        )
    return f"blocks.{match['layer']}.{HOOK_BY_MODULE_TENSOR[match['tensor']]}"


def _get_model_name(config: dict[str, Any], path: Path) -> str | None:
    release = search_path(RELEASE_PATTERN, path)
    model_name = config.get("model_name") or (release and f"gemma-3-{release['model']}")
    if not model_name:
        return None
    # Some configs have "gemma-v3", and the hub id of the 270M base model has no "-pt".
    return re.sub(r"(?<=gemma-)v(?=3)|(?<=270m)-pt$", "", model_name)
