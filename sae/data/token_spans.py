"""The text of some rows of a dataset, restored from their stored tokens."""

from typing import NamedTuple

import numpy as np


class TokenSpan(NamedTuple):
    """The tokens of rows that were consecutive within one sequence."""

    token_ids: np.ndarray
    start_position: int
    """The position of the first token in its original sequence."""


def split_into_spans(row_indices: np.ndarray, token_ids: np.ndarray, positions: np.ndarray) -> list[TokenSpan]:
    """Split rows wherever a row or a position is skipped. All arguments are [rows], and `row_indices` ascends."""
    starts = np.flatnonzero((np.diff(row_indices) != 1) | (np.diff(positions) != 1)) + 1
    start_positions = positions[np.concatenate([[0], starts])].tolist()
    return list(map(TokenSpan, np.split(token_ids, starts), start_positions))
