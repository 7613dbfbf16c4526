"""Reading of documents from one local file, in the stored order or in shuffled blocks."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from sae.lm.columns import ColumnReader, Document
from sae.lm.record_readers import (
    JSON_LINES_SUFFIXES,
    TEXT_ENCODING,
    get_format_suffix,
    is_compressed,
    open_text_file,
    parse_json_lines,
    read_file_records,
    translate_file_errors,
)
from sae.lm.shuffling import generate_permutation
from sae.lm.token_decoder import CONTINUATION_BYTES, MAX_CONTINUATION_BYTES

TEXT_CHUNK_CHARACTERS = 2**17
"""A plain text file is split at line ends into documents of about this length, to bound memory use."""
MIN_BLOCK_BYTES = 2**14
MAX_BLOCK_COUNT = 2**18
"""An uncompressed file of plain text or JSON Lines is shuffled as at most this many blocks of consecutive lines."""


@dataclass(frozen=True)
class TextFile:
    """A table that `column_reader` reads, or plain text if that is None."""

    path: Path
    column_reader: ColumnReader | None

    def read_documents(self, seed: int | None = None) -> Iterator[Document]:
        """Yield the documents. With a `seed`, a file that allows random access is read in shuffled blocks."""
        has_random_access = seed is not None and self.path.is_file() and not is_compressed(self.path)
        if self.column_reader is None:
            return self._read_text_blocks(seed or 0) if has_random_access else self._read_text_chunks()
        if has_random_access and get_format_suffix(self.path) in JSON_LINES_SUFFIXES:
            return self._read_json_blocks(self.column_reader, seed or 0)
        return self.column_reader.read_documents(read_file_records(self.path), self.path)

    def _read_text_chunks(self) -> Iterator[str]:
        with translate_file_errors(self.path), open_text_file(self.path) as file:
            while chunk := file.read(TEXT_CHUNK_CHARACTERS):
                rest_of_line = file.readline(TEXT_CHUNK_CHARACTERS)
                yield chunk + rest_of_line

    def _read_text_blocks(self, seed: int) -> Iterator[str]:
        for _, lines in self._iterate_blocks(seed, splits_lines=True):
            yield "".join(lines)

    def _read_json_blocks(self, column_reader: ColumnReader, seed: int) -> Iterator[Document]:
        # The file's first record selects the column, as it does in the stored order.
        first_record = next(read_file_records(self.path), {})
        column_reader = replace(column_reader, column=column_reader.infer_column(first_record))
        for offset, lines in self._iterate_blocks(seed, splits_lines=False):
            records = parse_json_lines(lines, f"{self.path}, counted from byte {offset:,},")
            yield from column_reader.read_documents(records, self.path)

    def _iterate_blocks(self, seed: int, splits_lines: bool) -> Iterator[tuple[int, list[str]]]:
        """Yield the byte offset and the lines of each block, in random order.

        Args:
            seed: Determines the order.
            splits_lines: Whether a line that is longer than a block may be split.
        """
        file_bytes = self.path.stat().st_size
        block_bytes = max(MIN_BLOCK_BYTES, math.ceil(file_bytes / MAX_BLOCK_COUNT))
        with translate_file_errors(self.path), self.path.open("rb") as file:
            for block_index in generate_permutation(math.ceil(file_bytes / block_bytes), seed):
                offset = block_index * block_bytes
                start = _find_line_start(file, offset, block_bytes)
                if start is None and not splits_lines:
                    continue  # The block is inside a line that started earlier.
                end = _find_line_start(file, offset + block_bytes, block_bytes if splits_lines else -1)
                if start is None:
                    start = _find_character_start(file, offset)
                if end is None:
                    end = _find_character_start(file, offset + block_bytes)
                file.seek(start)
                encoding = TEXT_ENCODING if start == 0 else "utf-8"
                yield start, io.TextIOWrapper(io.BytesIO(file.read(end - start)), encoding).readlines()


def _find_line_start(file: BinaryIO, offset: int, search_bytes: int) -> int | None:
    """Return the first line start or file end from `offset` on, or None if `search_bytes` (-1: all) contain none."""
    if offset == 0:
        return 0
    file.seek(offset - 1)
    line = file.readline(search_bytes)
    if len(line) == search_bytes and not line.endswith(b"\n"):
        return None
    return offset - 1 + len(line)


def _find_character_start(file: BinaryIO, offset: int) -> int:
    file.seek(offset)
    content = file.read(MAX_CONTINUATION_BYTES)
    return offset + len(content) - len(content.lstrip(CONTINUATION_BYTES))
