"""Convert per-layer transcoders or a cross-layer transcoder to a circuit-tracer directory."""

import re
from pathlib import Path
from typing import Any

import torch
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
    WEIGHTS_FILE_TEMPLATE,
)
from sae.formats.conversion import fold_input_shift
from sae.formats.saelens.hook_names import get_site_lens_name
from sae.models import SAE, CrossLayerTranscoder, SAESet
from sae.origin import Origin
from sae.utils.filesystem import write_bytes_atomic
from sae.utils.tensor_io import write_safetensors

FORMAT_NAME = "circuit-tracer"
RELU_ARCHITECTURE = "l1"
THRESHOLD_ARCHITECTURES = ("jumprelu", "batchtopk", "matryoshka")
"""At inference, each of these is a JumpReLU."""
INPUT_HOOKS = ("mlp.hook_in", "hook_resid_mid")
OUTPUT_HOOK = "hook_mlp_out"
TRAINING_REMEDY = "Train with --transcoders per-layer or cross-layer, and pass the whole run."


def write_transcoders(model: SAE | SAESet, directory: Path) -> None:
    """Write `model` to `directory`. Raise UserError if circuit-tracer cannot represent it."""
    check_exportable(model)
    if isinstance(model, SAESet):
        _write_per_layer_weights(model, directory)
    elif isinstance(model, CrossLayerTranscoder):
        _write_cross_layer_weights(model, directory)
    config: dict[str, Any] = {
        "model_name": get_model_name(model.origin_record),
        "model_kind": PER_LAYER_KIND if isinstance(model, SAESet) else CROSS_LAYER_KIND,
        "feature_input_hook": _resolve_input_hook(model),
        "feature_output_hook": OUTPUT_HOOK,
        # circuit-tracer ignores this key.
        "origin": model.origin_record.to_dict(),
    }
    write_bytes_atomic(directory / CONFIG_FILE_NAME, yaml.safe_dump(config, sort_keys=False).encode())


def check_exportable(model: SAE | SAESet) -> None:
    """Raise UserError if circuit-tracer cannot represent `model`."""
    if not (isinstance(model, SAESet | CrossLayerTranscoder) and model.layout.is_transcoder):
        raise UserError("circuit-tracer needs a transcoder for every block's MLP, which this is not.", TRAINING_REMEDY)
    members = model.values() if isinstance(model, SAESet) else [model]
    for member in members:
        if member.name not in (RELU_ARCHITECTURE, *THRESHOLD_ARCHITECTURES):
            raise UserError(
                f"circuit-tracer would not reproduce the activations of {member.name} transcoders.",
                "Train with --arch jumprelu or --arch batchtopk.",
            )
    if any(member.row_norm for member in members) or any(site.centred for site in model.origin_record.sites):
        raise UserError("circuit-tracer cannot normalize or centre each row of activations.", TRAINING_REMEDY)
    if len(set(model.layout.sites)) > 1 or len({(member.latents, member.w_skip is None) for member in members}) > 1:
        raise UserError(
            "circuit-tracer needs one width, one number of latents, and a skip connection in all layers or in none.",
            TRAINING_REMEDY,
        )
    _resolve_input_hook(model)


def list_limitations(model: SAE | SAESet) -> list[str]:
    """Return the ways in which circuit-tracer may treat `model` differently."""
    limitations = []
    if isinstance(model, CrossLayerTranscoder) and model.w_skip is not None:
        limitations.append(
            "This cross-layer transcoder has skip connections. Use a version of circuit-tracer whose `load_clt` reads "
            "`W_skip_0`, and check that `model.skip_transcoder` is true."
        )
    if model.origin_record.inputs[0].prepend_bos is False:
        limitations.append("circuit-tracer starts every prompt with a special token, but training used none.")
    return limitations


def get_model_name(origin: Origin) -> str | None:
    """Return the language model's name in TransformerLens, which names GPT-2 and DistilGPT-2 without their owners."""
    model_name = origin.inputs[0].model
    return model_name and re.sub(r"^(openai-community|distilbert)/", "", model_name)


def _resolve_input_hook(model: SAE | SAESet) -> str:
    """Return their `feature_input_hook`. Raise UserError unless layer `i` maps the MLP of block `i`, for every `i`."""
    names = [get_site_lens_name(site) for site in model.origin_record.sites]
    layers = range(len(model.layout.inputs))
    for input_hook in INPUT_HOOKS:
        if names == [f"blocks.{layer}.{hook}" for hook in (input_hook, OUTPUT_HOOK) for layer in layers]:
            return input_hook
    sites = ", ".join(str(site.site or "unknown") for site in model.origin_record.sites)
    raise UserError(
        f"circuit-tracer needs transcoders from blocks.N.{INPUT_HOOKS[0]} to blocks.N.{OUTPUT_HOOK} for every N from "
        f"0, but the sites are: {sites}.",
        TRAINING_REMEDY,
    )


def _write_per_layer_weights(model: SAESet, directory: Path) -> None:
    for layer, member in enumerate(model.values()):
        tensors = _fold_centre(member.centre, member.w_enc, member.b_enc, member.b_dec, member.w_skip)
        tensors["W_dec"] = _to_float32(member.w_dec)
        if member.name in THRESHOLD_ARCHITECTURES:
            tensors[THRESHOLD_KEY] = _to_float32(member.floor())
        write_safetensors(directory / WEIGHTS_FILE_TEMPLATE.format(layer), tensors)


def _write_cross_layer_weights(model: CrossLayerTranscoder, directory: Path) -> None:
    centres = model.centre.chunk(model.layer_count)
    decoder_biases = model.b_dec.chunk(model.layer_count)
    for layer, (centre, b_dec) in enumerate(zip(centres, decoder_biases, strict=True)):
        latents = model.get_latent_slice(layer)
        tensors = _fold_centre(centre, model.get_encoder(layer), model.b_enc[latents], b_dec, model.get_skip(layer))
        if "W_skip" in tensors:
            # Unlike their per-layer transcoders, this class computes `x @ W_skip`.
            tensors["W_skip"] = tensors["W_skip"].T.contiguous()
        if model.name in THRESHOLD_ARCHITECTURES:
            tensors["threshold"] = _to_float32(model.floor()[latents])
        encoder_tensors = {f"{name}_{layer}": tensor for name, tensor in tensors.items()}
        write_safetensors(directory / ENCODER_FILE_TEMPLATE.format(layer), encoder_tensors)

        blocks = [_to_float32(model.get_decoder(layer, target)) for target in range(layer, model.layer_count)]
        write_safetensors(directory / DECODER_FILE_TEMPLATE.format(layer), {f"W_dec_{layer}": torch.stack(blocks, 1)})


def _fold_centre(
    centre: Tensor, w_enc: Tensor, b_enc: Tensor, b_dec: Tensor, w_skip: Tensor | None
) -> dict[str, Tensor]:
    """Return one layer's tensors that depend on its input, under their names, with `centre` folded into the biases."""
    shift = -_to_float32(centre)
    tensors = {"W_enc": _to_float32(w_enc), "b_dec": _to_float32(b_dec)}
    tensors["b_enc"] = fold_input_shift(_to_float32(b_enc), tensors["W_enc"], shift)
    if w_skip is not None:
        tensors["W_skip"] = _to_float32(w_skip)
        tensors["b_dec"] = fold_input_shift(tensors["b_dec"], tensors["W_skip"], shift)
    return tensors


def _to_float32(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32).contiguous()
