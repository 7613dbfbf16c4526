"""The reader for DeepMind's Gemma Scope: JumpReLU weights in an `.npz` file, whose path identifies the site."""

import math
from pathlib import Path
from zipfile import ZipFile, ZipInfo

import numpy as np
import torch
from torch import Tensor

from sae.formats.conversion import build_imported_sae, build_origin, fold_activation_scale, pop_decoder_scale
from sae.formats.releases import search_path
from sae.formats.validation import reject_unknown_tensors
from sae.models import SAE

WEIGHTS_FILE_NAME = "params.npz"
CONTEXT_LENGTH = 1024
HOOK_BY_SITE_TYPE = {
    "res": "hook_resid_post",
    "mlp": "hook_mlp_out",
    "att": "attn.hook_z",
    "transcoders": "hook_mlp_out",
}
RELEASE_PATTERN = rf"gemma-scope-(?P<size>\d+b)-(?P<variant>pt|it)-(?P<site_type>{'|'.join(HOOK_BY_SITE_TYPE)})"
MAX_DEFLATE_RATIO = 1032
"""The highest compression ratio that DEFLATE can reach."""


def read_sae(path: Path) -> SAE:
    """Read the archive at `path`. The origin is empty unless the path contains the release's name."""
    stored = _read_arrays(path)
    tensors = {name: stored.pop(name) for name in ("w_enc", "w_dec", "b_enc", "b_dec", "threshold")}
    tensors["w_enc"] = tensors["w_enc"].T
    tensors["w_dec"] = pop_decoder_scale(stored, tensors["w_dec"])
    reject_unknown_tensors(path, stored)
    release = search_path(RELEASE_PATTERN, path)
    is_transcoder = release is not None and release["site_type"] == "transcoders"
    model = build_imported_sae("jumprelu", tensors, subtracts_b_dec=False, is_transcoder=is_transcoder)
    if release is None:
        return model

    layer = search_path(RELEASE_PATTERN + r".*/layer_(?P<layer>\d+)/", path)
    if layer is not None:
        hooks = [HOOK_BY_SITE_TYPE[release["site_type"].lower()]]
        if is_transcoder:
            hooks.insert(0, "ln2.hook_normalized")
        sites = [f"blocks.{layer['layer']}.{hook}" for hook in hooks]
    elif search_path(RELEASE_PATTERN + ".*/embedding/", path):
        # It was trained on raw embeddings, which Gemma multiplies by sqrt(d_in) before the first block.
        fold_activation_scale(model, model.width**-0.5)
        sites = ["blocks.0.hook_resid_pre"]
    else:
        return model
    suffix = "-it" if release["variant"] == "it" else ""
    model_name = f"google/gemma-2-{release['size']}{suffix}"
    model.origin_record = build_origin(model_name, sites, CONTEXT_LENGTH, prepend_bos=True)
    return model


def _read_arrays(path: Path) -> dict[str, Tensor]:
    """Return the archive's arrays by lowercase name."""
    with np.load(path, allow_pickle=False) as file:
        for entry in file.zip.infolist():
            _validate_npz_header(file.zip, entry)
        return {name.lower(): torch.as_tensor(file[name]) for name in file}


def _validate_npz_header(archive: ZipFile, entry: ZipInfo) -> None:
    """Raise ValueError if the array's header declares more bytes than `entry` has. NumPy would allocate them."""
    with archive.open(entry) as array_file:
        version = np.lib.format.read_magic(array_file)
        if version == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(array_file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(array_file)
    max_bytes = min(entry.file_size, MAX_DEFLATE_RATIO * entry.compress_size)
    if math.prod(shape) * dtype.itemsize > max_bytes:
        raise ValueError(f"{entry.filename} declares shape {shape}, which exceeds the file size")
