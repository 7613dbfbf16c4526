"""Batched forward passes of a Hugging Face model that collect the activations at its sites."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae.config.schemas import CaptureConfig
from sae.errors import UserError, summarize_error
from sae.lm.chat import Conversation
from sae.lm.documents import TextSource
from sae.lm.forward_passes import compute_forward_pass_tokens, plan_forward_passes
from sae.lm.hook_points import get_model_type, resolve_hook_point
from sae.lm.hooks import register_indexed_hooks, run_until_hook_points
from sae.lm.loading import POOLER_PREFIX, load_meta_model, load_model, load_tokenizer, translate_load_errors
from sae.lm.model_identity import compute_weights_checksum
from sae.lm.model_optimization import (
    compile_blocks,
    remove_unused_blocks,
    replace_tanh_gelu,
    resolve_model_dtype,
)
from sae.lm.sequences import PADDING_ID, SequenceChunker, get_max_context_length, resolve_context_length
from sae.lm.token_pipeline import SequenceBatch, TokenPipeline
from sae.origin import SiteOrigin
from sae.utils.device import translate_oom_errors
from sae.utils.tensor_io import compute_json_checksum, compute_tensor_checksum

FINGERPRINT_ELEMENTS = 1024
"""The number of leading elements of each parameter that the model fingerprint covers."""
DRY_RUN_SEQUENCE_COUNT = 5
DRY_RUN_SEQUENCE_LENGTH = 3
"""Differs from the sequence count, so that a site with transposed axes fails the shape check."""


class ActivationCapture:
    """Loads the model of a `CaptureConfig`, and computes the activations at its sites.

    Args:
        config: The model, the sites and how text is chunked.
        device: Runs the model, unless `config.device_map` is set, and receives the activations.
        source: The text. A model needs no tokenizer if this holds token ids.

    Attributes:
        model: The model, without the blocks after the last site.
        tokenizer: None if the model has none.
        token_pipeline: Produces the batches that `capture_batch` consumes.
        hook_points: The hook point of each site, in the order of `config.sites`.
        widths: The activation width of each site, in the same order.
    """

    def __init__(self, config: CaptureConfig, device: torch.device, source: TextSource) -> None:
        self.config = config
        self.device = device

        # Validate the settings on the meta device first, because the weights may be a long download.
        meta_model = load_meta_model(config.model, config.revision)
        self.tokenizer = _load_optional_tokenizer(config, source)
        self.hook_points = {site: resolve_hook_point(meta_model, site) for site in config.sites}
        chunker = _build_chunker(config, meta_model, self.tokenizer, source.legacy)
        self.context_length = chunker.context_length
        self.token_pipeline = TokenPipeline(chunker, device)
        self._prepends_bos = _has_leading_bos(chunker, source)
        self._text_checksum = source.compute_checksum()
        self._shuffle_seed = (config.shuffle_seed or 0) if source.is_shuffled else None

        # The weights are loaded on the CPU, so that the device never holds the unused blocks.
        dtype = resolve_model_dtype(config.model_dtype, meta_model.config, device, source.legacy)
        self.model = load_model(
            config.model, torch.device("cpu"), revision=config.revision, dtype=dtype, device_map=config.device_map
        )
        self._fingerprint = _compute_model_fingerprint(self.model)
        self._weights_checksum = compute_weights_checksum(self.model)
        remove_unused_blocks(self.model, self.hook_points.values())
        if not config.device_map:
            with translate_load_errors(config.model):
                self.model.to(device)
        if device.type == "cpu" and dtype == "float32":
            replace_tanh_gelu(self.model)

        # Dry runs reject unusable sites before any output is written.
        dry_run_ids = np.zeros((DRY_RUN_SEQUENCE_COUNT, min(DRY_RUN_SEQUENCE_LENGTH, self.context_length)), np.int64)
        self._check_sites_run_once(dry_run_ids)
        dry_run_values = self._forward(dry_run_ids, masks_padding=True)
        self.widths = tuple(value.shape[2] for value in dry_run_values)
        self._is_causal = self._check_causality(dry_run_ids, dry_run_values)

        self._forward_pass_tokens = compute_forward_pass_tokens(self.model, self.widths, self.context_length, device)
        if config.compile:
            compile_blocks(self.model, self.hook_points.values())

    def capture_batch(self, batch: SequenceBatch) -> list[dict[str, Tensor]]:
        """Run the model on `batch`.

        Returns:
            For each site, the columns of a cache shard, with rows in the order of the text: "activations"
            [rows, width] on the device, and "token_ids" [rows] and "positions" [rows] on the CPU.
        """
        lengths = (batch.token_ids != PADDING_ID).sum(1)
        # The index of each kept position among the batch's rows, [sequences, positions].
        row_indices = batch.kept_mask.cumsum().reshape(batch.kept_mask.shape) - 1
        outputs: list[Tensor] = []
        with translate_oom_errors("lower --context, or pass --device-map auto to spread the model over several GPUs"):
            for sequence_indices in plan_forward_passes(lengths, self._forward_pass_tokens):
                selection = (sequence_indices, slice(lengths[sequence_indices].max()))
                kept_mask = batch.kept_mask[selection]
                # Indexing with integers, unlike with a mask, does not wait for the device.
                source_indices = self._to_device(np.flatnonzero(kept_mask))
                target_indices = self._to_device(row_indices[selection][kept_mask])
                values = self._forward(batch.token_ids[selection], masks_padding=not self._is_causal)
                outputs = outputs or [value.new_empty(batch.row_count, value.shape[2]) for value in values]
                for output, value in zip(outputs, values, strict=True):
                    output.index_copy_(0, target_indices, value.flatten(0, 1).index_select(0, source_indices))

        token_columns = {"token_ids": batch.get_token_ids(), "positions": batch.get_positions()}
        return [token_columns | {"activations": output} for output in outputs]

    def get_site_origin(self, site: str) -> SiteOrigin:
        """Return the settings that are needed to recompute the activations at `site`."""
        # From another working directory, a relative path would be mistaken for a hub id.
        model_path = Path(self.config.model)
        return SiteOrigin(
            model=str(model_path.resolve()) if model_path.exists() else self.config.model,
            revision=self.config.revision,
            model_type=get_model_type(self.model),
            weights_checksum=self._weights_checksum,
            dtype=str(self.model.dtype).removeprefix("torch."),
            site=site,
            module=self.hook_points[site].module,
            side=self.hook_points[site].side,
            context=self.context_length,
            prepend_bos=self._prepends_bos,
            keep_special=self.config.keep_special,
            roles=self.config.roles,
            text_checksum=self._text_checksum,
            shuffle_seed=self._shuffle_seed,
            token_count=self.config.tokens,
        )

    def compute_fingerprint(self) -> str:
        """Identify the weights and the device type, which determines the precision and the batch size."""
        # Stored format: every shard holds this string, and --resume compares it.
        return f"{self._fingerprint} on {self.device.type}"

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=self.device.type == "cuda")

    @torch.no_grad()
    def _forward(self, token_ids: np.ndarray, masks_padding: bool) -> list[Tensor]:
        """Run the model as far as the last site, and return each site's value, [sequences, positions, width].

        Args:
            token_ids: [sequences, positions], right-padded with PADDING_ID.
            masks_padding: If False, the model attends to padding, which lets it use its fastest attention kernel.
        """
        attention_mask = token_ids != PADDING_ID if masks_padding else np.ones_like(token_ids)
        input_ids = self._to_device(token_ids.clip(min=0))
        values = run_until_hook_points(
            self.model,
            list(self.hook_points.values()),
            input_ids=input_ids,
            attention_mask=self._to_device(attention_mask.astype(np.int64)),
        )
        return [
            _reshape_per_token(value, input_ids.shape, site).to(self.device)
            for site, value in zip(self.hook_points, values, strict=True)
        ]

    def _check_causality(self, token_ids: np.ndarray, values: list[Tensor]) -> bool:
        """Return whether `values`, computed from `token_ids`, are independent of later tokens and so of padding."""
        changed_ids = token_ids.copy()
        changed_ids[:, -1] += 1
        changed_values = self._forward(changed_ids, masks_padding=True)
        return all(
            torch.equal(value[:, :-1], changed[:, :-1]) and not torch.equal(value[:, -1], changed[:, -1])
            for value, changed in zip(values, changed_values, strict=True)
        )

    @torch.no_grad()
    def _check_sites_run_once(self, token_ids: np.ndarray) -> None:
        """Raise UserError unless a complete forward pass reaches every site exactly once."""
        call_counts = Counter[int]()

        def count_call(site_index: int, _value: Any) -> None:
            call_counts[site_index] += 1

        try:
            with register_indexed_hooks(self.model, list(self.hook_points.values()), count_call):
                self.model(input_ids=self._to_device(token_ids))
        except (ValueError, TypeError, AttributeError, IndexError) as error:
            # After the last site, the model may fail because its remaining blocks were removed.
            if len(call_counts) < len(self.hook_points):
                raise UserError(
                    f"{self.config.model} does not run on text alone ({summarize_error(error)}).",
                    "Save its activations as an array, and train on that.",
                ) from error
        for site_index, site in enumerate(self.hook_points):
            if call_counts[site_index] != 1:
                raise UserError(
                    f"The site {site!r} runs {call_counts[site_index]} times per forward pass.",
                    "Choose a site that runs once.",
                )


def _load_optional_tokenizer(config: CaptureConfig, source: TextSource) -> Any:
    """Return the model's tokenizer, or None if it has none and `source` holds token ids."""
    try:
        return load_tokenizer(config.model, config.revision)
    except UserError:
        if isinstance(source.first_document, list):
            return None
        raise


