"""The token id and sequence position of each row of a dataset."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sae.data.cache_shard import read_column

TOKENIZER_FILE = "tokenizer.json"


class TokenIndex(ABC):
    """The tokens from which a language model computed a dataset's rows."""

    @property
    @abstractmethod
    def row_count(self) -> int:
        """The number of rows of the dataset."""

    @abstractmethod
    def compute_checksum(self) -> int:
        """Return the CRC-32 of all token ids as int32."""

    @abstractmethod
    def read_tokens(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the token ids and the positions within their sequences of the rows at the ascending `indices`."""

    @abstractmethod
    def read_tokenizer_json(self) -> str | None:
        """Return the serialized tokenizer, if it is stored with the tokens."""


@dataclass(frozen=True)
class MemoryTokenIndex(TokenIndex):
    """The tokens of a stream. Both arrays have shape [rows]."""

    token_ids: np.ndarray
    positions: np.ndarray
    tokenizer_json: str | None

    @property
    def row_count(self) -> int:
        return len(self.token_ids)

    def compute_checksum(self) -> int:
        return zlib.crc32(self.token_ids.astype(np.int32).data)

    def read_tokens(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.token_ids[indices], self.positions[indices]

    def read_tokenizer_json(self) -> str | None:
        return self.tokenizer_json


@dataclass(frozen=True)
class CacheTokenIndex(TokenIndex):
    """Reads the token columns of a cache's shards on demand."""

    cache_directory: Path
    shard_paths: Sequence[Path]
    shard_row_counts: Sequence[int]

    @property
    def row_count(self) -> int:
        return sum(self.shard_row_counts)

    def compute_checksum(self) -> int:
        checksum = 0
        for path in self.shard_paths:
            checksum = zlib.crc32(read_column(path, "token_ids").numpy().data, checksum)
        return checksum

    def read_tokens(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shard_offsets = np.cumsum([0, *self.shard_row_counts[:-1]])
        indices_by_shard = np.split(indices, np.searchsorted(indices, shard_offsets[1:]))
        token_ids = []
        positions = []
        for path, offset, shard_indices in zip(self.shard_paths, shard_offsets, indices_by_shard, strict=True):
            if len(shard_indices):
                local_indices = shard_indices - offset
                token_ids.append(read_column(path, "token_ids").numpy()[local_indices])
                positions.append(read_column(path, "positions").numpy()[local_indices])
        return np.concatenate(token_ids), np.concatenate(positions)

    def read_tokenizer_json(self) -> str | None:
        path = self.cache_directory / TOKENIZER_FILE
        return path.read_text(encoding="utf-8") if path.exists() else None
