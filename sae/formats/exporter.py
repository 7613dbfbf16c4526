"""Write an export directory: an SAE in one framework's format, with a model card."""

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

from sae.formats import model_card, native
from sae.formats.circuit_tracer import writer as circuit_tracer_writer
from sae.formats.saelens import writer as saelens_writer
from sae.formats.sparsify import writer as sparsify_writer
from sae.models import SAE, SAESet
from sae.origin import SiteOrigin
from sae.utils.filesystem import write_bytes_atomic
from sae.utils.json_io import strip_absolute_paths

EXTERNAL_WRITERS = {"saelens": saelens_writer, "sparsify": sparsify_writer}
"""Each other framework's module, which has `check_exportable`, `list_limitations` and `write_sae`."""

ModelT = TypeVar("ModelT", bound=SAE | SAESet)


def write_export(model: SAE, format_name: str, output_directory: Path, details: model_card.CardDetails) -> None:
    """Write `model` and its model card to the existing `output_directory`."""
    model = copy_with_mapped_sites(model, _strip_local_paths)
    card = model_card.build_model_card(model, format_name, details)
    if format_name in EXTERNAL_WRITERS:
        EXTERNAL_WRITERS[format_name].write_sae(model, output_directory)
    else:
        native.save(model, output_directory / native.FILE_NAME)
    write_bytes_atomic(output_directory / model_card.FILE_NAME, card.content.encode())


def write_circuit_tracer_export(model: SAE | SAESet, output_directory: Path, details: model_card.CardDetails) -> None:
    """Like `write_export`, for the format in which one directory holds the transcoders of all layers."""
    model = copy_with_mapped_sites(model, _strip_local_paths)
    circuit_tracer_writer.write_transcoders(model, output_directory)
    # The members of a set have the same settings, so the first one stands for all.
    described_model = model.values()[0] if isinstance(model, SAESet) else model
    details = replace(details, layer_count=len(model.layout.inputs))
    card = model_card.build_model_card(described_model, circuit_tracer_writer.FORMAT_NAME, details)
    write_bytes_atomic(output_directory / model_card.FILE_NAME, card.content.encode())


def copy_with_mapped_sites(model: ModelT, transform: Callable[[SiteOrigin], SiteOrigin]) -> ModelT:
    """Return a copy that shares the weights of `model`, with `transform` applied to the origin of every site."""
    if isinstance(model, SAESet):
        members = {name: copy_with_mapped_sites(member, transform) for name, member in model.items()}
        return cast(ModelT, SAESet(members))
    copied = cast(SAE, copy.copy(model))
    copied.origin_record = model.origin_record.map_sites(transform)
    return cast(ModelT, copied)


def _strip_local_paths(site: SiteOrigin) -> SiteOrigin:
    """Reduce absolute paths to their last component, because exports are shared."""
    stripped = SiteOrigin.from_dict(strip_absolute_paths(site.to_dict()))
    if stripped.model == site.model:
        return stripped
    # A bare name, such as gpt2, would be resolved to a public model. No hub id starts with "./".
    return replace(stripped, model=f"./{stripped.model}")
