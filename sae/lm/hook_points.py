"""Resolution of a site name to a hook point: a module, and which of its tensors to hook.

A site name is a block index ("6"), a module path ("h.6.mlp" or "h.6.mlp:input"), or a TransformerLens name
("blocks.6.hook_resid_pre"). `lens_names` has the TransformerLens names of each model family.
"""

import re
from dataclasses import dataclass
from typing import Any, Literal, cast

from torch import nn

from sae.errors import UserError, format_suggestion
from sae.lm.lens_names import EMBEDDING_HOOK, get_lens_table

INPUT_SUFFIX = ":input"
MAX_LISTED_MODULES = 100
TEXT_MODEL_PREFIX = "language_model."
"""The path of the text model within a multimodal model."""
SCALED_EMBEDDING_MODEL_TYPES = ("gemma", "gemma2")
"""`hook_embed` follows their scaling by sqrt(width), which transformers 5.0 applies outside the embedding module."""

Side = Literal["input", "output", "normalised"]
"""Stored in origins. "normalised" is a normalization layer's output before its gain and bias."""


@dataclass(frozen=True)
class HookPoint:
    """One tensor of the forward pass: the given `side` of the submodule at the path `module`."""

    module: str
    side: Side


_BLOCK_SITE_PATTERN = re.compile(r"(?:[A-Za-z_][\w.]*?\.)??(?P<block>\d+)(?:\.|(?=:)|$)(?P<relative_site>.*)")
_NON_TEXT_TOWER_PATTERN = re.compile(r"vis|audio")
_NESTED_LIST_PATTERN = re.compile(r"\.\d+\.")


def resolve_hook_point(model: Any, site: str) -> HookPoint:
    """Return the hook point that `site` names in a Hugging Face model, or raise UserError with the valid names."""
    if site == EMBEDDING_HOOK:
        return _get_embedding_hook_point(model)
    hook_points: dict[str, HookPoint] = {}
    for path in _list_module_paths(model):
        hook_points[path] = HookPoint(path, "output")
        hook_points[path + INPUT_SUFFIX] = HookPoint(path, "input")
    for block_index, block_path in enumerate(_list_block_paths(model)):
        hook_points[str(block_index)] = HookPoint(block_path, "output")
        for hook_name, hook_point in _get_block_hook_points(model, block_path).items():
            hook_points[f"blocks.{block_index}.{hook_name}"] = hook_point

    # A model with a head has the same modules under a prefix, as in transformer.h.6, and so has a multimodal model.
    base_site = site.removeprefix(f"{model.base_model_prefix}.")
    for candidate in (site, base_site, TEXT_MODEL_PREFIX + base_site, base_site.removeprefix(TEXT_MODEL_PREFIX)):
        if candidate in hook_points:
            return hook_points[candidate]

    suggestion = "" if site.isdigit() else format_suggestion(site, hook_points)
    raise UserError(f"The model has no site {site!r}.", f"{suggestion}Valid sites:\n{_format_valid_sites(model)}")


def resolve_module_hook_point(module: nn.Module, site: str) -> HookPoint:
    """Like `resolve_hook_point`, for any module. Outside Hugging Face models, only module paths are valid."""
    if hasattr(module, "base_model_prefix"):
        return resolve_hook_point(module, site)
    path = site.removesuffix(INPUT_SUFFIX)
    valid_paths = [name for name, _ in module.named_modules() if name]
    if path not in valid_paths:
        raise UserError(
            f"The module has no submodule {path!r}.",
            f"{format_suggestion(path, valid_paths)}Valid sites: {', '.join(valid_paths[:MAX_LISTED_MODULES])}.",
        )
    return HookPoint(path, "output" if path == site else "input")


def split_block_site(site: str) -> tuple[int, str] | None:
    """Return the block index in `site` and the rest of the name: "h.6.mlp:input" gives (6, "mlp:input").

    The result is None for a site outside the blocks.
    """
    match = _BLOCK_SITE_PATTERN.fullmatch(site)
    return None if match is None else (int(match["block"]), match["relative_site"])


