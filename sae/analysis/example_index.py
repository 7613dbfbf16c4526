"""The examples of every latent on a dataset, with their text if the dataset has token ids."""

import operator

import numpy as np
import torch

from sae.analysis.display import Example, LatentExamples
from sae.analysis.example_collector import CONTEXT_BEFORE, TOP_EXAMPLE_COUNT, ExampleCollector
from sae.analysis.example_text import ExampleText
from sae.analysis.latent_index import check_latent_index
from sae.data.centring import apply_training_centring
from sae.data.dataset import Activations
from sae.data.eval_split import get_evenly_spaced_indices
from sae.data.origin_check import compute_kept_row_mask
from sae.data.token_index import TokenIndex
from sae.errors import UserError
from sae.evaluation.reconstruction import EVAL_BATCH_SIZE
from sae.lm.loading import load_tokenizer
from sae.lm.token_decoder import TokenDecoder, get_tokenizer_json
from sae.models import SAE
from sae.utils.console import ConsoleOutput

DEFAULT_MAX_ROWS = 2**20
CHUNK_ROWS = 4 * EVAL_BATCH_SIZE
"""The number of rows that are encoded together. An example's context does not extend beyond its chunk."""


class ExampleIndex:
    """The result of `sae.examples`. `index[latent]` returns the examples of one latent.

    Each latent has a fixed number of slots: TOP_EXAMPLE_COUNT for its largest activations, then the random ones.

    Attributes:
        row_indices: [rows], the ascending dataset indices of the rows that were read.
        positions: [latents, slots], each example's index into `row_indices`, or -1 in an empty slot.
        values: [latents, slots], each example's activation.
        contexts: [latents, slots, CONTEXT_LENGTH], the latent's activations on the surrounding rows.
        histograms: [latents, HISTOGRAM_BINS], counts of the nonzero activations.
        histogram_ranges: [latents], the upper edge of each histogram.
        text: None if the dataset has no token ids.
    """

    def __init__(
        self,
        collector: ExampleCollector,
        row_indices: np.ndarray,
        token_index: TokenIndex | None,
        token_decoder: TokenDecoder,
    ) -> None:
        self.row_indices = row_indices
        self.token_decoder = token_decoder
        self.histograms = collector.histograms.cpu()
        self.histogram_ranges = collector.histogram_ranges.cpu()
        positions, contexts = collector.merge_examples()
        self.positions = positions.cpu()
        self.contexts = contexts.cpu()
        self.values = self.contexts[..., CONTEXT_BEFORE].clone()

        self.text: ExampleText | None = None
        if token_index is not None:
            self.text = ExampleText(token_index, token_decoder, row_indices, self.positions, CHUNK_ROWS)
            self.text.align_contexts(self.contexts)

    def __len__(self) -> int:
        return len(self.positions)

    def __repr__(self) -> str:
        return f"ExampleIndex(latents={len(self)}, rows={len(self.row_indices)})"

    def __getitem__(self, latent: int) -> LatentExamples:
        latent = operator.index(latent)  # Also accepts NumPy and tensor scalars.
        check_latent_index(latent, len(self))
        filled_slots = (self.positions[latent] >= 0).nonzero()[:, 0].tolist()
        return LatentExamples(
            latent=latent,
            firing_rate=self.histograms[latent].sum().item() / len(self.row_indices),
            top=[self._get_example(latent, slot) for slot in filled_slots if slot < TOP_EXAMPLE_COUNT],
            others=[self._get_example(latent, slot) for slot in filled_slots if slot >= TOP_EXAMPLE_COUNT],
        )

    def _get_example(self, latent: int, slot: int) -> Example:
        value = self.values[latent, slot].item()
        row_index = int(self.row_indices[int(self.positions[latent, slot])])
        if self.text is None:
            return Example(latent, value, row_index, tokens=[], values=[])
        string_ids, columns = self.text.get_context(latent, slot)
        tokens = self.token_decoder.get_strings(string_ids)
        return Example(latent, value, row_index, tokens, self.contexts[latent, slot, columns].tolist())


@torch.no_grad()
def build_example_index(
    model: SAE, dataset: Activations, max_rows: int, tokenizer_json: str | None, console: ConsoleOutput
) -> ExampleIndex:
    """Encode at most `max_rows` rows, in contiguous ranges spread over `dataset`, and index their examples.

    If `tokenizer_json` is None, tokens are displayed as their ids.
    """
    dataset = apply_training_centring(model.origin_record, dataset)
    row_indices = get_evenly_spaced_indices(len(dataset), min(max_rows, len(dataset)))
    # Rows at other positions remain as context, without activations.
    kept_mask = torch.from_numpy(compute_kept_row_mask(model.origin_record, dataset, row_indices))
    collector = ExampleCollector(model.latents, model.centre.device)
    with console.progress_bar("Examples", len(row_indices)) as progress_bar:
        batches = dataset.iterate_batches(CHUNK_ROWS, row_indices)
        for activations, batch_kept_mask in zip(batches, kept_mask.split(CHUNK_ROWS), strict=True):
            x, _ = dataset.layout.split(activations)
            x = x.to(model.centre)
            codes = model.encode_sparse(x)
            is_valid_row = x.sum(1, dtype=torch.float32).isfinite() & batch_kept_mask.to(x.device)
            if not is_valid_row.all():
                codes = codes.filter(is_valid_row[codes.rows])
            collector.update(codes)
            progress_bar.advance(len(activations))
        return ExampleIndex(collector, row_indices, dataset.tokens, TokenDecoder(tokenizer_json))


def read_cached_tokenizer_json(dataset: Activations) -> str | None:
    """Return the tokenizer.json that is stored with the dataset's tokens, if there is one."""
    return None if dataset.tokens is None else dataset.tokens.read_tokenizer_json()


def load_tokenizer_json(dataset: Activations, console: ConsoleOutput) -> str | None:
    """Return the cached tokenizer.json, or load that of the dataset's model, which may need a download."""
    tokenizer_json = read_cached_tokenizer_json(dataset)
    origin = dataset.origin_record.inputs[0]
    if tokenizer_json or dataset.tokens is None or origin.model is None:
        return tokenizer_json
    try:
        return get_tokenizer_json(load_tokenizer(origin.model, origin.revision))
    except UserError as error:
        console.warn(f"Tokens are shown as their ids. {error}")
        return None
