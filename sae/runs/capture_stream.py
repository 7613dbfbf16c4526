"""A language model's activations as a stream: the rows that `sae cache` would store, in the same order.

The main process reads and tokenizes the text, and the ranks divide the forward passes among them. The stream is
therefore the same for any world size.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from sae.config.schemas import CaptureConfig
from sae.data.replay_buffer import ROW_DTYPE
from sae.data.stream import BatchStream
from sae.data.token_window import TokenWindow
from sae.layout import Layout
from sae.lm.capture import ActivationCapture
from sae.lm.documents import TextSource
from sae.lm.sequences import PADDING_ID
from sae.lm.token_decoder import get_tokenizer_json
from sae.lm.token_pipeline import SequenceBatch
from sae.origin import Origin
from sae.utils.distributed import DistributedContext

BATCHES_PER_RANK = 4
"""How many batches each rank computes between two exchanges. Several even out the differences in their cost."""


class CaptureStream:
    """The `WindowSource` of a capture. With `legacy`, it reads the text as release 0.5 did."""

    def __init__(
        self, config: CaptureConfig, distributed_context: DistributedContext, device: torch.device, legacy: bool
    ) -> None:
        self._distributed_context = distributed_context
        with distributed_context.propagate_errors():
            source = TextSource(config, legacy)
            self._capture = ActivationCapture(config, device, source)
        capture = self._capture
        self._batches = capture.token_pipeline.iterate_batches(source, max_rows=config.tokens)

        input_count = len(config.site)
        site_origins = tuple(capture.get_site_origin(site) for site in config.sites)
        self.origin = Origin(site_origins[:input_count], site_origins[input_count:])
        self.layout = Layout(capture.widths[:input_count], capture.widths[input_count:])
        self.max_batch_rows = capture.token_pipeline.batch_size * capture.context_length
        self.is_waiting = False

    def get_tokenizer_json(self) -> str | None:
        return get_tokenizer_json(self._capture.tokenizer)

    def open_batch_stream(self) -> BatchStream:
        """Return the rows batch by batch, computed on the main process, for a run that release 0.5 started."""
        return BatchStream(self._batches, self._distributed_context, lambda batch: self._compute_batch(batch).cpu())

    def read_window(self, min_row_count: int) -> TokenWindow | None:
        context = self._distributed_context
        with context.propagate_errors():
            batches = self._read_batches(min_row_count) if context.is_main_process else []
        end_position = context.all_gather_json(batches[-1].end_state if batches else None)[0]
        if end_position is None:
            return None
        local_tensors = _remove_padding(batches) if batches else (None, None, None)
        token_ids, kept_mask, lengths = map(context.broadcast, local_tensors)
        assert token_ids is not None and kept_mask is not None and lengths is not None, "rank 0 has read a batch"
        return TokenWindow(token_ids, kept_mask, lengths, end_position)

    def seek_after(self, window: TokenWindow) -> None:
        self._batches.load_state_dict(window.end_position)

    def compute_rows(self, window: TokenWindow, out: Tensor) -> Iterator[int]:
        context = self._distributed_context
        round_size = BATCHES_PER_RANK * context.world_size if context.is_distributed else 1
        destinations: list[Tensor] = []
        row_offset = 0
        for batch in self._restore_batches(window):
            destination = out[row_offset : row_offset + batch.row_count]
            row_offset += batch.row_count
            if len(destinations) % context.world_size == context.rank:
                destination.copy_(self._compute_batch(batch))
            destinations.append(destination)

            if len(destinations) == round_size or row_offset == window.row_count:
                for index, rows in enumerate(destinations):
                    context.broadcast_in_place(rows, source_rank=index % context.world_size)
                yield sum(map(len, destinations))
                destinations = []

    def _read_batches(self, min_row_count: int) -> list[SequenceBatch]:
        batches = []
        row_count = 0
        self.is_waiting = True
        try:
            while row_count < min_row_count and (batch := next(self._batches, None)) is not None:
                batches.append(batch)
                row_count += batch.row_count
        finally:
            self.is_waiting = False
        return batches

    def _restore_batches(self, window: TokenWindow) -> Iterator[SequenceBatch]:
        """Invert `_remove_padding`. Only the last batch of a text has fewer than `batch_size` sequences."""
        token_offset = 0
        for lengths in window.lengths.split(self._capture.token_pipeline.batch_size):
            token_mask = np.arange(self._capture.context_length) < lengths.numpy()[:, None]
            tokens = slice(token_offset, token_offset + int(lengths.sum()))
            token_offset = tokens.stop
            token_ids = np.full(token_mask.shape, PADDING_ID, np.int64)
            token_ids[token_mask] = window.token_ids[tokens].numpy()
            kept_mask = np.zeros_like(token_mask)
            kept_mask[token_mask] = window.kept_mask[tokens].numpy()
            yield SequenceBatch(token_ids, kept_mask, row_count=int(kept_mask.sum()), end_state={})

    def _compute_batch(self, batch: SequenceBatch) -> Tensor:
        """Return the activations of all sites side by side, [rows, width], on the device."""
        site_rows = [columns["activations"].to(ROW_DTYPE) for columns in self._capture.capture_batch(batch)]
        return site_rows[0] if len(site_rows) == 1 else torch.cat(site_rows, dim=1)


def _remove_padding(batches: Sequence[SequenceBatch]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `token_ids`, `kept_mask` and `lengths` of a `TokenWindow`."""
    token_ids = []
    kept_masks = []
    lengths = []
    for batch in batches:
        token_mask = batch.token_ids != PADDING_ID
        token_ids.append(torch.from_numpy(batch.token_ids[token_mask]).int())
        kept_masks.append(torch.from_numpy(batch.kept_mask[token_mask]).byte())
        lengths.append(torch.from_numpy(token_mask.sum(1)).int())
    return torch.cat(token_ids), torch.cat(kept_masks), torch.cat(lengths)