def infer_transformer_lens_name(path: str, *, model_type: str | None) -> str | None:
    """Convert a module path to a full TransformerLens name without loading the model.

    Args:
        path: A module path such as "h.6.mlp", optionally followed by ":input".
        model_type: That of the text model's config, or None if it is unknown.

    Returns:
        A name such as "blocks.6.hook_mlp_out", or None if no hook is known to hold the same tensor.
    """
    block_site = split_block_site(path)
    if block_site is None or _NON_TEXT_TOWER_PATTERN.search(path):
        return None
    block_index, relative_site = block_site
    for hook_name, relative_sites in get_lens_table(model_type).items():
        if relative_site in relative_sites:
            return f"blocks.{block_index}.{hook_name}"
    return None


def get_transformer_lens_name(model: Any, site: str) -> str | None:
    """Return the TransformerLens name of `site` without its block, such as "hook_mlp_out", if it has one."""
    if site == EMBEDDING_HOOK:
        return site
    hook_point = resolve_hook_point(model, site)
    for block_path in _list_block_paths(model):
        names = [name for name, point in _get_block_hook_points(model, block_path).items() if point == hook_point]
        if names:
            # hook_resid_mid and hook_mlp_in are one tensor, but only the former is written to the residual stream.
            return next((name for name in names if site.endswith(name)), names[0])
    return None


def get_block_input(model: Any, hook_point: HookPoint) -> HookPoint:
    """Return the input of the block that contains `hook_point`."""
    for block_path in _list_block_paths(model):
        if f"{hook_point.module}.".startswith(f"{block_path}."):
            return HookPoint(block_path, "input")
    raise UserError(f"The module {hook_point.module} is not within a block.", "Check the SAE's site.")


def count_blocks(model: Any) -> int:
    """Return the number of blocks of the text model, or 0 if they cannot be identified."""
    return len(_list_block_paths(model))


def get_model_type(model: Any) -> str:
    """Return the `model_type` of a Hugging Face model or, if it is multimodal, of its text model."""
    return model.config.get_text_config().model_type


def _get_embedding_hook_point(model: Any) -> HookPoint:
    if get_model_type(model) in SCALED_EMBEDDING_MODEL_TYPES:
        return HookPoint(_list_block_paths(model)[0], "input")
    embedding = model.get_input_embeddings()
    return HookPoint(next(path for path, module in model.named_modules() if module is embedding), "output")


def _list_module_paths(model: nn.Module) -> list[str]:
    """Return the paths of the submodules that can be called."""
    return [path for path, module in model.named_modules() if path and not isinstance(module, nn.ModuleList)]


def _list_block_paths(model: Any) -> list[str]:
    """Return the paths of the text model's blocks, or an empty list if they cannot be identified unambiguously."""
    block_count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    candidates = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
        and len(module) == block_count
        and not _NON_TEXT_TOWER_PATTERN.search(path)
        and not _NESTED_LIST_PATTERN.search(path)
    }
    if len(candidates) != 1:
        return []
    [(list_path, blocks)] = candidates.items()
    return [f"{list_path}.{index}" for index in range(len(blocks))]


def _get_block_hook_points(model: Any, block_path: str) -> dict[str, HookPoint]:
    """Return the hook points of one block, keyed by TransformerLens name."""
    submodule_paths = {path for path, _ in model.get_submodule(block_path).named_modules()}
    hook_points: dict[str, HookPoint] = {}
    for hook_name, relative_sites in get_lens_table(get_model_type(model)).items():
        for relative_site in relative_sites:
            path, _, side = relative_site.partition(":")
            if path in submodule_paths:
                module_path = f"{block_path}.{path}".removesuffix(".")
                hook_points.setdefault(hook_name, HookPoint(module_path, cast(Side, side or "output")))
    return hook_points


def _format_valid_sites(model: Any) -> str:
    # Replacing the block index with N lists each module once, not once per block.
    path_patterns = dict.fromkeys(re.sub(r"\.\d+(?=\.|$)", ".N", path, count=1) for path in _list_module_paths(model))
    paths_line = f"  module paths, with {INPUT_SUFFIX} added for the module's input: {', '.join(path_patterns)}"
    block_paths = _list_block_paths(model)
    if not block_paths:
        return paths_line
    lens_names = [EMBEDDING_HOOK, *(f"blocks.N.{name}" for name in _get_block_hook_points(model, block_paths[0]))]
    blocks_line = f"  block indices N: 0 to {len(block_paths) - 1}"
    lens_line = f"  TransformerLens names: {', '.join(lens_names)}"
    return "\n".join([blocks_line, paths_line, lens_line])
