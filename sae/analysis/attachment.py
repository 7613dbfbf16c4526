"""Construction of a `HookedModel`: resolves an SAE's language model and sites, and loads the model."""

import os
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sae.analysis.hooked_model import HookedModel, get_base_model
from sae.analysis.layers import split_layers
from sae.errors import UserError
from sae.lm.hook_points import get_model_type
from sae.lm.loading import is_causal_lm, load_model, load_tokenizer
from sae.lm.model_identity import compute_weights_checksum, format_model, is_same_model
from sae.lm.site_identity import may_be_same_site
from sae.models import SAE, SAESet
from sae.origin import SiteOrigin


def attach_sae(
    model: SAE | SAESet, lm: Any = None, tokenizer: Any = None, site: int | str | None = None, **load_options: Any
) -> HookedModel:
    """Attach `model` to a language model. The arguments, which `sae.attach` documents, override the SAE's origin.

    `load_options` are passed to `load_model`, if the language model is not loaded yet.
    """
    _check_attachable(model, site)
    recorded_origin = model.origin_record.inputs[0]
    is_recorded_lm = lm is None
    overrides: dict[str, Any] = {}
    if isinstance(lm, str | os.PathLike):
        overrides = _get_model_overrides(str(lm), recorded_origin)
        lm = None
    if site is not None:
        overrides["site"] = str(site)
    origin = model.origin_record.map_sites(lambda site_origin: replace(site_origin, **overrides))
    input_origin = origin.inputs[0]

    lm_name = input_origin.model or getattr(lm, "name_or_path", "")
    is_lm_available = bool(lm_name) or (lm is not None and tokenizer is not None)
    if not is_lm_available or any(site_origin.site is None for site_origin in origin.sites):
        raise UserError(
            "This SAE does not record its model and site.", "Pass --model and --site, or lm= and site= in Python."
        )

    revision = input_origin.revision
    tokenizer_sources = [(lm_name, revision)]
    if lm is not None:
        tokenizer_sources.insert(0, (lm.name_or_path, None))
    else:
        is_causal = is_causal_lm(lm_name, revision)
        lm = load_model(lm_name, model.centre.device, causal=is_causal, revision=revision, **load_options)
    if tokenizer is None:
        tokenizer = _load_optional_tokenizer(tokenizer_sources)
    _check_model_matches(recorded_origin, _describe_model(lm, revision), is_recorded_lm)
    if site is not None and recorded_origin.site is not None:
        _warn_of_other_site(str(recorded_origin.site), str(site), get_model_type(lm))
    return HookedModel(model, lm, tokenizer, origin)


def _check_attachable(model: SAE | SAESet, site: int | str | None) -> None:
    """Raise UserError unless `model` consists of layers within one language model, and `site` can apply to it."""
    split_layers(model)
    if len({site_origin.model for site_origin in model.origin_record.sites}) > 1:
        raise UserError("This SAE spans several models.", "Pass one whose sites are all within one model.")
    site_count = len(model.layout.sites)
    if site is not None and site_count > 1:
        raise UserError(
            f"This transcoder or set has {site_count} sites, so `site` is ambiguous.",
            "Set them in its `origin` instead.",
        )
    if len(model.origin_record.sites) != site_count:
        raise UserError(f"This SAE does not record its model and its {site_count} sites.", "Set them in its `origin`.")


def _get_model_overrides(lm_name: str, recorded_origin: SiteOrigin) -> dict[str, Any]:
    """Return the fields that change when the user names the model. The recorded revision stays only for an alias."""
    named_origin = SiteOrigin(model=lm_name, revision=recorded_origin.revision)
    is_alias = not Path(lm_name).exists() and is_same_model(recorded_origin, named_origin)
    return {"model": lm_name, "revision": recorded_origin.revision if is_alias else None}


def _load_optional_tokenizer(sources: list[tuple[str, str | None]]) -> Any:
    """Load the tokenizer of the first `(model name, revision)` that has one. Return None if none does."""
    for name, revision in sources:
        with suppress(UserError):
            return load_tokenizer(name, revision)
    return None


def _describe_model(lm: Any, revision: str | None) -> SiteOrigin:
    path = Path(lm.name_or_path)
    return SiteOrigin(
        model=str(path.resolve()) if lm.name_or_path and path.exists() else lm.name_or_path,
        revision=revision,
        model_type=get_model_type(lm),
        weights_checksum=compute_weights_checksum(get_base_model(lm)),
        dtype=str(lm.dtype).removeprefix("torch."),
    )


def _check_model_matches(expected: SiteOrigin, actual: SiteOrigin, is_recorded_lm: bool) -> None:
    """Raise UserError if the recorded model has changed. Another model that the user chose gives only a warning."""
    if is_same_model(expected, actual) is not False:
        return
    problem = f"The SAE was trained on {format_model(expected)}, but the model is {format_model(actual)}."
    if is_recorded_lm:
        raise UserError(problem, "Pass the original model with --model (lm= in Python), or this one to use it anyway.")
    warnings.warn(problem, stacklevel=1)


def _warn_of_other_site(recorded_site: str, site: str, model_type: str) -> None:
    if not may_be_same_site(recorded_site, site, model_type):
        warnings.warn(f"The SAE was trained on the site {recorded_site}, but is attached to {site}.", stacklevel=1)
