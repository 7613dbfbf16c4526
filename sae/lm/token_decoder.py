"""Conversion of token ids to display strings. A token is a byte string, and may hold only part of a character."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

EMPTY_STRING_ID = 0
MAX_CONTINUATION_BYTES = 3
"""A UTF-8 character is one leading byte and at most this many continuation bytes."""
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))

# Byte-level tokenizers write a printable byte as itself, and the other bytes as consecutive code points from U+0100.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_BYTES_BY_CODE_POINT = {byte: byte for byte in _PRINTABLE_BYTES} | dict(enumerate(_UNPRINTABLE_BYTES, 0x100))


class TokenDecoder:
    """Decodes tokens to string ids, which index a table of distinct strings. `get_strings` looks them up.

    Args:
        tokenizer_json: The contents of a tokenizer.json, which avoids the slow import of transformers.
            If it is None, each token is displayed as its id.
    """

    def __init__(self, tokenizer_json: str | None) -> None:
        self._strings = [""]
        self._string_ids = {"": EMPTY_STRING_ID}
        self._tokenizer_json = tokenizer_json

    def decode_isolated(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the string id of each token on its own. Bytes of incomplete characters become escape sequences."""
        unique_ids, inverse_indices = np.unique(token_ids, return_inverse=True)
        strings = [self._get_bytes(token_id).decode(errors="backslashreplace") for token_id in unique_ids.tolist()]
        string_ids = np.array([self._intern_string(string) for string in strings], np.int32)
        return string_ids[inverse_indices].reshape(token_ids.shape)

    def decode_in_context(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the string id of each token of a text, [tokens].

        A character belongs to the token that holds its first byte. A token that only continues a character gets
        EMPTY_STRING_ID.
        """
        string_ids = self.decode_isolated(token_ids)
        bytes_by_id = {token_id: self._get_bytes(token_id) for token_id in np.unique(token_ids).tolist()}
        partial_ids = [token_id for token_id, content in bytes_by_id.items() if not _is_valid_utf8(content)]
        for index in np.flatnonzero(np.isin(token_ids, partial_ids)).tolist():
            content = bytes_by_id[token_ids[index]].lstrip(CONTINUATION_BYTES)
            if content:
                next_ids = token_ids[index + 1 : index + 1 + MAX_CONTINUATION_BYTES]
                next_bytes = b"".join(bytes_by_id[token_id] for token_id in next_ids)
                continuation_length = len(next_bytes) - len(next_bytes.lstrip(CONTINUATION_BYTES))
                content += next_bytes[:continuation_length]
            string_ids[index] = self._intern_string(content.decode(errors="replace"))
        return string_ids

    def get_strings(self, string_ids: Sequence[int] | np.ndarray) -> list[str]:
        """Look up string ids that this decoder has returned."""
        return [self._strings[string_id] for string_id in string_ids]

    @cached_property
    def _vocabulary(self) -> "_Vocabulary | None":
        # Parsing takes a fraction of a second, and computing a loss decodes no token.
        return _Vocabulary(self._tokenizer_json) if self._tokenizer_json else None

    def _intern_string(self, string: str) -> int:
        if string not in self._string_ids:
            self._string_ids[string] = len(self._strings)
            self._strings.append(string)
        return self._string_ids[string]

    def _get_bytes(self, token_id: int) -> bytes:
        content = self._vocabulary.get_bytes(token_id) if self._vocabulary else None
        return f"[{token_id}]".encode() if content is None else content


class _Vocabulary:
    """The bytes of each token of a byte-level, byte-fallback, WordPiece or SentencePiece tokenizer."""

    def __init__(self, tokenizer_json: str) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        definition = json.loads(tokenizer_json)
        # Decoders can be nested in sequences, so their types are searched for in the serialized form.
        decoder_json = json.dumps(definition["decoder"])
        self._is_byte_level = "ByteLevel" in decoder_json
        self._is_word_piece = "WordPiece" in decoder_json
        self._added_token_ids = {token["id"] for token in definition["added_tokens"]}
        self._end_of_word = definition["model"].get("end_of_word_suffix") or " "

    def get_bytes(self, token_id: int) -> bytes | None:
        """Return the text of a token as bytes, or None if `token_id` is not in the vocabulary."""
        token = self._tokenizer.id_to_token(token_id) if token_id >= 0 else None
        if token is None:
            return None
        if token_id in self._added_token_ids:
            return token.encode()
        if self._is_byte_level and all(ord(character) in _BYTES_BY_CODE_POINT for character in token):
            content = token.translate(_BYTES_BY_CODE_POINT).encode("latin-1")
            return content.replace(self._end_of_word.encode(), b" ")
        byte_fallback = re.fullmatch("<0x([0-9A-F]{2})>", token)
        if byte_fallback:
            return bytes.fromhex(byte_fallback[1])
        if self._is_word_piece:
            text = token.removeprefix("##") if token.startswith("##") else f" {token}"
            return text.encode()
        return token.replace("▁", " ").replace(self._end_of_word, " ").encode()


def get_tokenizer_json(tokenizer: Any) -> str | None:
    """Return the tokenizer.json of a Hugging Face tokenizer, or None if it has no `tokenizers` backend."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return None if backend is None else backend.to_str()


def _is_valid_utf8(content: bytes) -> bool:
    return content.decode(errors="ignore").encode() == content
