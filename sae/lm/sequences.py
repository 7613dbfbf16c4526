"""Chunking of documents into the sequences that the model receives, and padding of those sequences."""

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sae.config.schemas import DEFAULT_CONTEXT_LENGTH
from sae.errors import UserError
from sae.lm.chat import Conversation
from sae.lm.columns import Document
from sae.lm.special_tokens import SpecialTokens
from sae.lm.tokenization import split_text, tokenize_conversation, tokenize_texts

PADDING_ID = -1


def get_max_context_length(model: Any, tokenizer: Any) -> int:
    """Return the most tokens that both `model` and `tokenizer`, which may be None, accept in one sequence."""
    position_count = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    tokenizer_limit = sys.maxsize if tokenizer is None else tokenizer.model_max_length
    if position_count is None or position_count <= 0:  # The model has no position limit.
        return tokenizer_limit
    return min(position_count, tokenizer_limit)


def resolve_context_length(requested_length: int | None, max_length: int | None = None) -> int:
    """Return `requested_length` if it is set, and otherwise the default, limited to the model's `max_length`."""
    if requested_length:
        return requested_length
    if max_length is None:
        return DEFAULT_CONTEXT_LENGTH
    return min(DEFAULT_CONTEXT_LENGTH, max_length)


@dataclass(frozen=True)
class TokenSequence:
    """One input sequence of the model."""

    token_ids: list[int]
    kept_positions: list[int]
    """The positions whose activations are used, in ascending order. Each becomes one row."""

    @property
    def row_count(self) -> int:
        return len(self.kept_positions)

    @property
    def kept_token_ids(self) -> list[int]:
        return [self.token_ids[position] for position in self.kept_positions]


def count_rows(sequences: Iterable[TokenSequence]) -> int:
    """Return the total number of kept positions."""
    return sum(sequence.row_count for sequence in sequences)


@dataclass(frozen=True)
class PaddedSequences:
    """The input of one forward pass."""

    token_ids: Tensor
    """[sequences, positions], with PADDING_ID after the end of each sequence."""
    kept_mask: Tensor
    """[sequences, positions]. True at the kept positions."""

    def to_model_inputs(self) -> dict[str, Tensor]:
        """Return the keyword arguments of a Hugging Face model's forward pass."""
        return {"input_ids": self.token_ids.clamp_min(0), "attention_mask": (self.token_ids != PADDING_ID).long()}


def pad_sequences(sequences: Sequence[TokenSequence], device: torch.device) -> PaddedSequences:
    """Pad `sequences` to equal length. Padding is on the right, so that no token's position changes."""
    unpadded_ids = [torch.tensor(sequence.token_ids) for sequence in sequences]
    token_ids = pad_sequence(unpadded_ids, batch_first=True, padding_value=PADDING_ID)
    kept_mask = torch.zeros_like(token_ids, dtype=torch.bool)
    for index, sequence in enumerate(sequences):
        kept_mask[index, sequence.kept_positions] = True
    return PaddedSequences(token_ids.to(device), kept_mask.to(device))


class Chunk(NamedTuple):
    """The token ids of one sequence and, with `roles`, whether each belongs to one of those roles."""

    token_ids: list[int]
    role_mask: list[bool] | None


