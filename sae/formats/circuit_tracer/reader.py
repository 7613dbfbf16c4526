"""The readers for circuit-tracer's per-layer transcoders and cross-layer transcoders."""

import re
from pathlib import Path
from typing import Any

import safetensors.torch
import yaml
from torch import Tensor

from sae.errors import UserError
from sae.formats.circuit_tracer.schema import (
    CONFIG_FILE_NAME,
    CROSS_LAYER_KIND,
    DECODER_FILE_TEMPLATE,
    ENCODER_FILE_TEMPLATE,
    PER_LAYER_KIND,
    THRESHOLD_KEY,
    TRAINING_CONFIG_FILE_NAMES,
    WEIGHTS_FILE_PATTERN,
    WEIGHTS_FILE_TEMPLATE,
)
from sae.formats.conversion import build_imported_sae, build_origin
from sae.formats.layer_files import build_cross_layer_transcoder, list_layer_files
from sae.formats.releases import search_path
from sae.formats.validation import build_unsupported_error, check_setting, reject_unknown_tensors
from sae.models import SAE, CrossLayerTranscoder, SAESet
from sae.origin import Origin

ARCHITECTURE_BY_ACTIVATION = {"relu": "l1", "jump_relu": "jumprelu", "jumprelu": "jumprelu", "topk": "topk-signed"}
"""Their TopK has no ReLU."""
QWEN3_RELEASE_PATTERN = r"(/|--)qwen3-(?P<size>[\d.]+)b-transcoders(-lowl0)?/"


def read_sae(path: Path) -> SAE:
    """Read one layer's transcoder from the weights file at `path`."""
    config = _read_config(path)
    check_config(config, path.parent)
    stored = safetensors.torch.load_file(path)
    activation = config.get("activation") or ("jump_relu" if THRESHOLD_KEY in stored else "relu")
    arch = ARCHITECTURE_BY_ACTIVATION[activation]

    tensors = {name.lower(): stored.pop(name) for name in ("W_enc", "W_dec", "b_enc", "b_dec")}
    if "W_skip" in stored:
        tensors["w_skip"] = stored.pop("W_skip")
    if arch == "jumprelu":
        tensors["threshold"] = stored.pop(THRESHOLD_KEY)
        _reject_negative_thresholds(tensors["threshold"], path)
    reject_unknown_tensors(path, stored)

    k = config["k"] if activation == "topk" else None
    model = build_imported_sae(arch, tensors, subtracts_b_dec=False, is_transcoder=True, k=k)
    file_name = re.fullmatch(WEIGHTS_FILE_PATTERN, path.name)
    model.origin_record = _build_layer_origin(config, int(file_name["layer"]) if file_name else None, path.parent)
    return model


def read_set(directory: Path) -> SAESet:
    """Read the per-layer transcoders of all layers. Each is named after its input site."""
    members = [read_sae(path) for path in list_layer_files(directory, WEIGHTS_FILE_TEMPLATE)]
    return SAESet({str(member.origin_record.inputs[0].site): member for member in members})


def read_cross_layer_transcoder(directory: Path) -> CrossLayerTranscoder:
    """Read the cross-layer transcoder in `directory`. It is a JumpReLU if it has thresholds, and otherwise a ReLU."""
    encoder_paths = list_layer_files(directory, ENCODER_FILE_TEMPLATE)
    config = _read_config(encoder_paths[0])
    check_config(config, directory)
    layers = [_read_cross_layer_tensors(path, layer) for layer, path in enumerate(encoder_paths)]
    origins = [_build_layer_origin(config, layer, directory) for layer in range(len(layers))]
    return build_cross_layer_transcoder(layers, origins)


def check_config(config: dict[str, Any], directory: Path) -> None:
    """Raise UserError if `config` describes an unsupported architecture."""
    model_kind = config.get("model_kind", PER_LAYER_KIND)
    check_setting(directory, "circuit-tracer model_kind", model_kind, (PER_LAYER_KIND, CROSS_LAYER_KIND))
    if config.get("activation") is not None:
        activations = [name for name in ARCHITECTURE_BY_ACTIVATION if name != "topk" or model_kind == PER_LAYER_KIND]
        check_setting(directory, "circuit-tracer activation", config["activation"], activations)


def read_yaml(path: Path) -> dict[str, Any]:
    """Parse the YAML mapping in `path`, without constructing Python objects."""
    return dict(yaml.safe_load(path.read_bytes()))


def _read_cross_layer_tensors(encoder_path: Path, layer: int) -> dict[str, Tensor]:
    stored = safetensors.torch.load_file(encoder_path)
    stored |= safetensors.torch.load_file(encoder_path.with_name(DECODER_FILE_TEMPLATE.format(layer)))
    tensors = {name.lower(): stored.pop(f"{name}_{layer}") for name in ("W_enc", "W_dec", "b_enc", "b_dec")}
    if f"W_skip_{layer}" in stored:
        tensors["w_skip"] = stored.pop(f"W_skip_{layer}").T
    if f"threshold_{layer}" in stored:
        tensors["threshold"] = stored.pop(f"threshold_{layer}")
        _reject_negative_thresholds(tensors["threshold"], encoder_path)
    reject_unknown_tensors(encoder_path, stored)
    return tensors


def _reject_negative_thresholds(threshold: Tensor, path: Path) -> None:
    if (threshold < 0).any():
        raise build_unsupported_error(path, "a JumpReLU whose negative thresholds give negative activations")


def _build_layer_origin(config: dict[str, Any], layer: int | None, directory: Path) -> Origin:
    """Return one layer's input site and target site. An export from this package records them in full."""
    if "origin" in config and layer is not None:
        origin = Origin.from_dict(config["origin"])
        return Origin((origin.inputs[layer],), (origin.targets[layer],))
    hooks = [config["feature_input_hook"], config["feature_output_hook"]]
    sites = [None if layer is None else f"blocks.{layer}.{hook}" for hook in hooks]
    return build_origin(config.get("model_name"), sites, _read_context_length(directory), prepend_bos=True)


def _read_config(weights_path: Path) -> dict[str, Any]:
    config = {}
    # The Qwen3 14B repositories have no config.
    release = search_path(QWEN3_RELEASE_PATTERN, weights_path)
    if release is not None:
        config["model_name"] = f"Qwen/Qwen3-{release['size']}B"
        config["feature_input_hook"] = "mlp.hook_in"
        config["feature_output_hook"] = "hook_mlp_out"
    config_path = weights_path.with_name(CONFIG_FILE_NAME)
    if config_path.exists():
        return config | read_yaml(config_path)
    if not config:
        raise UserError(
            f"{weights_path} has no {CONFIG_FILE_NAME}, so its activation function and sites are unknown.",
            "Copy that file from the repository of the circuit-tracer transcoders into the same directory.",
        )
    return config


def _read_context_length(directory: Path) -> int | None:
    for name in TRAINING_CONFIG_FILE_NAMES:
        if (directory / name).exists():
            # SAELens, too, takes the batch size in tokens as the context length.
            return read_yaml(directory / name).get("batch_size", {}).get("value")
    return None
