"""The tokens from which a model computes one fill of the replay buffer, and the interface of their source."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from sae.layout import Layout
from sae.origin import Origin

STATE_KEY_PREFIX = "tokens."


@dataclass(frozen=True)
class TokenWindow:
    """Consecutive sequences of the text, without padding. A checkpoint stores these in place of their activations."""

    token_ids: Tensor
    """[tokens], int32."""
    kept_mask: Tensor
    """[tokens], uint8. Each 1 becomes one row."""
    lengths: Tensor
    """The number of tokens in each sequence, [sequences]."""
    end_position: dict[str, int]
    """The position in the text after the last sequence."""

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "TokenWindow":
        return cls(**{field.name: state[STATE_KEY_PREFIX + field.name] for field in fields(cls)})

    def state_dict(self) -> dict[str, Any]:
        return {STATE_KEY_PREFIX + field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def row_count(self) -> int:
        return int(self.kept_mask.count_nonzero())

    def get_row_tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the token id of each row and its position in its sequence, each [rows]."""
        lengths = self.lengths.numpy()
        positions = np.arange(len(self.token_ids)) - np.repeat(lengths.cumsum() - lengths, lengths)
        kept_mask = self.kept_mask.bool().numpy()
        return self.token_ids.numpy()[kept_mask], positions[kept_mask]


class WindowSource(Protocol):
    """A text and a model. Under torchrun, every rank must make the same calls, and gets the same results."""

    layout: Layout
    origin: Origin
    max_batch_rows: int
    """The text is read in batches of at most this many rows."""
    is_waiting: bool
    """Whether a read of the text is in progress, which can block indefinitely."""

    def read_window(self, min_row_count: int) -> TokenWindow | None:
        """Read batches until they have `min_row_count` rows or the text ends. Return None if there was no batch."""

    def seek_after(self, window: TokenWindow) -> None:
        """Make `read_window` continue after `window`, without tokenizing the text before it."""

    def compute_rows(self, window: TokenWindow, out: Tensor) -> Iterator[int]:
        """Write the activations of `window` to `out`, [rows, width], and yield the row count of each part."""

    def get_tokenizer_json(self) -> str | None:
        """Return the serialized tokenizer, if there is one."""
