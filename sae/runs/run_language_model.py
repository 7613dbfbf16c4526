"""The whole language model of a run, into which its SAEs are spliced after training."""

from collections.abc import Iterable
from typing import Any

from sae.analysis.attachment import attach_sae
from sae.analysis.hooked_model import HookedModel
from sae.config.fields import format_flag
from sae.config.schemas import CaptureConfig, TrainConfig
from sae.data.token_spans import TokenSpan
from sae.errors import UserError
from sae.lm.loading import is_causal_lm
from sae.lm.sequences import SequenceChunker, TokenSequence
from sae.models import SAE, SAESet
from sae.origin import Origin, SiteOrigin


class RunLanguageModel:
    """Loads the language model on first use, once for all SAEs of a run. A capture holds only its first blocks.

    Args:
        capture_config: None if the run trains on `data`.
    """

    def __init__(self, capture_config: CaptureConfig | None) -> None:
        self._capture_config = capture_config
        self._lm: Any = None
        self._tokenizer: Any = None

    def attach(self, model: SAE | SAESet) -> HookedModel:
        """Attach `model`. If the run captured its activations, the language model is loaded as it was for that."""
        load_options = {}
        if self._capture_config is not None:
            dtype = model.origin_record.inputs[0].dtype
            load_options = {"dtype": dtype, "device_map": self._capture_config.device_map}
        hooked_model = attach_sae(model, self._lm, self._tokenizer, **load_options)
        self._lm = hooked_model.lm.requires_grad_(False)
        self._tokenizer = hooked_model.tokenizer
        return hooked_model


def find_splicing_obstacle(config: TrainConfig, origin: Origin) -> str | None:
    """Return why an SAE of `origin` cannot be spliced into its model on the stored tokens, or None if it can."""
    site = origin.inputs[0]
    if site.model is None or site.site is None:
        return "The data does not record a language model and its tokens."
    if max(len(origin.inputs), len(origin.targets)) > 1 and not (config.is_set or config.is_cross_layer):
        return "A crosscoder cannot be spliced into the model."
    if site.roles:
        return "With --roles, the stored tokens lack the rest of each conversation."
    if not is_causal_lm(site.model, site.revision):
        return "The model does not predict the next token."
    return None


def check_splicing_settings(config: TrainConfig, origin: Origin) -> None:
    """Raise `UserError` if `config` explicitly asks to splice an SAE of `origin` into a model, and that cannot work."""
    for name in ("kl_tokens", "downstream_tokens"):
        if getattr(config, name) and (obstacle := find_splicing_obstacle(config, origin)):
            raise UserError(f"{format_flag(name)} does not apply. {obstacle}", f"Omit {format_flag(name)}.")


def build_capture_origin(config: CaptureConfig) -> Origin:
    """Return what is known of a capture's origin before the model is loaded."""
    sites = tuple(
        SiteOrigin(model=config.model, revision=config.revision, site=site, roles=config.roles) for site in config.sites
    )
    return Origin(sites[: len(config.site)], sites[len(config.site) :])


def build_span_sequences(chunker: SequenceChunker, spans: Iterable[TokenSpan], max_rows: int) -> list[TokenSequence]:
    """Return each span as a sequence, after a prefix such as BOS, until `max_rows` positions have been kept."""
    prefix_ids = chunker.special_tokens.prefix_ids
    documents = (prefix_ids[: span.start_position] + span.token_ids.tolist() for span in spans)
    return [
        # Of the tokens after the last kept position, only the first is needed, as a label.
        TokenSequence(sequence.token_ids[: sequence.kept_positions[-1] + 2], sequence.kept_positions)
        for sequence in chunker.iterate_sequences(documents, max_rows)
    ]