class SequenceChunker:
    """Splits documents into sequences of at most `context_length` tokens, each from one document.

    Each sequence of a text has the prefix and suffix that the model expects, such as BOS, exactly once. Token ids and
    rendered conversations are used as given: their prefix and suffix, if they have them, are repeated in each sequence.

    Args:
        tokenizer: May be None if every document is a list of token ids. `model_config` is then required.
        context_length: The maximum sequence length.
        keep_special: Whether position 0 and special tokens are kept. Padding never is.
        prepend_bos: If False, BOS is not added to texts.
        roles: If set, only the content of these roles is kept from a conversation.
        position_filter: Maps positions to whether they are kept. It replaces the rule that position 0 is not.
        model_config: The text model's config, for its vocabulary size.
        legacy: Reproduce release 0.5, which added the prefix to every document and did not split long texts.
    """

    def __init__(
        self,
        tokenizer: Any,
        context_length: int,
        keep_special: bool,
        *,
        prepend_bos: bool | None = None,
        roles: Collection[str] | None = None,
        position_filter: Callable[[np.ndarray], np.ndarray] | None = None,
        model_config: Any = None,
        legacy: bool = False,
    ) -> None:
        self.context_length = context_length
        self.keep_special = keep_special
        self._tokenizer = tokenizer
        self._roles = roles
        self._position_filter = position_filter
        self._legacy = legacy
        self._vocabulary_size = getattr(model_config, "vocab_size", None) or len(tokenizer)
        if tokenizer is None:
            self.special_tokens = SpecialTokens.from_model_config(model_config)
        else:
            self.special_tokens = SpecialTokens.from_tokenizer(tokenizer, prepend_bos)
        if context_length <= len(self.special_tokens.prefix_ids) + len(self.special_tokens.suffix_ids):
            raise UserError(
                f"A context of {context_length} tokens holds only this model's special tokens.", "Increase --context."
            )

    @property
    def special_ids(self) -> set[int]:
        """The ids that are kept only with `keep_special`."""
        return self.special_tokens.all_ids

    @property
    def prepends_bos(self) -> bool:
        """Whether each sequence of a text starts with BOS."""
        return self.special_tokens.has_bos_prefix

    def compute_kept_mask(self, token_ids: np.ndarray, positions: np.ndarray | None = None) -> np.ndarray:
        """Return which tokens become rows.

        Args:
            token_ids: [sequences, positions], with PADDING_ID for padding.
            positions: The position of each token in its sequence. The default is its column.
        """
        if positions is None:
            positions = np.arange(token_ids.shape[1])
        excluded_ids = [PADDING_ID]
        if not self.keep_special:
            excluded_ids += self.special_ids
        elif self.special_tokens.dedicated_padding_id is not None and not self._legacy:
            excluded_ids.append(self.special_tokens.dedicated_padding_id)
        kept_mask = np.ones(token_ids.shape, bool)
        for excluded_id in excluded_ids:
            kept_mask &= token_ids != excluded_id
        if self._position_filter is not None:
            kept_mask &= self._position_filter(positions)
        elif not self.keep_special:
            kept_mask &= positions > 0
        return kept_mask

    def split_long_texts(self, documents: Iterable[Document]) -> Iterator[Document]:
        """Yield `documents`, with each text that is too long to tokenize at once replaced by its parts."""
        for document in documents:
            if isinstance(document, str) and not self._legacy:
                yield from split_text(document)
            else:
                yield document

    def chunk_documents(self, documents: Sequence[Document]) -> list[list[Chunk]]:
        """Return the sequences of each document. All texts are tokenized in one call."""
        if self._tokenizer is None and not all(isinstance(document, list) for document in documents):
            raise UserError("The model has no tokenizer, but the input has text.", "Pass only token ids.")
        texts = [document for document in documents if isinstance(document, str)]
        text_ids = iter(tokenize_texts(self._tokenizer, texts))
        chunks_by_document = []
        for document in documents:
            if isinstance(document, str):
                chunks = self._split_into_chunks(self._add_special_tokens(next(text_ids)))
            elif isinstance(document, Conversation):
                chunks = self._split_into_chunks(*tokenize_conversation(self._tokenizer, document, self._roles))
            else:
                chunks = self._split_into_chunks(self._prepare_token_ids(document))
            chunks_by_document.append(chunks)
        return chunks_by_document

    def stack_chunks(self, chunks: Sequence[Chunk]) -> tuple[np.ndarray, np.ndarray]:
        """Return the token ids, right-padded with PADDING_ID, and the kept mask. Both are [sequences, context]."""
        lengths = np.array([len(chunk.token_ids) for chunk in chunks], np.int64)
        token_mask = np.arange(self.context_length) < lengths[:, None]
        token_ids = np.full(token_mask.shape, PADDING_ID, np.int64)
        flat_ids = itertools.chain.from_iterable(chunk.token_ids for chunk in chunks)
        token_ids[token_mask] = np.fromiter(flat_ids, np.int64, int(lengths.sum()))
        kept_mask = self.compute_kept_mask(token_ids)
        for index, chunk in enumerate(chunks):
            if chunk.role_mask is not None:
                kept_mask[index, : len(chunk.role_mask)] &= chunk.role_mask
        return token_ids, kept_mask

    def iterate_sequences(self, documents: Iterable[Document], max_rows: int | None = None) -> Iterator[TokenSequence]:
        """Yield the sequences that have a kept position, until `max_rows` positions have been kept."""
        remaining_rows = max_rows
        for document in self.split_long_texts(documents):
            [chunks] = self.chunk_documents([document])
            _, kept_mask = self.stack_chunks(chunks)
            for chunk, chunk_mask in zip(chunks, kept_mask, strict=True):
                kept_positions = np.flatnonzero(chunk_mask)[:remaining_rows].tolist()
                if kept_positions:
                    yield TokenSequence(chunk.token_ids, kept_positions)
                if remaining_rows is not None:
                    remaining_rows -= len(kept_positions)
                    if remaining_rows == 0:
                        return

    def tokenize_prompt(self, prompt: str) -> list[int]:
        """Return the token ids of a text that the model will continue, which has a prefix but no suffix."""
        if self._tokenizer is None:
            raise UserError("The model has no tokenizer, but the prompt is text.", "Call the model on token ids.")
        [token_ids] = tokenize_texts(self._tokenizer, [prompt])
        return self._add_prefix(token_ids)

    def _add_prefix(self, token_ids: list[int]) -> list[int]:
        prefix_ids = self.special_tokens.prefix_ids
        return token_ids if _starts_with(token_ids, prefix_ids) else prefix_ids + token_ids

    def _add_special_tokens(self, token_ids: list[int]) -> list[int]:
        suffix_ids = self.special_tokens.suffix_ids
        if self._legacy:
            return self.special_tokens.prefix_ids + token_ids + suffix_ids
        token_ids = self._add_prefix(token_ids)
        return token_ids if _ends_with(token_ids, suffix_ids) else token_ids + suffix_ids

    def _prepare_token_ids(self, token_ids: list[int]) -> list[int]:
        if token_ids and (min(token_ids) < 0 or max(token_ids) >= self._vocabulary_size):
            raise UserError(
                f"The text has token ids outside this model's vocabulary of {self._vocabulary_size:,}.",
                "Tokenize it with the model's tokenizer.",
            )
        if self._legacy:
            return self._add_special_tokens(self.special_tokens.strip_special_tokens(token_ids))
        return self.special_tokens.strip_padding(token_ids)

    def _split_into_chunks(self, token_ids: list[int], role_mask: list[bool] | None = None) -> list[Chunk]:
        """Split a document. The prefix and the suffix that it has are repeated in every chunk."""
        prefix_ids = self.special_tokens.prefix_ids
        suffix_ids = self.special_tokens.suffix_ids
        start = len(prefix_ids) if _starts_with(token_ids, prefix_ids) else 0
        suffix_length = len(suffix_ids) if _ends_with(token_ids, suffix_ids) else 0
        end = len(token_ids) - suffix_length
        body_length = self.context_length - start - suffix_length

        def slice_chunk(values: list[Any], offset: int) -> list[Any]:
            return values[:start] + values[offset : min(offset + body_length, end)] + values[end:]

        return [
            Chunk(slice_chunk(token_ids, offset), None if role_mask is None else slice_chunk(role_mask, offset))
            for offset in range(start, end, body_length)
        ]


def _starts_with(token_ids: list[int], prefix_ids: list[int]) -> bool:
    return token_ids[: len(prefix_ids)] == prefix_ids


def _ends_with(token_ids: list[int], suffix_ids: list[int]) -> bool:
    return token_ids[len(token_ids) - len(suffix_ids) :] == suffix_ids
