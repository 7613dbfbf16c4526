"""Functions shared by the converters between other frameworks' files and `SAE`."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sae.formats.model_aliases import resolve_model_alias
from sae.layout import Layout
from sae.models import SAE, get_architecture
from sae.models.base import WEIGHT_MATRIX_NAMES
from sae.origin import Origin, SiteOrigin
from sae.utils.filesystem import write_bytes_atomic
from sae.utils.json_io import read_json
from sae.utils.tensors import compute_min_max, copy_matrix

FLOAT64_CHUNK_ELEMENTS = 2**18
"""The number of weight elements that `fold_input_shift` converts to float64 at a time."""


def validate_weight_shapes(tensors: Mapping[str, Tensor]) -> tuple[int, int, int]:
    """Return `(latents, d_in, d_out)`. Raise ValueError if the weight matrices disagree on them.

    Call this before constructing an SAE: it ensures that the SAE allocates no more than the file contains.
    """
    latent_count, input_width = tensors.get("w_enc", tensors["w_dec"]).shape
    decoder_row_count, output_width = tensors["w_dec"].shape
    is_skip_valid = "w_skip" not in tensors or tensors["w_skip"].shape == (output_width, input_width)
    if latent_count != decoder_row_count or min(latent_count, input_width, output_width) == 0 or not is_skip_valid:
        shapes = [f"{name} {list(tensors[name].shape)}" for name in ("w_enc", "w_dec", "w_skip") if name in tensors]
        raise ValueError(f"its weight shapes are empty or inconsistent: {', '.join(shapes)}")
    return latent_count, input_width, output_width


def check_weights_finite(tensors: Mapping[str, Tensor]) -> None:
    """Raise ValueError if a weight is NaN or infinite. An infinite threshold is valid: it disables a latent."""
    for name, tensor in tensors.items():
        if name != "threshold" and not compute_min_max(tensor).isfinite().all():
            raise ValueError(f"{name} contains NaN or infinity")


def assign_state_dict(model: SAE, tensors: Mapping[str, Tensor]) -> None:
    """Like `model.load_state_dict(tensors)`, but the model takes ownership of the contiguous `w_enc` and `w_dec`."""
    for name, parameter in model.named_parameters():
        if name in WEIGHT_MATRIX_NAMES and name in tensors and tensors[name].shape == parameter.shape:
            parameter.data = tensors[name].to(parameter)
    model.load_state_dict(tensors)  # torch skips the copy of a tensor to itself.


def build_imported_sae(
    arch: str,
    tensors: Mapping[str, Any],
    *,
    subtracts_b_dec: bool,
    is_transcoder: bool = False,
    k: int | None = None,
    row_norm: str | None = None,
) -> SAE:
    """Build a float32 SAE from another framework's weights.

    Args:
        arch: The name of the equivalent architecture.
        tensors: Tensors or arrays, with the names and shapes of `SAE.state_dict()`, without `centre`.
        subtracts_b_dec: Whether the framework's encoder reads `x - b_dec` instead of `x`.
        is_transcoder: Whether the decoder predicts another site.
        k: The number of active latents of a top-k architecture.
        row_norm: The value of `SAE.row_norm`.

    Raises:
        ValueError: The shapes are inconsistent, a weight is not finite, or `k` is out of range.
    """
    state = {name: torch.as_tensor(tensor).float() for name, tensor in tensors.items() if tensor is not None}
    latent_count, input_width, output_width = validate_weight_shapes(state)
    if k is not None and not (0 < k <= latent_count and k == int(k)):
        raise ValueError(f"k is {k}, but must be an integer from 1 to {latent_count}")
    check_weights_finite(state)

    has_skip = "w_skip" in state
    state["centre"] = torch.zeros(input_width)
    if subtracts_b_dec and has_skip:
        # Their skip connection reads `x` and ours reads `x - centre`, so `centre` must stay zero.
        state["b_enc"] = fold_input_shift(state["b_enc"], state["w_enc"], -state["b_dec"])
    elif subtracts_b_dec:
        state["centre"] = state["b_dec"]

    if arch == "jumprelu":
        # They apply a ReLU before the threshold, so a negative threshold is equivalent to zero.
        state["threshold"] = state["threshold"].clamp_min(0).expand(latent_count)
    elif k is not None:
        state["threshold"] = torch.zeros(())

    options = {} if k is None else {"l0": int(k)}
    layout = Layout((input_width,), (output_width,) if is_transcoder else ())
    model = get_architecture(arch)(layout, latent_count, skip=has_skip, **options)
    # The source may be a memory-mapped file, which must not back the model.
    state |= {name: copy_matrix(state[name].detach()) for name in WEIGHT_MATRIX_NAMES if name in state}
    assign_state_dict(model, state)
    model.row_norm = row_norm
    return model


def fold_input_shift(bias: Tensor, weight: Tensor, shift: Tensor) -> Tensor:
    """Return `bias + weight @ shift`: the bias with which a linear layer maps `x` as it formerly mapped `x + shift`.

    The sum is in float64, because `shift` can be much larger than the standard deviation of the data.

    Args:
        bias: [outputs].
        weight: [outputs, inputs].
        shift: [inputs].
    """
    chunk_size = max(1, FLOAT64_CHUNK_ELEMENTS // len(shift))
    offsets = [chunk.double() @ shift.double() for chunk in weight.split(chunk_size)]
    return (bias.double() + torch.cat(offsets)).float()


@torch.no_grad()
def fold_activation_scale(model: SAE, scale: float) -> None:
    """Convert an SAE of `x * scale` into the SAE of `x` that has the same latents, in place."""
    if not 0 < scale < math.inf:
        raise ValueError(f"its activation scale is {scale}, but must be positive and finite")
    model.w_enc.mul_(scale)
    model.w_dec.div_(scale)
    model.b_dec.div_(scale)
    model.centre.div_(scale)


def pop_decoder_scale(stored: dict[str, Tensor], decoder: Tensor) -> Tensor:
    """Remove the per-latent factor of early SAELens versions from `stored`, and return `decoder` times it."""
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in stored:
            decoder = decoder.float() * stored.pop(name)[:, None]
    return decoder


def build_origin(
    model_name: str | None, sites: Sequence[str | None], context_length: int | None, **origin_fields: Any
) -> Origin:
    """Build the origin of an imported SAE.

    Args:
        model_name: A hub id, a TransformerLens alias or a path.
        sites: The input site, followed by the target site of a transcoder. None is an unknown site.
        context_length: None if the files do not state it.
        **origin_fields: Other fields of `SiteOrigin`, which apply to every site.
    """
    model = resolve_model_alias(model_name)
    input_site, *targets = (
        SiteOrigin(model=model, site=site, context=context_length, **origin_fields) for site in sites
    )
    return Origin((input_site,), tuple(targets))


def read_optional_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty dictionary if the file does not exist."""
    return read_json(path) if path.exists() else {}


def get_float32_state(model: SAE) -> dict[str, Tensor]:
    """Return `model.state_dict()` as float32 CPU tensors, which may share memory with the model."""
    return {name: tensor.to("cpu", torch.float32) for name, tensor in model.state_dict().items()}


def write_config(path: Path, config: Mapping[str, Any]) -> None:
    """Write another framework's JSON config file atomically."""
    write_bytes_atomic(path, json.dumps(config, indent=1).encode())
