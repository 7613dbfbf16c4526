"""The steps of an export that need the language model: completing an old origin, and reconstructing position 0."""

import copy
from dataclasses import replace

from sae.analysis.attachment import attach_sae
from sae.analysis.calibration import capture_calibration_rows
from sae.errors import UserError
from sae.formats.circuit_tracer import writer as circuit_tracer_writer
from sae.formats.exporter import EXTERNAL_WRITERS, copy_with_mapped_sites
from sae.formats.first_position_latent import append_first_position_latents, compute_relative_error
from sae.lm.loading import load_config, load_tokenizer
from sae.lm.special_tokens import SpecialTokens
from sae.models import SAE, SAESet
from sae.origin import SiteOrigin
from sae.utils.console import ConsoleOutput
from sae.utils.device import resolve_device

NEGLIGIBLE_ERROR = 1e-3
"""A relative error at position 0 that needs no additional latent, as in an export that is exported again."""
MAX_ERROR_RATIO = 2.0
"""The largest relative error at position 0 that causes no warning, as a multiple of that of the ordinary rows."""
LATENT_NOTE = (
    "The latents from index {index} on were not trained. They fire only at position 0, which training skipped, and "
    "correct the output there, so that the SAE can be spliced in at every position. The other latents have no meaning "
    "at position 0."
)
UNCORRECTED_NOTE = (
    "This SAE was not trained on position 0, and splicing it in there can raise the loss by several nats. "
    "Leave that position unchanged: for a BOS token, pass `exclude_special_tokens=True` to SAELens' `run_with_saes`."
)


def prepare_export(model: SAE, format_name: str, lm_name: str | None, console: ConsoleOutput) -> tuple[SAE, list[str]]:
    """Return the SAE to write in `format_name`, and the notes for its model card. `model` is not modified.

    Args:
        lm_name: The hub id or directory from which to load the language model, in place of the recorded one.

    Raises:
        UserError: The format cannot represent the SAE, or `lm_name` cannot be used.
    """
    if format_name not in EXTERNAL_WRITERS:
        return model, []
    writer = EXTERNAL_WRITERS[format_name]
    writer.check_exportable(model)

    model = copy.copy(model)
    if lm_name is not None:
        model.origin_record = model.origin_record.map_sites(lambda site: replace(site, model=lm_name))
    model.origin_record = model.origin_record.map_sites(lambda site: _complete_site_origin(site, console))
    notes = writer.list_limitations(model)
    for note in notes:
        console.warn(note)

    if not _has_skipped_first_position(model.origin_record.inputs[0]):
        return model, notes
    try:
        model, first_position_notes = _reconstruct_first_position(model, console)
    except UserError as error:
        if lm_name is not None:
            raise
        console.warn(f"{error} {UNCORRECTED_NOTE} Or export it again with --model.")
        first_position_notes = [UNCORRECTED_NOTE]
    return model, notes + first_position_notes


def prepare_circuit_tracer_export(
    model: SAE | SAESet, lm_name: str | None, console: ConsoleOutput
) -> tuple[SAE | SAESet, list[str]]:
    """Like `prepare_export`. circuit-tracer ignores position 0, so the language model is not needed."""
    circuit_tracer_writer.check_exportable(model)
    if lm_name is not None:
        model = copy_with_mapped_sites(model, lambda site: replace(site, model=lm_name))
    notes = circuit_tracer_writer.list_limitations(model)
    for note in notes:
        console.warn(note)
    return model, notes


def _is_captured_from_lm(site: SiteOrigin) -> bool:
    """Return whether this package captured the site from a language model. An imported SAE records no module."""
    return site.model is not None and site.module is not None and site.tokens is not False


def _has_skipped_first_position(site: SiteOrigin) -> bool:
    return _is_captured_from_lm(site) and site.keep_special is False


def _complete_site_origin(site: SiteOrigin, console: ConsoleOutput) -> SiteOrigin:
    """Fill in `model_type` and `prepend_bos`, which release 0.5 did not record, from the config and the tokenizer."""
    if site.model is None or not _is_captured_from_lm(site):
        return site
    try:
        if site.model_type is None:
            site = replace(site, model_type=load_config(site.model, site.revision).get_text_config().model_type)
        if site.prepend_bos is None:
            special_tokens = SpecialTokens.from_tokenizer(load_tokenizer(str(site.model), site.revision))
            site = replace(site, prepend_bos=special_tokens.has_bos_prefix)
    except UserError:
        console.warn_once(f"The export omits prepend_bos, because {site.model} cannot be loaded. Pass --model.")
    return site


def _reconstruct_first_position(model: SAE, console: ConsoleOutput) -> tuple[SAE, list[str]]:
    """Return `model`, with latents for position 0 if they lower the error there, and the notes on the outcome."""
    model = copy.deepcopy(model).to(resolve_device(None)).float()
    rows = capture_calibration_rows(attach_sae(model))
    first_error = compute_relative_error(model, rows.first)
    if first_error < NEGLIGIBLE_ERROR:
        return model, []

    notes = []
    extended = append_first_position_latents(model, rows)
    if extended is not None:
        extended_error = compute_relative_error(extended, rows.first)
        if extended_error < first_error:
            notes.append(LATENT_NOTE.format(index=model.latents))
            model = extended
            first_error = extended_error
    if first_error > MAX_ERROR_RATIO * compute_relative_error(model, rows.ordinary):
        console.warn(f"The export has a relative error of {first_error:.2g} at position 0. {UNCORRECTED_NOTE}")
        notes.append(UNCORRECTED_NOTE)
    return model, notes
