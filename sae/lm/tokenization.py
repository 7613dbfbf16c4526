"""Batched tokenization of texts and conversations, in bounded memory."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from sae.errors import UserError
from sae.lm.chat import Conversation, find_role_spans, render_conversation

MAX_TEXT_CHARACTERS = 2**18
"""A longer text is tokenized in parts, because the tokenizer needs over 100 bytes per character."""
REPLACEMENT_CHARACTER = "\ufffd"
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")
_WORD_BOUNDARY_PATTERN = re.compile(r"(?<=\S)[ \n](?=\S)")


def split_text(text: str) -> Iterator[str]:
    """Yield consecutive parts of at most MAX_TEXT_CHARACTERS. A part ends between two words where possible."""
    start = 0
    while len(text) - start > MAX_TEXT_CHARACTERS:
        max_end = start + MAX_TEXT_CHARACTERS
        boundary = _WORD_BOUNDARY_PATTERN.search(text, start + MAX_TEXT_CHARACTERS // 2, max_end)
        end = boundary.start() if boundary else max_end
        yield text[start:end]
        start = end
    yield text[start:]


def tokenize_texts(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """Return the token ids of each text, without adding special tokens. The tokenizer uses every core."""
    valid_texts = [_replace_surrogates(text) for text in texts]
    backend = _get_backend(tokenizer)
    if backend is None:
        return [tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"] for text in valid_texts]
    return [encoding.ids for encoding in backend.encode_batch_fast(valid_texts, add_special_tokens=False)]


def tokenize_conversation(
    tokenizer: Any, conversation: Conversation, roles: Collection[str] | None
) -> tuple[list[int], list[bool] | None]:
    """Return the token ids of the rendered conversation and, with `roles`, which tokens overlap their content."""
    text = render_conversation(tokenizer, conversation)
    if not roles:
        part_ids = (tokenize_texts(tokenizer, [part])[0] for part in split_text(text))
        return list(itertools.chain.from_iterable(part_ids)), None

    backend = _get_backend(tokenizer)
    if backend is None:
        raise UserError("--roles needs token offsets, which this model's tokenizer does not provide.", "Omit --roles.")
    span_offsets = np.array(find_role_spans(tokenizer, conversation, roles, text), np.int64)
    token_ids: list[int] = []
    role_mask: list[bool] = []
    part_offset = 0
    for part in split_text(_replace_surrogates(text)):
        [encoding] = backend.encode_batch([part], add_special_tokens=False)
        token_offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2) + part_offset
        # A token overlaps a span if more spans start before its end than end at or before its start.
        started_counts = np.searchsorted(span_offsets[0::2], token_offsets[:, 1], side="left")
        ended_counts = np.searchsorted(span_offsets[1::2], token_offsets[:, 0], side="right")
        token_ids += encoding.ids
        role_mask += (started_counts > ended_counts).tolist()
        part_offset += len(part)
    return token_ids, role_mask


def _get_backend(tokenizer: Any) -> Any:
    """Return the `tokenizers` backend, if any, without the padding and truncation of the tokenizer's last call."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and (backend.padding or backend.truncation):
        backend.no_padding()
        backend.no_truncation()
    return backend


def _replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which JSON can escape but the tokenizer rejects. The length does not change."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return _SURROGATE_PATTERN.sub(REPLACEMENT_CHARACTER, text)
    return text
