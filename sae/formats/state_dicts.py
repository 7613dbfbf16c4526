"""The reader for ReLU SAEs that were published as a bare state dict, which only the file's name describes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sae.formats.conversion import build_imported_sae, build_origin
from sae.formats.validation import reject_unknown_tensors
from sae.models import SAE
from sae.utils.torch_pickle import load_torch_file


@dataclass(frozen=True, kw_only=True)
class Release:
    """The layout and origin of the files whose names match `file_pattern`."""

    file_pattern: str
    """A regular expression whose named groups fill in `model_name` and `site`."""
    model_name: str
    site: str = "blocks.{layer}.hook_resid_post"
    stored_names: tuple[str, str, str, str]
    """The keys of `w_enc`, `b_enc`, `w_dec` and `b_dec`."""
    transposed_matrix: str = "w_dec"
    """The matrix that is stored as [d_in, latents]."""
    subtracts_b_dec: bool = False
    context_length: int | None = None
    origin_fields: Mapping[str, Any] = field(default_factory=dict)


RELEASES = (
    # Goodfire
    Release(
        file_pattern=r"(?P<model>Llama-3\.1-8B-Instruct|Llama-3\.3-70B-Instruct)-SAE-l(?P<layer>\d+)\.pth?",
        model_name="meta-llama/{model}",
        stored_names=("encoder_linear.weight", "encoder_linear.bias", "decoder_linear.weight", "decoder_linear.bias"),
    ),
    # qresearch
    Release(
        file_pattern=r"DeepSeek-R1-Distill-Llama-8B-SAE-l(?P<layer>\d+)\.pt",
        model_name="deepseek-ai/DeepSeek-R1-Distill-Llama-8B",
        stored_names=("encoder.weight", "encoder.bias", "decoder.weight", "decoder.bias"),
        context_length=1024,
    ),
    # The attention SAEs of Kissane et al.
    Release(
        file_pattern=r"gpt2-small_L(?P<layer>\d+)_Hcat_z_.*\.pt",
        model_name="gpt2",
        site="blocks.{layer}.attn.hook_z",
        stored_names=("W_enc", "b_enc", "W_dec", "b_dec"),
        transposed_matrix="w_enc",
        subtracts_b_dec=True,
        context_length=128,
        origin_fields={"value_bias_folded": True},
    ),
)


def find_release(file_name: str) -> Release | None:
    """Return the release that has a file named `file_name`, if any."""
    return next((release for release in RELEASES if re.fullmatch(release.file_pattern, file_name)), None)


def read_sae(path: Path, release: Release) -> SAE:
    """Read the state dict at `path`, a file of `release`."""
    stored = dict(load_torch_file(path))
    name_pairs = zip(("w_enc", "b_enc", "w_dec", "b_dec"), release.stored_names, strict=True)
    tensors = {name: stored.pop(stored_name) for name, stored_name in name_pairs}
    tensors[release.transposed_matrix] = tensors[release.transposed_matrix].T
    reject_unknown_tensors(path, stored)

    model = build_imported_sae("l1", tensors, subtracts_b_dec=release.subtracts_b_dec)
    file_name = re.fullmatch(release.file_pattern, path.name)
    name_parts = file_name.groupdict() if file_name else {}
    model.origin_record = build_origin(
        release.model_name.format_map(name_parts),
        [release.site.format_map(name_parts)],
        release.context_length,
        prepend_bos=True,
        **release.origin_fields,
    )
    return model
