"""The shuffle buffer of a model's stream, which reuses rows because they cost far more to compute than to train on."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae.data.cache_shard import COLUMN_DTYPES
from sae.data.dataset import Activations
from sae.data.device_transfer import DeviceTransfer
from sae.data.eval_reservoir import EvalReservoir
from sae.data.eval_split import EvalSplit
from sae.data.shuffle_buffer import BufferState, ShuffleBuffer, ShuffleChunk, draw_sample_indices
from sae.data.token_index import MemoryTokenIndex
from sae.data.token_spans import TokenSpan, split_into_spans
from sae.data.token_window import TokenWindow, WindowSource
from sae.utils.console import ConsoleOutput
from sae.utils.prefetch import Prefetcher

ROW_DTYPE = COLUMN_DTYPES["activations"]
"""A stream has the values that a cache would hold."""
DATA_NAME = "The text"


@dataclass(frozen=True, kw_only=True)
class ReplayPlan:
    """The sizes that, with the text and the seed, determine every batch."""

    window_rows: int
    """The number of rows that are shuffled together. It is rounded up to whole batches of the model."""
    eval_rows: int
    training_rows: int
    """The number of distinct rows to train on."""
    samples: int

    def get_sample_count(self, seen_row_count: int) -> int:
        """Return the number of samples that the first `seen_row_count` rows of the stream provide."""
        return self.samples * max(0, seen_row_count - self.eval_rows) // self.training_rows


class ReplayBuffer(ShuffleBuffer):
    """Computes one window of rows at a time on the training device, and serves it for several shuffled epochs.

    Every row is served `plan.samples / plan.training_rows` times, rounded up or down. The state holds the window's
    tokens and not its rows, so resuming runs the model on one window again, and tokenizes nothing again.

    Args:
        source: The text and the model.
        plan: The sizes.
        first_window: The first window of `source`. It is computed on first use.
        device: Holds the rows.
        console: Shows the progress of a window that is computed outside `iterate_batches`.
        is_placeholder: Whether `first_window` serves only `sample_rows`, because `load_state_dict` will replace it.

    State keys:
        seed: Determines the order of every epoch.
        training_rows: `plan.training_rows`, which is less than the settings imply if the text is short.
        tokens.*: The window.
        eval.*: The evaluation rows before the window. The first window has none.
    """

    def __init__(
        self,
        source: WindowSource,
        plan: ReplayPlan,
        first_window: TokenWindow,
        device: torch.device,
        console: ConsoleOutput,
        is_placeholder: bool = False,
    ) -> None:
        super().__init__(DATA_NAME, source.layout, source.origin, plan.eval_rows)
        self.plan = plan
        self._source = source
        self._console = console
        max_window_rows = max(first_window.row_count, plan.window_rows + source.max_batch_rows)
        with torch.inference_mode(False):
            self._storage = torch.empty(max_window_rows, sum(self.layout.sites), dtype=ROW_DTYPE, device=device)
        self._select_window(first_window, previous_reservoir=None, eval_rows=1 if is_placeholder else plan.eval_rows)

    @property
    def is_waiting_for_data(self) -> bool:
        return self._source.is_waiting

    def describe_passes(self, sample_count: int) -> str:
        row_count = self.plan.training_rows
        description = f"{sample_count / row_count:.3g} passes over a stream of {row_count:,} rows"
        if self.plan.window_rows < row_count:
            description += f", {self.plan.window_rows:,} at a time"
        return description

    def compute_fingerprint(self) -> str:
        raise NotImplementedError("A model's stream is identified by its capture settings.")

    def sample_rows(self, rng: np.random.Generator) -> Tensor:
        self._complete_window()
        indices = self._get_window_indices(draw_sample_indices(self._training_count, rng))
        return self._rows[indices].cpu()

    def iterate_eval_batches(self, batch_size: int) -> Iterator[Tensor]:
        return iter(self._complete_window().get_rows().split(batch_size))

    def read_eval_spans(self) -> list[TokenSpan]:
        return self._complete_window().get_spans()

    def read_training_spans(self, row_count: int) -> list[TokenSpan]:
        """Return the text of the current window, without the evaluation rows."""
        reservoir = self._complete_window()
        window_start = reservoir.seen_count - len(self._rows)
        indices = np.setdiff1d(np.arange(len(self._rows)), reservoir.stream_indices.numpy() - window_start)
        token_ids, positions = self._window.get_row_tokens()
        return split_into_spans(indices, token_ids[indices], positions[indices])

    def get_report_dataset(self) -> Activations:
        """Return the last window with its tokens, except the rows that were exchanged with the evaluation rows."""
        self._complete_window()
        token_ids, positions = self._window.get_row_tokens()
        edges = np.flatnonzero(np.diff(self._exchanged_mask, prepend=True, append=True))
        range_starts, range_stops = edges.reshape(-1, 2).T
        if not len(range_starts):
            return Activations.from_arrays([self._rows], self.name, self.origin_record, self.layout)

        ranges = [self._rows[start:stop] for start, stop in zip(range_starts, range_stops, strict=True)]
        dataset = Activations.from_arrays(ranges, self.name, self.origin_record, self.layout)
        positions[range_starts] = 0  # The context of an example must not extend across a gap.
        is_kept = ~self._exchanged_mask
        dataset.tokens = MemoryTokenIndex(token_ids[is_kept], positions[is_kept], self._source.get_tokenizer_json())
        return dataset

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if state:
            self.plan = replace(self.plan, training_rows=state["training_rows"])
            window = TokenWindow.from_state_dict(state)
            self._select_window(window, EvalReservoir.from_state_dict(state), self.plan.eval_rows)
            self._source.seek_after(window)

    def iterate_chunks(
        self,
        batch_size: int,
        rng: np.random.Generator,
        transfer: DeviceTransfer,
        resume_state: BufferState | None = None,
    ) -> Generator[ShuffleChunk, None, None]:
        """Yield each epoch of each window, until `plan.training_rows` are used or the text ends."""
        seed = resume_state["seed"] if resume_state else int(rng.integers(2**63))
        while True:
            state = {"seed": seed, "training_rows": self.plan.training_rows, **self._window.state_dict()}
            if self._previous_reservoir is not None:
                state |= self._previous_reservoir.state_dict()
            for _ in self._compute_window():
                yield ShuffleChunk(self._rows, None, state)
            # A GPU would be idle while millions of indices are shuffled.
            with closing(Prefetcher(self._iterate_epoch_orders(seed), capacity=1)) as orders:
                for order in orders:
                    yield ShuffleChunk(self._rows, transfer.send_tensor(order), state)

            reservoir = self._complete_window()
            unread_count = self.plan.training_rows + self.plan.eval_rows - reservoir.seen_count
            window = self._source.read_window(min(self.plan.window_rows, unread_count))
            if window is None:
                return
            self._select_window(window, reservoir, self.plan.eval_rows)

    def _select_window(self, window: TokenWindow, previous_reservoir: EvalReservoir | None, eval_rows: int) -> None:
        """Make `window` the current one, without computing its rows."""
        if window.row_count > len(self._storage):
            self._storage = self._storage.new_empty(window.row_count, self._storage.shape[1])
        self._window = window
        self._rows = self._storage[: window.row_count]
        self._previous_reservoir = previous_reservoir
        self._reservoir: EvalReservoir | None = None
        self._exchanged_mask = np.zeros(window.row_count, bool)
        # The first window provides the evaluation rows. Later ones only exchange rows with them.
        self._split = EvalSplit(window.row_count, eval_rows) if previous_reservoir is None else None
        self._training_count = window.row_count if self._split is None else self._split.training_count

    def _compute_window(self) -> Iterator[int]:
        """Compute the window's rows and the evaluation rows, unless that is done. Yield the row count of each part."""
        if self._reservoir is not None:
            return
        yield 0
        yield from self._source.compute_rows(self._window, self._rows)
        tokens = torch.from_numpy(np.stack(self._window.get_row_tokens(), axis=1))
        if self._previous_reservoir is not None:
            self._reservoir, self._exchanged_mask = self._previous_reservoir.exchange_rows(self._rows, tokens)
        elif self._split is not None:
            eval_indices = self._split.eval_indices
            eval_rows = self._rows[eval_indices].cpu()
            self._reservoir = EvalReservoir.from_rows(eval_rows, eval_indices, len(self._rows), tokens[eval_indices])

    def _complete_window(self) -> EvalReservoir:
        """Compute the window if necessary, and return the evaluation rows up to its end."""
        if self._reservoir is None:
            with self._console.progress_bar("Capturing", len(self._rows)) as progress_bar:
                for row_count in self._compute_window():
                    progress_bar.advance(row_count)
        assert self._reservoir is not None, "_compute_window sets the reservoir"
        return self._reservoir

    def _iterate_epoch_orders(self, seed: int) -> Iterator[Tensor]:
        """Yield the window indices of each epoch. The last epoch may be incomplete."""
        start = 0 if self._previous_reservoir is None else self._previous_reservoir.seen_count
        sample_count = self.plan.get_sample_count(start + len(self._rows)) - self.plan.get_sample_count(start)
        rng = np.random.default_rng([seed, start])
        for served_count in range(0, sample_count, self._training_count):
            order = rng.permutation(self._training_count)[: sample_count - served_count]
            yield self._get_window_indices(order)

    def _get_window_indices(self, training_indices: np.ndarray) -> Tensor:
        """Map indices among the window's training rows to indices in the window."""
        if self._split is None:
            return torch.from_numpy(training_indices)
        # A lookup is several times faster than a binary search for each of the shuffled indices.
        return torch.from_numpy(self._split.get_training_indices(np.arange(self._training_count))[training_indices])
