"""The deterministic split of a dataset into training rows and evaluation rows."""

import numpy as np

from sae.errors import UserError

DEFAULT_EVAL_ROWS = 2**15
MIN_SPLIT_ROWS = 2
"""The fewest training rows, and the fewest default evaluation rows: a variance needs two."""
RANGE_LENGTH = 256
"""Evaluation rows come in contiguous ranges of about this length, so that few share a sequence with a training row."""
MIN_RANGE_COUNT = 16


class EvalSplit:
    """Reserves `eval_count` of `total_count` rows for evaluation, in evenly spaced contiguous ranges.

    The split uses no seed, so runs on the same data are evaluated on the same rows.

    Attributes:
        training_count: The number of training rows.
        eval_indices: The dataset indices of the evaluation rows, ascending, [eval_count].
    """

    def __init__(self, total_count: int, eval_count: int) -> None:
        range_count = max(min(eval_count, MIN_RANGE_COUNT), eval_count // RANGE_LENGTH)
        self.training_count = total_count - eval_count
        # Range i is preceded by _training_offsets[i] training rows and _eval_offsets[i] evaluation rows.
        self._training_offsets = np.arange(1, range_count + 1) * self.training_count // range_count
        self._eval_offsets = np.arange(range_count + 1) * eval_count // range_count
        range_lengths = np.diff(self._eval_offsets)
        self.eval_indices = np.arange(eval_count) + np.repeat(self._training_offsets, range_lengths)

    def get_training_indices(self, split_indices: np.ndarray) -> np.ndarray:
        """Map indices within the training split, in [0, training_count), to dataset indices."""
        preceding_range_counts = np.searchsorted(self._training_offsets, split_indices, side="right")
        return split_indices + self._eval_offsets[preceding_range_counts]


def get_evenly_spaced_indices(total_count: int, sample_count: int) -> np.ndarray:
    """Return `sample_count` ascending indices below `total_count`, in evenly spaced contiguous ranges."""
    return EvalSplit(total_count, sample_count).eval_indices


def get_default_eval_count(total_count: int) -> int:
    """Return a tenth of `total_count`, but at most `DEFAULT_EVAL_ROWS`."""
    return min(DEFAULT_EVAL_ROWS, max(MIN_SPLIT_ROWS, total_count // 10))


def check_split_size(name: str, total_count: int, eval_count: int) -> None:
    """Raise `UserError` unless the data `name` has training rows left after `eval_count` are held out."""
    if total_count < eval_count + MIN_SPLIT_ROWS:
        raise UserError(
            f"{name} has {total_count:,} rows, too few to hold out {eval_count:,} for evaluation "
            "and train on the rest.",
            "Pass more data, or lower --eval-rows.",
        )
