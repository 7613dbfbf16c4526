"""Extraction of a document from each record of a table: a text, token ids or a conversation."""

import itertools
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sae.errors import UserError
from sae.lm.chat import Conversation, parse_conversation
from sae.lm.record_readers import Record

Document = str | list[int] | Conversation
"""A text, the token ids that the model receives, or a conversation."""

TEXT_COLUMN = "text"
TOKEN_ID_COLUMNS = ("input_ids", "tokens", "token_ids")
CHAT_COLUMNS = ("messages", "conversation", "conversations")
ATTENTION_MASK_COLUMN = "attention_mask"


@dataclass(frozen=True)
class ColumnReader:
    """Converts records to documents.

    Attributes:
        column: The column to read. If it is None, it is inferred from the first record.
        prefers_chat: Whether inference prefers a column of conversations to any other.
        applies_attention_mask: Whether token ids whose "attention_mask" is 0 are removed.
    """

    column: str | None
    prefers_chat: bool
    applies_attention_mask: bool

    def infer_column(self, record: Record) -> str:
        """Return `column`, or else the first conventional column name that `record` has."""
        candidates: tuple[str, ...] = (TEXT_COLUMN, *TOKEN_ID_COLUMNS, *CHAT_COLUMNS)
        if self.prefers_chat:
            candidates = (*CHAT_COLUMNS, *candidates)
        return self.column or next((column for column in candidates if column in record), TEXT_COLUMN)

    def read_documents(self, records: Iterable[Record], source_name: object) -> Iterator[Document]:
        """Yield the document of each record. Errors name `source_name`."""
        column = None
        for record in records:
            column = column or self.infer_column(record)
            yield self._extract_document(record, column, source_name)

    def _extract_document(self, record: Record, column: str, source_name: object) -> Document:
        if column not in record:
            raise UserError(
                f"{source_name} has no text column {column!r}.",
                f"Set --column to one of: {', '.join(map(str, record))}.",
            )
        value = record[column]
        if value is None:
            return ""
        if isinstance(value, str):
            if column in TOKEN_ID_COLUMNS or column == CHAT_COLUMNS[0]:
                raise UserError(
                    f"The values in column {column!r} of {source_name} are a string.",
                    "Store them as lists, in JSONL or Parquet.",
                )
            return value
        if isinstance(value, list):
            item_types = set(map(type, value))  # isinstance would accept booleans as integers.
            if item_types <= {int}:
                return self._remove_masked_ids(value, record, source_name)
            if item_types == {dict}:
                return parse_conversation(value, source_name)
        raise UserError(
            f"Column {column!r} of {source_name} has the value {reprlib.repr(value)}, which is not a text, "
            "a list of token ids or a list of messages.",
            f"Correct the value, or set --column to another of: {', '.join(map(str, record))}.",
        )

    def _remove_masked_ids(self, token_ids: list[int], record: Record, source_name: object) -> list[int]:
        attention_mask = record.get(ATTENTION_MASK_COLUMN)
        if attention_mask is None or not self.applies_attention_mask:
            return token_ids
        if not isinstance(attention_mask, list) or len(attention_mask) != len(token_ids):
            raise UserError(
                f"An {ATTENTION_MASK_COLUMN} in {source_name} does not match its {len(token_ids):,} token ids.",
                "Store one 0 or 1 per token id, or remove the column.",
            )
        return list(itertools.compress(token_ids, attention_mask))
