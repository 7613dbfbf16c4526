"""The Hugging Face model card of an exported SAE."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from sae.config.schemas import TrainConfig
from sae.formats.usage_examples import build_usage_example
from sae.models import SAE
from sae.utils.json_io import strip_absolute_paths

FILE_NAME = "README.md"
METRIC_NAMES = ("explained_variance", "l0", "dead_fraction", "shrinkage", "rows", "mcc", "f1")
HUB_ID_PATTERN = r"\w[\w.-]*/[\w.-]+"
PLACEHOLDER_REPOSITORY = "OWNER/REPOSITORY"
UNLISTED_SETTINGS = ("arch", "latents", "eval_rows", "checkpoint_every", "device")
"""The settings that are among the properties or do not affect the weights. Every other one is listed if it is on."""
DISABLED_VALUES = (None, False, "none")
"""False also equals 0."""
METRICS_NOTE = "The metrics were computed on rows that were held out from training."
NORMALIZATION_NOTE = "The inputs were centred and scaled, which is folded into the weights."
UNKNOWN_METHODS_NOTE = "The run's log does not list which of the `sae` package's own training methods were on."
UNKNOWN_TRAINING_NOTE = "The SAE was exported without its run, so its other training settings are unknown."


@dataclass(frozen=True, kw_only=True)
class CardDetails:
    """What a model card states that the SAE does not record."""

    config: TrainConfig | None = None
    """The resolved settings of the SAE's run."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """The held-out metrics of that run."""
    methods: Sequence[str] | None = None
    """The names in the "methods" record of that run's log, if it has one."""
    notes: Sequence[str] = ()
    """Paragraphs on how the export behaves in the target framework."""
    repository: str | None = None
    """The hub id for the usage example."""
    layer_count: int | None = None
    """The number of layers, if the export replaces every MLP."""


def build_model_card(model: SAE, format_name: str, details: CardDetails) -> ModelCard:
    """Return a card with the SAE's properties and metrics, a usage example, and the training settings."""
    site_origin = model.origin_record.inputs[0]
    has_hub_id = re.fullmatch(HUB_ID_PATTERN, site_origin.model or "") is not None
    base_model = site_origin.model if has_hub_id else None
    targets = model.origin_record.targets
    properties = {
        "model": base_model,
        "revision": site_origin.revision,
        "model_type": site_origin.model_type,
        "site": site_origin.site,
        "target_site": targets[0].site if targets else None,
        "context": site_origin.context,
        "prepend_bos": site_origin.prepend_bos,
        "keep_special": site_origin.keep_special,
        "architecture": model.name,
        **_describe_size(model, details.layer_count),
        "format": format_name,
        **{name: details.metrics.get(name) for name in METRIC_NAMES},
    }
    property_rows = [(name, _format_code(value)) for name, value in properties.items() if value is not None]
    quoted_repository = json.dumps(details.repository or PLACEHOLDER_REPOSITORY)

    metadata = ModelCardData(library_name=format_name, tags=["sparse-autoencoder"], base_model=base_model)
    paragraphs = [
        f"---\n{metadata.to_yaml()}\n---",
        "# A sparse autoencoder",
        _format_table(("Property", "Value"), property_rows),
        METRICS_NOTE if details.metrics else "",
        "## Usage",
        f"```python\n{build_usage_example(model, format_name, quoted_repository)}```",
        *details.notes,
        "## Training",
        *_describe_training(model, details),
    ]
    return ModelCard("\n\n".join(filter(None, paragraphs)) + "\n")


def _describe_size(model: SAE, layer_count: int | None) -> dict[str, Any]:
    if layer_count is None:
        return {"latents": model.latents, "width": str(model.layout)}
    return {
        "layers": layer_count,
        "latents_per_layer": model.latents // model.layer_count,
        "width": model.layout.inputs[0],
    }


def _describe_training(model: SAE, details: CardDetails) -> list[str]:
    """Return the paragraphs that list the training methods. Without a run, only `model.options` are known."""
    config = details.config
    settings = {} if config is None else {spec.name: getattr(config, spec.name) for spec in fields(config)}
    settings = strip_absolute_paths(settings | model.options)
    descriptions = {spec.name: spec.metadata["description"].split(" Default:")[0] for spec in fields(TrainConfig)}
    rows = [
        (name, _format_code(value), descriptions.get(name, ""))
        for name, value in settings.items()
        if name not in UNLISTED_SETTINGS and (value not in DISABLED_VALUES or name == "seed")
    ]
    table = _format_table(("Setting", "Value", "Meaning"), rows) if rows else ""
    if config is None:
        return [table, UNKNOWN_TRAINING_NOTE]
    methods_note = UNKNOWN_METHODS_NOTE
    if details.methods is not None:
        methods_note = f"The `sae` package's own training methods that were on: {', '.join(details.methods) or 'none'}."
    return [methods_note, table, NORMALIZATION_NOTE]


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    separator = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, separator, *rows))


def _format_code(value: object) -> str:
    """Format `value` as a Markdown code span, without the characters that would end the span or a table cell."""
    text = f"{value:.4g}" if isinstance(value, float) else re.sub(r"[`|\n]", " ", str(value))
    return f"`{text}`"
