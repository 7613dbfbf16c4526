"""Conversations, and their rendering with a tokenizer's chat template."""

import itertools
import re
import reprlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sae.errors import UserError, translate_read_errors

Message = dict[str, Any]

STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool")
ROLES_BY_SHAREGPT_NAME = {"human": "user", "gpt": "assistant"}
SPAN_MARKER = "\ufdd0"
"""A Unicode noncharacter, reserved for internal use. It delimits the selected content in a rendered conversation."""
_REASONING_TAG_PATTERN = re.compile(r"(</?think>)")


@dataclass(frozen=True)
class Conversation:
    """Messages in the format of `apply_chat_template`. Each has a "role" and a "content", which are strings."""

    messages: list[Message]

    def __len__(self) -> int:
        """Return the number of characters of content, plus one per message."""
        return sum(len(message["content"]) + 1 for message in self.messages)


def parse_conversation(messages: Sequence[Message], source_name: object) -> Conversation:
    """Validate messages with "role" and "content", or with ShareGPT's "from" and "value"."""
    return Conversation([_parse_message(message, source_name) for message in messages])


def check_roles(roles: Collection[str], document: object) -> None:
    """Raise UserError unless `document` is a conversation, and each of `roles` is standard or occurs in it."""
    if not isinstance(document, Conversation):
        raise UserError("--roles applies only to a column of chat messages.", "Set --column, or omit --roles.")
    valid_roles = dict.fromkeys([*STANDARD_ROLES, *(message["role"] for message in document.messages)])
    for role in roles:
        if role not in valid_roles:
            raise UserError(f"Unknown role {role!r}.", f"Set --roles to some of: {', '.join(valid_roles)}.")


def render_conversation(tokenizer: Any, conversation: Conversation) -> str:
    """Return the text that the model receives, with the template's special tokens."""
    if not tokenizer.chat_template:
        raise UserError(
            "The text is a column of chat messages, but the model's tokenizer has no chat template.",
            "Pass a chat model, or set --column to a column of text.",
        )
    with translate_read_errors("The chat template rejects a conversation", "Correct or remove that conversation."):
        return tokenizer.apply_chat_template(conversation.messages, tokenize=False)


def find_role_spans(tokenizer: Any, conversation: Conversation, roles: Collection[str], text: str) -> list[int]:
    """Return the start and end offsets, alternating, of the content of `roles` in the rendered conversation `text`.

    Searching for the content could match the template's own words, so it is rendered again between markers.
    """
    marked_messages = [
        message | {"content": _mark_content(message["content"])} if message["role"] in roles else message
        for message in conversation.messages
    ]
    segments = render_conversation(tokenizer, Conversation(marked_messages)).split(SPAN_MARKER)
    if len(segments) % 2 == 0 or "".join(segments) != text:
        raise UserError(
            "The chat template rewrites the content of messages, so their tokens cannot be assigned to roles.",
            "Omit --roles.",
        )
    return list(itertools.accumulate(len(segment) for segment in segments[:-1]))


def _mark_content(content: str) -> str:
    """Insert span markers. They exclude outer whitespace and reasoning tags, which templates remove or split on."""
    segments = _REASONING_TAG_PATTERN.split(content)
    for index in range(0, len(segments), 2):
        stripped = segments[index].strip()
        if stripped:
            segments[index] = segments[index].replace(stripped, SPAN_MARKER + stripped + SPAN_MARKER, 1)
    return "".join(segments)


def _parse_message(message: Message, source_name: object) -> Message:
    if "role" not in message and isinstance(message.get("from"), str) and "value" in message:
        message = {"role": ROLES_BY_SHAREGPT_NAME.get(message["from"], message["from"]), "content": message["value"]}
    content = message.get("content") or ""
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    has_content = "content" in message or "tool_calls" in message
    if not (has_content and isinstance(content, str) and isinstance(message.get("role"), str)):
        raise UserError(
            f"{source_name} has the message {reprlib.repr(message)}.",
            'Give each message a "role" and a text "content".',
        )
    # Arrow stores an absent key as None, but templates test whether a key is defined.
    return {key: value for key, value in message.items() if value is not None} | {"content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
