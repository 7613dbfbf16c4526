"""The readers for OpenMOSS' Llama Scope: JumpReLU SAEs of activations scaled to a mean norm of sqrt(d_in).

    Llama 3.1:    hyperparams.json and checkpoints/final.safetensors, with one threshold in the config
    R1-Distill:   config.json and sae_weights.safetensors, with the thresholds and the mean norm as tensors

The scale is folded into the weights. The latents stay in the scaled units, as they do in SAELens.
"""

from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from sae.formats.conversion import build_imported_sae, build_origin, fold_activation_scale
from sae.formats.releases import search_path
from sae.formats.validation import build_unsupported_error, check_declared_shape, check_setting, reject_unknown_tensors
from sae.models import SAE
from sae.utils.json_io import read_json

CONFIG_FILE_NAME = "hyperparams.json"
WEIGHTS_FILE_NAME = "final.safetensors"
WEIGHTS_RELATIVE_PATH = f"checkpoints/{WEIGHTS_FILE_NAME}"
R1_CONFIG_FILE_NAME = "config.json"
MEAN_NORM_KEY = "dataset_average_activation_norm"
REQUIRED_SETTINGS = {
    "sae_type": "sae",
    "act_fn": "jumprelu",
    "norm_activation": "dataset-wise",
    "apply_decoder_bias_to_pre_encoder": False,
}
"""The values in every published config. Their trainer allows others, which change the formula."""
MODEL_BY_RELEASE_PATTERN = {
    "Llama3_1-8B-Base-L": "meta-llama/Llama-3.1-8B",
    "Llama-Scope-R1-Distill/": "deepseek-ai/DeepSeek-R1-Distill-Llama-8B",
}
CONTEXT_LENGTH = 1024


def read_sae(path: Path) -> SAE:
    """Read the weights file at `path` in the Llama 3.1 layout."""
    directory = path.absolute().parent.parent
    config = read_json(directory / CONFIG_FILE_NAME)
    check_config(config, directory)
    stored = safetensors.torch.load_file(path)
    tensors = _pop_weights(stored)
    reject_unknown_tensors(path, stored)

    # Their threshold is in the units of the raw activations.
    scale = _compute_scale(tensors, config[MEAN_NORM_KEY]["in"])
    tensors["threshold"] = tensors["b_enc"].new_full((), config["jump_relu_threshold"] * scale)
    if config.get("sparsity_include_decoder_norm", True):
        tensors["threshold"] = tensors["threshold"] / tensors["w_dec"].norm(dim=1)
    return _build_sae(tensors, scale, config, path)


def read_r1_sae(path: Path) -> SAE:
    """Read the weights file at `path` in the R1-Distill layout."""
    config = read_json(path.with_name(R1_CONFIG_FILE_NAME))
    check_config(config, path.parent)
    stored = safetensors.torch.load_file(path)
    tensors = _pop_weights(stored)
    tensors["threshold"] = stored.pop("log_jumprelu_threshold").float().exp()
    mean_norm = stored.pop(f"{MEAN_NORM_KEY}.{config['hook_point_in']}").item()
    reject_unknown_tensors(path, stored)
    return _build_sae(tensors, _compute_scale(tensors, mean_norm), config, path)


def check_config(config: dict[str, Any], directory: Path) -> None:
    """Raise UserError if `config`, of either layout, describes an unsupported architecture."""
    for name, required_value in REQUIRED_SETTINGS.items():
        check_setting(directory, f"Llama Scope {name}", config.get(name, required_value), (required_value,))
    if config.get("hook_point_out") not in (None, config["hook_point_in"]):
        raise build_unsupported_error(directory, "a transcoder of Llama Scope")


def _pop_weights(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        "w_enc": stored.pop("encoder.weight"),
        "b_enc": stored.pop("encoder.bias").float(),
        "w_dec": stored.pop("decoder.weight").T.float(),
        "b_dec": stored.pop("decoder.bias"),
    }


def _compute_scale(tensors: dict[str, Tensor], mean_norm: float) -> float:
    """Return `sqrt(d_in) / mean_norm`, the factor by which the activations were multiplied in training."""
    return float(tensors["w_enc"].shape[1] ** 0.5 / mean_norm)


def _build_sae(tensors: dict[str, Tensor], scale: float, config: dict[str, Any], path: Path) -> SAE:
    model = build_imported_sae("jumprelu", tensors, subtracts_b_dec=False)
    check_declared_shape(path, model, config.get("d_model"), config.get("d_sae"))
    fold_activation_scale(model, scale)
    model_names = (name for pattern, name in MODEL_BY_RELEASE_PATTERN.items() if search_path(pattern, path))
    model_name = next(model_names, None)
    model.origin_record = build_origin(model_name, [config["hook_point_in"]], CONTEXT_LENGTH, prepend_bos=True)
    return model
