"""The reader for the dictionary_learning package of Marks et al.: an `ae.pt` state dict and a `config.json`."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sae.errors import UserError
from sae.formats.conversion import build_imported_sae, build_origin
from sae.formats.releases import search_path
from sae.formats.validation import check_declared_shape, check_setting, reject_unknown_tensors, resolve_setting
from sae.models import SAE
from sae.utils.json_io import read_json
from sae.utils.torch_pickle import load_torch_file

CONFIG_FILE_NAME = "config.json"
WEIGHTS_FILE_NAME = "ae.pt"
ARCHITECTURE_BY_CLASS = {
    "AutoEncoder": "l1",
    "GatedAutoEncoder": "gated",
    "AutoEncoderTopK": "topk",
    "JumpReluAutoEncoder": "jumprelu",
    # At inference these apply one threshold to all latents.
    "BatchTopKSAE": "jumprelu",
    "MatryoshkaBatchTopKSAE": "jumprelu",
    "MatroyshkaBatchTopKSAE": "jumprelu",  # The spelling in early versions.
}
CLASS_BY_TRAINER = {
    "StandardTrainer": "AutoEncoder",
    "PAnnealTrainer": "AutoEncoder",
    "GatedSAETrainer": "GatedAutoEncoder",
    "GatedAnnealTrainer": "GatedAutoEncoder",
    "TrainerTopK": "AutoEncoderTopK",
}
"""The default class of each trainer, for a config that has no `dict_class`."""
TRAINING_BUFFER_NAMES = ("k", "threshold", "group_sizes", "group_indices")
"""The top-k classes store all of these that they trained with, but use at most one at inference."""
HOOK_BY_SUBMODULE_PATTERN = {
    "mlp_out": "hook_mlp_out",
    "attn_out": "hook_attn_out",
    "resid_pre": "hook_resid_pre",
    "resid_mid": "hook_resid_mid",
    r"resid_post|resid_out|^resid(ual)?(_layer)?(_?\d+)?$|(^|\.)(layers|h|blocks)\.\d+$": "hook_resid_post",
}
SITE_DIRECTORY_PATTERN = r"/(?P<submodule>\w+?)_layer_{layer}(_checkpoints)?/trainer_\w+$"
"""The directories that their sweep scripts create are named after the submodule."""


def read_sae(path: Path) -> SAE:
    """Read the weights file at `path`, which is in a run directory or in its `checkpoints` subdirectory."""
    directory = path.absolute().parent
    run_directory = directory.parent if directory.name == "checkpoints" else directory
    config = read_json(run_directory / CONFIG_FILE_NAME)
    check_config(config, run_directory)
    trainer_config = config["trainer"]
    class_name = _get_class_name(trainer_config)
    arch = ARCHITECTURE_BY_CLASS[class_name]

    # The backup of an interrupted run nests the weights under "ae", and has not folded in "norm_factor".
    file_contents = dict(load_torch_file(path))
    stored = dict(file_contents.get("ae", file_contents))
    norm_factor = float(file_contents.get("norm_factor") or 1)
    k = _resolve_k(trainer_config, stored, path) if arch == "topk" else None
    tensors = _pop_tensors(stored, arch)
    if "TopK" in class_name:
        stored = {name: tensor for name, tensor in stored.items() if name not in TRAINING_BUFFER_NAMES}
    reject_unknown_tensors(path, stored)

    model = build_imported_sae(arch, tensors, subtracts_b_dec=class_name != "JumpReluAutoEncoder", k=k)
    check_declared_shape(path, model, trainer_config.get("activation_dim"), trainer_config.get("dict_size"))
    model.fold_input_normalization(torch.zeros(model.width), 1 / norm_factor)
    if class_name == "AutoEncoder":
        model.fold_decoder_norms()  # Their loader does the same.
    buffer_config = config.get("buffer") or {}
    site = _infer_site(trainer_config, buffer_config, run_directory)
    model.origin_record = build_origin(
        trainer_config.get("lm_name"), [site], buffer_config.get("ctx_len"), tokenizer_prefix=True
    )
    return model


def check_config(config: dict[str, Any], directory: Path) -> None:
    """Raise UserError if `config` describes an unsupported architecture."""
    check_setting(directory, "dictionary_learning class", _get_class_name(config["trainer"]), ARCHITECTURE_BY_CLASS)


def _get_class_name(trainer_config: dict[str, Any]) -> str:
    if "dict_class" in trainer_config:
        return trainer_config["dict_class"]
    trainer_name = trainer_config["trainer_class"]
    return CLASS_BY_TRAINER.get(trainer_name, trainer_name)


def _resolve_k(trainer_config: dict[str, Any], stored: dict[str, Any], path: Path) -> int:
    """Return the `k` of a TopK SAE. Files from before December 2024 have it only in the config."""
    stored_k = stored["k"].item() if isinstance(stored.get("k"), Tensor) else stored.get("k")
    k = resolve_setting(path, "k", {"its config": trainer_config.get("k"), "its weights": stored_k})
    if k is None:
        raise UserError(f"{path} is a TopK SAE, but no file states k.", f"Add k to the trainer in {CONFIG_FILE_NAME}.")
    return k


def _pop_tensors(stored: dict[str, Any], arch: str) -> dict[str, Tensor]:
    """Remove the weights from `stored`, and return them with our names and shapes."""
    tensors = {"w_enc": stored.pop("W_enc").T if "W_enc" in stored else stored.pop("encoder.weight")}
    if "decoder.weight" in stored:
        tensors["w_dec"] = stored.pop("decoder.weight").T
    else:
        tensors["w_dec"] = _pop_first(stored, "W_dec", "decoder")
    tensors["b_dec"] = _pop_first(stored, "b_dec", "bias", "decoder_bias")
    if arch == "gated":
        tensors["b_enc"] = stored.pop("gate_bias")
        tensors["b_mag"] = stored.pop("mag_bias")
        tensors["r_mag"] = stored.pop("r_mag")
    else:
        tensors["b_enc"] = _pop_first(stored, "b_enc", "encoder.bias")
    if arch == "jumprelu":
        tensors["threshold"] = stored.pop("threshold")
    return tensors


def _pop_first(stored: dict[str, Any], *names: str) -> Tensor:
    """Pop the first of `names` that `stored` has. Their classes have different names for one tensor."""
    return stored.pop(next((name for name in names if name in stored), names[0]))


def _infer_site(trainer_config: dict[str, Any], buffer_config: dict[str, Any], run_directory: Path) -> str | None:
    """Infer the TransformerLens name from the free-text `submodule_name`. Return None if it is ambiguous."""
    layer = trainer_config.get("layer")
    if not isinstance(layer, int) or buffer_config.get("io", "out") != "out":
        return None
    site_directory = search_path(SITE_DIRECTORY_PATTERN.format(layer=layer), run_directory)
    submodule_name = trainer_config.get("submodule_name") or (site_directory["submodule"] if site_directory else "")
    for pattern, hook in HOOK_BY_SUBMODULE_PATTERN.items():
        if re.search(pattern, submodule_name):
            return f"blocks.{layer}.{hook}"
    return None
