"""Alignment of examples with the text of a cache. A position is an index into the rows that were sampled."""

import numpy as np
import torch
from torch import Tensor

from sae.analysis.example_collector import CONTEXT_BEFORE, CONTEXT_LENGTH
from sae.data.token_index import TokenIndex
from sae.lm.token_decoder import EMPTY_STRING_ID, MAX_CONTINUATION_BYTES, TokenDecoder


class ExampleText:
    """The text around each example.

    A context never extends beyond its segment: a run of consecutive rows within one sequence and one chunk. A token
    that only continues a character has no text, so its activations move to the token that starts the character.

    Args:
        row_indices: [rows], the ascending dataset indices of the sampled rows.
        positions: [latents, slots], the position of each example, or -1.
        chunk_rows: The number of rows in each chunk that the collector received.

    Attributes:
        string_ids: [rows], the string of each sampled row in `token_decoder`.
        centres: [latents, slots]. Like `positions`, but moved to the token that starts the character.
        bounds: [latents, slots, 2], the start and end of the context's columns that are within the segment.
    """

    def __init__(
        self,
        token_index: TokenIndex,
        token_decoder: TokenDecoder,
        row_indices: np.ndarray,
        positions: Tensor,
        chunk_rows: int,
    ) -> None:
        self.string_ids, is_segment_start = _decode_rows(token_index, token_decoder, row_indices)
        is_segment_start[::chunk_rows] = True
        self._positions = positions.clamp_min(0)

        # For each row, the position of the token that starts its character.
        row_positions = torch.arange(len(row_indices))
        starts_character = torch.from_numpy(is_segment_start | (self.string_ids != EMPTY_STRING_ID))
        self._character_starts = row_positions.where(starts_character, 0).cummax(0).values
        centres = self._character_starts[self._positions].maximum(self._positions - CONTEXT_BEFORE)
        self.centres = centres.where(positions >= 0, -1)

        segment_edges = torch.from_numpy(np.append(np.flatnonzero(is_segment_start), len(row_indices)))
        end_indices = torch.searchsorted(segment_edges, self._positions, right=True)
        segment_bounds = torch.stack([segment_edges[end_indices - 1], segment_edges[end_indices]], dim=2)
        self.bounds = (segment_bounds - self.centres[..., None] + CONTEXT_BEFORE).clamp(0, CONTEXT_LENGTH)

    def align_contexts(self, contexts: Tensor) -> None:
        """Recentre `contexts`, [latents, slots, CONTEXT_LENGTH], on `centres` in place.

        The token that starts a character gets the maximum over the character's tokens, and the others get zero.
        """
        row_count = len(self.string_ids)
        # Only the contexts that contain a continuation token change. A prefix sum finds them.
        is_continuation = self._character_starts != torch.arange(row_count)
        continuation_counts = torch.nn.functional.pad(is_continuation.cumsum(0), (1, 0))
        context_starts = self._positions - CONTEXT_BEFORE
        context_ends = (context_starts + CONTEXT_LENGTH).clamp(0, row_count)
        is_affected = continuation_counts[context_ends] > continuation_counts[context_starts.clamp_min(0)]

        source_positions = context_starts[is_affected][:, None] + torch.arange(CONTEXT_LENGTH)
        target_positions = self._character_starts[source_positions.clamp(0, row_count - 1)]
        target_columns = target_positions - self.centres[is_affected][:, None] + CONTEXT_BEFORE
        is_inside = (target_columns >= 0) & (target_columns < CONTEXT_LENGTH)
        values = contexts[is_affected].where(is_inside, 0)
        target_columns = target_columns.where(is_inside, 0)
        contexts[is_affected] = torch.zeros_like(values).scatter_reduce_(1, target_columns, values, "amax")

    def get_context(self, latent: int, slot: int) -> tuple[np.ndarray, slice]:
        """Return the string ids of one example's tokens, and the columns of its context that they correspond to."""
        start_column, end_column = self.bounds[latent, slot].tolist()
        context_start = int(self.centres[latent, slot]) - CONTEXT_BEFORE
        string_ids = self.string_ids[context_start + start_column : context_start + end_column]
        return string_ids, slice(start_column, end_column)


def _decode_rows(
    token_index: TokenIndex, token_decoder: TokenDecoder, row_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's string id, and a mask of the rows that do not directly follow the previous row in the text."""
    # A character at the end of a sampled range may be completed by the tokens after the range.
    lookahead_offsets = np.arange(MAX_CONTINUATION_BYTES + 1)[:, None]
    last_row_index = token_index.row_count - 1
    extended_indices = np.unique(np.minimum(row_indices + lookahead_offsets, last_row_index))
    token_ids, sequence_positions = token_index.read_tokens(extended_indices)
    sampled_indices = np.searchsorted(extended_indices, row_indices)
    string_ids = token_decoder.decode_in_context(token_ids)[sampled_indices]

    follows_gap = np.diff(row_indices) != 1
    starts_sequence = np.diff(sequence_positions[sampled_indices]) <= 0
    return string_ids, np.concatenate([[True], follows_gap | starts_sequence])
