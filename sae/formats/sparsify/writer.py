"""Convert an `SAE` to a sparsify directory."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sae.errors import UserError
from sae.formats.conversion import fold_input_shift, get_float32_state, write_config
from sae.formats.sparsify.schema import CONFIG_FILE_NAME, SUPPORTED_ARCHITECTURES, WEIGHTS_FILE_NAME
from sae.models import SAE
from sae.origin import Origin
from sae.utils.tensor_io import write_safetensors

UNIT_NORM_TOLERANCE = 1e-3
LATER_BLOCK_PATTERN = r"(?P<blocks>(?:\D+\.)?(?:h|layers))\.(?P<index>[1-9]\d*)"
"""The module path of any block but the first."""


def write_sae(model: SAE, directory: Path) -> None:
    """Write `model` to `directory`. Raise UserError if sparsify cannot represent it."""
    check_exportable(model)
    tensors = _convert_to_sparsify_tensors(model)
    has_unit_norm_decoder = torch.allclose(tensors["W_dec"].norm(dim=1), torch.ones(()), atol=UNIT_NORM_TOLERANCE)
    config: dict[str, Any] = {
        "d_in": model.width,
        "num_latents": model.latents,
        "activation": model.name,
        "k": model.options["l0"],
        "transcode": model.layout.is_transcoder,
        "skip_connection": model.w_skip is not None,
        # If this is true, their trainer rescales the decoder, which would change the output of any other SAE.
        "normalize_decoder": has_unit_norm_decoder,
        # sparsify ignores this key.
        "origin": model.origin_record.to_dict(),
    }
    write_safetensors(directory / WEIGHTS_FILE_NAME, tensors)
    write_config(directory / CONFIG_FILE_NAME, config)


def check_exportable(model: SAE) -> None:
    """Raise UserError if sparsify cannot represent `model`."""
    remedy = "Try --format saelens."
    if model.name not in SUPPORTED_ARCHITECTURES:
        raise UserError(f"sparsify has only topk and groupmax, not {model.name}.", remedy)
    if len(model.layout.inputs) > 1 or model.layout.outputs != model.layout.inputs:
        raise UserError(
            f"sparsify requires one input and one output site of the same width, but the width is {model.layout}.",
            remedy,
        )
    if model.row_norm:
        raise UserError(f"sparsify has no per-row normalization, but row_norm is {model.row_norm!r}.", remedy)
    if any(site.centred or site.head is not None for site in model.origin_record.sites):
        raise UserError("sparsify cannot centre its input or select one attention head.", remedy)
    if any(site.value_bias_folded for site in model.origin_record.sites):
        raise UserError("sparsify cannot remove the value bias, as TransformerLens did for this SAE.", remedy)


def list_limitations(model: SAE) -> list[str]:
    """Return the ways in which sparsify treats the site differently."""
    origin = model.origin_record
    if any(site.module is None for site in origin.sites) or find_hookpoint(origin) is not None:
        return []
    site_names = " to ".join(str(site.site) for site in origin.sites)
    return [
        f"No sparsify hookpoint corresponds to {site_names}: its autoencoders read a module's output, and its "
        "transcoders map one module's input to its output. Pass the activations to the SAE yourself."
    ]


def find_hookpoint(origin: Origin) -> str | None:
    """Return the module at which sparsify's trainer sees the tensors of `origin`, or None if there is none."""
    site = origin.inputs[0]
    if origin.targets:
        target = origin.targets[0]
        maps_input_to_output = (site.side, target.side) == ("input", "output") and site.module == target.module
        return site.module if maps_input_to_output else None
    if site.side == "output":
        return site.module
    # A block's input is the output of the previous block.
    block = re.fullmatch(LATER_BLOCK_PATTERN, site.module or "")
    if block is None or site.side != "input":
        return None
    return f"{block['blocks']}.{int(block['index']) - 1}"


def _convert_to_sparsify_tensors(model: SAE) -> dict[str, Tensor]:
    """Return their state dict, with `centre` folded into the biases."""
    state = get_float32_state(model)
    centre = state["centre"]
    tensors = {"encoder.weight": state["w_enc"], "W_dec": state["w_dec"], "b_dec": state["b_dec"]}
    if "w_skip" in state:
        tensors["W_skip"] = state["w_skip"]
        tensors["b_dec"] = fold_input_shift(state["b_dec"], state["w_skip"], -centre)
    encoder_shift = -centre if model.layout.is_transcoder else tensors["b_dec"] - centre
    tensors["encoder.bias"] = fold_input_shift(state["b_enc"], state["w_enc"], encoder_shift)
    return tensors
