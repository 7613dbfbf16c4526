"""The hook names and the model class with which SAELens reaches the tensors of an SAE's sites."""

from dataclasses import dataclass

from sae.errors import UserError
from sae.lm.hook_points import INPUT_SUFFIX, infer_transformer_lens_name
from sae.origin import Origin, SiteOrigin

MODULE_HOOK_CLASS_NAME = "AutoModelForCausalLM"
"""With this `model_class_name`, a hook name is a module path, and SAELens hooks that module's output."""


@dataclass(frozen=True)
class HookNames:
    """The values of SAELens' `hook_name`, `hook_name_out` and `model_class_name`."""

    input_name: str | None
    output_name: str | None = None
    model_class_name: str | None = None
    """None for TransformerLens names, which both HookedTransformer and TransformerBridge take."""


def resolve_hook_names(origin: Origin) -> HookNames:
    """Return TransformerLens names if every site has one, and otherwise module paths.

    Raises:
        UserError: SAELens has no hook for one of the sites.
    """
    if any(site.site is None or site.tokens is False for site in origin.sites):
        # The activations are not those of a known site of a language model, so there is nothing to translate.
        return HookNames(*(None if site.site is None else str(site.site) for site in origin.sites))

    lens_names = [get_site_lens_name(site) for site in origin.sites]
    if all(lens_names):
        return HookNames(*lens_names)

    if not all(_is_module_output(site) for site in origin.sites):
        site_names = " and ".join(repr(site.site) for site in origin.sites)
        raise UserError(
            f"SAELens cannot hook {site_names} in a model of type {origin.inputs[0].model_type or 'unknown'}: it takes "
            "either TransformerLens names or module outputs, and would run the model without the SAE.",
            "Export it with --format sae or, if the type is unknown, pass --model.",
        )
    input_path, *output_paths = (_get_full_module_path(site) for site in origin.sites)
    return HookNames(input_path, next(iter(output_paths), None), MODULE_HOOK_CLASS_NAME)


def _get_site_path(site: SiteOrigin) -> str:
    """Return the site as a module path if that is recorded and expressible, and otherwise as it was named."""
    if site.module is None or site.side == "normalised":
        return str(site.site)
    return site.module + INPUT_SUFFIX if site.side == "input" else site.module


def get_site_lens_name(site: SiteOrigin) -> str | None:
    """Return the full TransformerLens name of `site`, if it has one, without loading the model."""
    # The module comes first, because some of the names that a user can give, such as hook_mlp_in, are off by default.
    inferred_name = infer_transformer_lens_name(_get_site_path(site), model_type=site.model_type)
    if inferred_name is not None:
        return inferred_name
    if str(site.site).isdigit():
        return f"blocks.{site.site}.hook_resid_post"
    return str(site.site) if "hook_" in str(site.site) else None


def _is_module_output(site: SiteOrigin) -> bool:
    path = _get_site_path(site)
    return not (path.endswith(INPUT_SUFFIX) or path.isdigit() or "hook_" in path)


def _get_full_module_path(site: SiteOrigin) -> str:
    """Return the module's path in the model with its head, as in transformer.h.6."""
    import transformers

    path = _get_site_path(site)
    if site.model_type not in transformers.CONFIG_MAPPING:
        return path
    model_class = transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[site.model_type], None)
    prefix = getattr(model_class, "base_model_prefix", "")
    return f"{prefix}.{path.removeprefix(f'{prefix}.')}" if prefix else path
