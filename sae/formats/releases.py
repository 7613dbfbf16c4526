"""Facts about published SAEs that their own files do not state. The source is the registry of SAELens 6.61."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sae.formats.validation import build_unsupported_error


@dataclass(frozen=True, kw_only=True)
class Corrections:
    """What to change about the SAELens directories of one repository."""

    config: Mapping[str, Any] = field(default_factory=dict)
    """Values that replace those in `cfg.json`."""
    activation_scales: Mapping[str, float] = field(default_factory=dict)
    """The factor by which the activations were multiplied in training, by directory name."""


_CENTRED = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}

CORRECTIONS_BY_REPOSITORY_NAME = {
    "GPT2-Small-SAEs-Reformatted": Corrections(config=_CENTRED),
    "GPT2-Small-Feature-Splitting-Experiment-Layer-8": Corrections(config=_CENTRED),
    "Mistral-7B-Residual-Stream-SAEs": Corrections(config={"normalize_activations": "constant_norm_rescale"}),
    "Gemma-2b-Residual-Stream-SAEs": Corrections(
        activation_scales={"gemma_2b_blocks.12.hook_resid_post_16384": 0.21381938399317255}
    ),
    "gpt2-small-mlp-out-saes": Corrections(
        config=_CENTRED,
        activation_scales={
            "sae_group_gpt2_blocks.0.hook_mlp_out_24576:v1": 1.049317316132615,
            "sae_group_gpt2_blocks.1.hook_mlp_out_24576:v0": 2.3693984005104283,
            "sae_group_gpt2_blocks.2.hook_mlp_out_24576:v0": 1.6411934982190302,
            "sae_group_gpt2_blocks.3.hook_mlp_out_24576:v0": 1.8958522157897557,
            "sae_group_gpt2_blocks.4.hook_mlp_out_24576:v0": 1.81673478700627,
            "sae_group_gpt2_blocks.5.hook_mlp_out_24576:v0": 1.550234472245924,
            "sae_group_gpt2_blocks.6.hook_mlp_out_24576:v0": 1.3237742807210804,
            "sae_group_gpt2_blocks.7.hook_mlp_out_24576:v0": 1.1042905114723296,
            "sae_group_gpt2_blocks.8.hook_mlp_out_24576:v1": 0.9123762783479742,
            "sae_group_gpt2_blocks.9.hook_mlp_out_24576:v0": 0.6955335635232373,
            "sae_group_gpt2_blocks.10.hook_mlp_out_24576:v0": 0.3619728926727644,
            "sae_group_gpt2_blocks.11.hook_mlp_out_24576:v2": 0.2851548652550073,
        },
    ),
}
UNSUPPORTED_FORMAT_BY_PATH_PATTERN = {
    r"temporalSAEs(/|$)": "a temporal SAE, which attends to earlier positions",
    r"befond-checkpoints(/|$)": "a BeFOND SAE, which has no encoder",
    r"gemma-scope-2-.*/crosscoder(/|$)": "a crosscoder of Gemma Scope 2",
    r"^mntss/clt-[^/]+/\d+$|/(W_enc|W_dec|params_layer)_\d+\.safetensors$": (
        "one layer of a cross-layer transcoder, of which only the whole directory can be loaded"
    ),
}


def search_path(pattern: str, path: Path) -> re.Match[str] | None:
    """Search the absolute `path` for `pattern`, ignoring letter case as the hub does.

    Symbolic links are not resolved, because the hub's cache links each file to one that is named by its hash.
    """
    return re.search(pattern, path.absolute().as_posix(), re.IGNORECASE)


def get_corrections(directory: Path) -> Corrections:
    """Return the corrections for `directory`, which may be in a clone of a repository or in the hub's cache."""
    for repository_name, corrections in CORRECTIONS_BY_REPOSITORY_NAME.items():
        if search_path(rf"(/|--){re.escape(repository_name)}/", directory):
            return corrections
    return Corrections()


def reject_unsupported_release(location: str) -> None:
    """Raise UserError if the hub id or POSIX path `location` is that of a known, unsupported format."""
    for pattern, description in UNSUPPORTED_FORMAT_BY_PATH_PATTERN.items():
        if re.search(pattern, location, re.IGNORECASE):
            raise build_unsupported_error(location, description)
