"""Evaluation rows that are a uniform sample of a stream of unknown length."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae.data.eval_split import RANGE_LENGTH
from sae.data.token_spans import TokenSpan, split_into_spans

MIN_SLOT_COUNT = 64
"""With fewer slots, the share of each part of the stream would vary too much."""
SEEN_COUNT_KEY = "eval.seen"
STREAM_INDICES_KEY = "eval.indices"
TOKENS_KEY = "eval.tokens"
SLOT_KEY_PREFIX = "eval.rows."


@dataclass(frozen=True)
class EvalReservoir:
    """A reservoir sample of ranges of consecutive rows. It uses no seed, like `EvalSplit`.

    A range that enters the reservoir is exchanged for the range that it evicts, which becomes training data. So no
    row is lost, and no row in the reservoir has been trained on. The object is immutable, so that a buffer's state
    can refer to it without a copy.
    """

    slots: tuple[Tensor, ...]
    """Each is [rows, width], on the CPU."""
    stream_indices: Tensor
    """The index in the stream of each row of the concatenated slots, [evaluation rows]."""
    seen_count: int
    """The number of rows of the stream so far."""
    tokens: Tensor | None
    """The token id and the position of each row, [evaluation rows, 2]. None for plain batches, and in release 0.6."""

    @classmethod
    def from_rows(
        cls, rows: Tensor, stream_indices: np.ndarray, seen_count: int, tokens: Tensor | None = None
    ) -> "EvalReservoir":
        """Start from `rows`, which are at `stream_indices` among the first `seen_count` rows of the stream."""
        slot_count = max(min(len(rows), MIN_SLOT_COUNT), len(rows) // RANGE_LENGTH)
        return cls(rows.tensor_split(slot_count), torch.from_numpy(stream_indices), seen_count, tokens)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "EvalReservoir | None":
        """Return the reservoir in `state`, or None if it has none."""
        if SEEN_COUNT_KEY not in state:
            return None
        slot_count = sum(key.startswith(SLOT_KEY_PREFIX) for key in state)
        slots = tuple(state[f"{SLOT_KEY_PREFIX}{index}"] for index in range(slot_count))
        return cls(slots, state[STREAM_INDICES_KEY], state[SEEN_COUNT_KEY], state.get(TOKENS_KEY))

    def state_dict(self) -> dict[str, Any]:
        slots = {f"{SLOT_KEY_PREFIX}{index}": slot for index, slot in enumerate(self.slots)}
        state = slots | {STREAM_INDICES_KEY: self.stream_indices, SEEN_COUNT_KEY: self.seen_count}
        return state if self.tokens is None else state | {TOKENS_KEY: self.tokens}

    def get_rows(self) -> Tensor:
        """Return the evaluation rows in the order of the stream, [rows, width]."""
        return torch.cat(self.slots)[self.stream_indices.argsort()]

    def get_spans(self) -> list[TokenSpan]:
        """Return the text of the evaluation rows, or an empty list without `tokens`."""
        if self.tokens is None:
            return []
        stream_indices, order = self.stream_indices.sort()
        return split_into_spans(stream_indices.numpy(), *self.tokens[order].numpy().T)

    def exchange_rows(self, new_rows: Tensor, new_tokens: Tensor | None = None) -> tuple["EvalReservoir", np.ndarray]:
        """Sample from the next rows of the stream, by Vitter's algorithm R.

        Args:
            new_rows: [rows, width], on any device. Sampled ranges are overwritten with the evicted rows.
            new_tokens: The `tokens` of `new_rows`, [rows, 2].

        Returns:
            The updated reservoir, and a mask of the overwritten rows, [rows].
        """
        slots = list(self.slots)
        stream_indices = self.stream_indices.clone()
        indices_by_slot = stream_indices.tensor_split(len(slots))
        range_length = math.ceil(len(stream_indices) / len(slots))

        # A range that ends at row n of the stream is sampled with probability (evaluation rows) / n.
        range_starts = np.arange(len(new_rows) // range_length) * range_length
        draws = np.random.default_rng(self.seen_count).integers(self.seen_count + range_starts + range_length)
        is_sampled = draws < len(stream_indices)

        exchanged_mask = np.zeros(len(new_rows), bool)
        for start, draw in zip(range_starts[is_sampled].tolist(), draws[is_sampled].tolist(), strict=True):
            slot_index = draw % len(slots)
            evicted_rows = slots[slot_index]
            stop = start + len(evicted_rows)
            slots[slot_index] = new_rows[start:stop].to("cpu", copy=True)
            new_rows[start:stop] = evicted_rows
            indices_by_slot[slot_index].copy_(self.seen_count + torch.arange(start, stop))
            exchanged_mask[start:stop] = True

        tokens = None
        if self.tokens is not None and new_tokens is not None:
            new_indices = stream_indices - self.seen_count
            tokens = torch.where(new_indices[:, None] >= 0, new_tokens[new_indices.clamp_min(0)], self.tokens)
        return EvalReservoir(tuple(slots), stream_indices, self.seen_count + len(new_rows), tokens), exchanged_mask
