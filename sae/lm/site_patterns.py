"""Site names that stand for one site in every block: "all", or `all` in place of a block index, as in "h.all.mlp"."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sae.config.schemas import CaptureConfig
from sae.errors import UserError
from sae.lm.hook_points import count_blocks, get_model_type
from sae.lm.lens_names import get_lens_table
from sae.lm.loading import load_meta_model

MLP_INPUT_PATTERN = "blocks.all.mlp.hook_in"
"""The tensor that the MLP module receives, after its normalization layer's gain and bias."""
MLP_OUTPUT_PATTERN = "blocks.all.hook_mlp_out"
"""The tensor that the MLP sublayer adds to the residual stream, after any normalization of its output."""

_WILDCARD = re.compile(r"(?<![^.])all(?![^.:])")


def expand_site_patterns(config: CaptureConfig) -> CaptureConfig:
    """Return `config` with each pattern replaced by its sites, in block order. No weights are loaded."""
    if not any(_WILDCARD.search(site) for site in config.sites):
        return config
    model = load_meta_model(config.model, config.revision)
    block_count = count_blocks(model)
    if block_count == 0:
        raise UserError(
            f"The blocks of {config.model} cannot be identified, so `all` cannot be expanded.",
            "List the module paths after --site.",
        )
    if MLP_OUTPUT_PATTERN in config.sites:
        _check_mlp_output_known(model)
    target_sites = config.target_site and _expand_patterns(config.target_site, block_count)
    return replace(config, site=_expand_patterns(config.site, block_count), target_site=target_sites)


def _expand_patterns(sites: Sequence[str], block_count: int) -> tuple[str, ...]:
    expanded_sites = []
    for site in sites:
        if _WILDCARD.search(site):
            expanded_sites += [_WILDCARD.sub(str(index), site) for index in range(block_count)]
        else:
            expanded_sites.append(site)
    return tuple(expanded_sites)


def _check_mlp_output_known(model: Any) -> None:
    model_type = get_model_type(model)
    if "hook_mlp_out" not in get_lens_table(model_type):
        raise UserError(
            f"For the model type {model_type}, it is unknown which tensor the MLP adds to the residual stream.",
            "Name the modules, as in --site layers.all.mlp:input --target-site layers.all.mlp.",
        )