def _build_chunker(config: CaptureConfig, model: Any, tokenizer: Any, legacy: bool) -> SequenceChunker:
    max_length = get_max_context_length(model, tokenizer)
    context_length = resolve_context_length(config.context, max_length)
    if context_length > max_length:
        raise UserError(
            f"{config.model} accepts at most {max_length} tokens, but --context is {context_length}.",
            "Decrease --context.",
        )
    return SequenceChunker(
        tokenizer,
        context_length,
        config.keep_special,
        roles=config.roles,
        model_config=model.config.get_text_config(),
        legacy=legacy,
    )


def _has_leading_bos(chunker: SequenceChunker, source: TextSource) -> bool:
    """Return whether sequences start with BOS. For token ids and conversations, the first document decides."""
    if not chunker.prepends_bos or not isinstance(source.first_document, list | Conversation):
        return chunker.prepends_bos
    [chunks] = chunker.chunk_documents([source.first_document])
    return all(chunk.token_ids[0] in chunker.special_tokens.prefix_ids for chunk in chunks[:1])


def _compute_model_fingerprint(model: Any) -> str:
    leading_elements = [
        parameter.detach().flatten()[:FINGERPRINT_ELEMENTS].to("cpu", torch.float32)
        for name, parameter in model.named_parameters()
        # A device map leaves offloaded parameters on the meta device.
        if not name.startswith(POOLER_PREFIX) and not parameter.is_meta
    ]
    return compute_json_checksum(compute_tensor_checksum(torch.cat([torch.empty(0), *leading_elements])))


def _reshape_per_token(value: Any, token_shape: torch.Size, site: str) -> Tensor:
    """Reshape the value at a site to [sequences, positions, width], where `token_shape` is the first two sizes."""
    if isinstance(value, Tensor) and value.is_floating_point():
        if value.ndim > 2 and value.shape[:2] == token_shape:
            return value.flatten(2)
        # Some models flatten sequences and positions into one axis for their MLP.
        if value.ndim == 2 and len(value) == token_shape.numel():
            return value.unflatten(0, token_shape)
    actual = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
    raise UserError(
        f"The site {site!r} does not produce one vector per token: its value is {actual} for input_ids of shape "
        f"{tuple(token_shape)}.",
        "Choose another site, such as a block's MLP.",
    )
