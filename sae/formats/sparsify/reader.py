"""Convert a sparsify directory to an `SAE`."""

import re
from pathlib import Path
from typing import Any

import safetensors.torch

from sae.errors import UserError
from sae.formats.conversion import build_imported_sae, build_origin, read_optional_json
from sae.formats.sparsify.schema import (
    CONFIG_FILE_NAME,
    RUN_CONFIG_FILE_NAME,
    SUPPORTED_ARCHITECTURES,
    WEIGHTS_FILE_NAME,
)
from sae.formats.validation import check_declared_shape, check_setting, reject_unknown_tensors
from sae.models import SAE
from sae.origin import Origin
from sae.utils.json_io import read_json

MODULE_NAME_PATTERN = r"\.\d|^embed|^wte"


def read_sae(directory: Path) -> SAE:
    """Read the SAE in `directory`, which in their runs is `<run>/<module>[/seed<n>]`."""
    config = read_json(directory / CONFIG_FILE_NAME)
    check_config(config, directory)
    module_directory = directory.absolute()
    if re.fullmatch(r"seed\d+", module_directory.name):
        module_directory = module_directory.parent
    run_config = read_optional_json(module_directory.parent / RUN_CONFIG_FILE_NAME)
    is_transcoder = _resolve_is_transcoder(config, run_config, module_directory)

    weights_path = directory / WEIGHTS_FILE_NAME
    stored = safetensors.torch.load_file(weights_path)
    tensors = {
        "w_enc": stored.pop("encoder.weight"),
        "b_enc": stored.pop("encoder.bias"),
        "w_dec": stored.pop("W_dec"),
        "b_dec": stored.pop("b_dec"),
    }
    if config.get("skip_connection"):
        tensors["w_skip"] = stored.pop("W_skip")
    reject_unknown_tensors(weights_path, stored)

    model = build_imported_sae(
        _get_activation(config),
        tensors,
        # The commit that moved `transcode` into cfg.json also removed the subtraction from transcoders.
        subtracts_b_dec=not config.get("transcode"),
        is_transcoder=is_transcoder,
        k=config["k"],
    )
    check_declared_shape(weights_path, model, config.get("d_in"), config.get("num_latents") or None)
    if config.get("origin"):
        model.origin_record = Origin.from_dict(config["origin"])
    else:
        model.origin_record = _infer_origin(module_directory.name, run_config, is_transcoder)
    return model


def check_config(config: dict[str, Any], directory: Path) -> None:
    """Raise UserError if `config` describes an unsupported architecture."""
    check_setting(directory, "sparsify activation", _get_activation(config), SUPPORTED_ARCHITECTURES)


def _get_activation(config: dict[str, Any]) -> str:
    return "signed" if config.get("signed") else config.get("activation", "topk")


def _resolve_is_transcoder(config: dict[str, Any], run_config: dict[str, Any], module_directory: Path) -> bool:
    """Return their `transcode`, which before February 2025 was only in the run's config."""
    for source in (config, run_config):
        if "transcode" in source:
            return bool(source["transcode"])
    # A cfg.json with the key skip_connection is from a version that had transcoders, which were trained on MLPs.
    may_be_mlp_transcoder = "skip_connection" in config and module_directory.name.endswith("mlp")
    if config.get("skip_connection") or may_be_mlp_transcoder:
        raise UserError(
            f"{module_directory} may be an SAE or a transcoder, because no config has the key transcode.",
            f"Copy the run's {RUN_CONFIG_FILE_NAME} to {module_directory.parent}, or create one there with "
            '{"transcode": true} or {"transcode": false}.',
        )
    return False


def _infer_origin(module_name: str, run_config: dict[str, Any], is_transcoder: bool) -> Origin:
    if not re.search(MODULE_NAME_PATTERN, module_name):
        return Origin()
    sites = [f"{module_name}:input", module_name] if is_transcoder else [module_name]
    return build_origin(
        run_config.get("model"),
        sites,
        run_config.get("ctx_len"),
        revision=run_config.get("revision"),
        tokenizer_prefix=True,
    )
