"""Comparison of site names without loading the model: "6", "h.6" and "blocks.7.hook_resid_pre" are one tensor."""

import re

from sae.lm.hook_points import split_block_site
from sae.lm.lens_names import EMBEDDING_HOOK, LensTable, list_candidate_tables

TensorKey = tuple[int | None, str]
"""A block index, or None outside the blocks, and the name of a tensor."""

BLOCK_INPUT_SITES = ("hook_resid_pre", "ln_1:input", "input_layernorm:input")
FINAL_NORM_INPUT = "norm:input"
FINAL_NORM_INPUT_SITES = (FINAL_NORM_INPUT, "ln_f:input", "final_layer_norm:input")
EMBEDDING_SITES = (EMBEDDING_HOOK, "wte", "embed_tokens", "embed_in")
FIRST_BLOCK_INPUT: TensorKey = (-1, "hook_resid_post")
HEAD_PREFIX_PATTERN = re.compile(r"^((model|transformer|gpt_neox|language_model)\.)+")
"""What a head or a multimodal wrapper adds to the module paths of a text model."""


def may_be_same_site(first_site: str, second_site: str, model_type: str | None) -> bool:
    """Return False if the two sites are different tensors. If `model_type` is None, every family is considered."""
    for table in list_candidate_tables(model_type):
        first_keys = _list_tensor_keys(first_site, table, model_type)
        second_keys = _list_tensor_keys(second_site, table, model_type)
        if not first_keys.isdisjoint(second_keys):
            return True
        # The final norm reads the output of the last block, whose index is unknown without the model.
        if {"hook_resid_post", FINAL_NORM_INPUT} <= {name for _, name in first_keys | second_keys}:
            return True
    return False


def _list_tensor_keys(site: str, table: LensTable, model_type: str | None) -> set[TensorKey]:
    """Return every key under which the tensor at `site` is known."""
    block_site = split_block_site(site)
    if block_site is None:
        return _list_keys_outside_blocks(HEAD_PREFIX_PATTERN.sub("", site), model_type)

    block_index, relative_site = block_site
    names = {relative_site}
    for hook_name, relative_sites in table.items():
        if relative_site == hook_name or relative_site in relative_sites:
            names.update((hook_name, *relative_sites))
    if names.isdisjoint(BLOCK_INPUT_SITES):
        return {(block_index, name) for name in names}
    return {(block_index - 1, "hook_resid_post")}


def _list_keys_outside_blocks(site: str, model_type: str | None) -> set[TensorKey]:
    if site in FINAL_NORM_INPUT_SITES:
        return {(None, FINAL_NORM_INPUT)}
    if site not in EMBEDDING_SITES:
        return {(None, site)}
    # GPT-2 adds position embeddings before its first block.
    return {(None, EMBEDDING_HOOK)} if model_type == "gpt2" else {(None, EMBEDDING_HOOK), FIRST_BLOCK_INPUT}
