"""The special token ids of a model: those that surround each sequence, and those that are padding."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

SPECIAL_TOKEN_ROLES = ("bos", "eos", "pad", "cls", "sep")


@dataclass(frozen=True)
class SpecialTokens:
    """Token ids with a structural role. A model may lack any of them."""

    prefix_ids: list[int]
    """Precede the text in every sequence."""
    suffix_ids: list[int]
    """Follow the text in every sequence."""
    ids_by_role: dict[str, int]
    """The keys are among SPECIAL_TOKEN_ROLES."""

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, prepend_bos: bool | None = None) -> "SpecialTokens":
        """Read the ids from a tokenizer. Unless `prepend_bos` is False, the prefix has BOS if the model has one.

        If `prepend_bos` is True and the model has no BOS token, EOS is used, as in TransformerLens.
        """
        encoding = tokenizer("a", return_special_tokens_mask=True)
        token_ids = encoding["input_ids"]
        text_positions = [index for index, is_special in enumerate(encoding["special_tokens_mask"]) if not is_special]
        prefix_ids = token_ids[: text_positions[0]]
        suffix_ids = token_ids[text_positions[-1] + 1 :]
        if prepend_bos is False:
            prefix_ids = [token_id for token_id in prefix_ids if token_id != tokenizer.bos_token_id]
        elif not prefix_ids and tokenizer.bos_token_id is not None:
            # Position 0 is not kept, so put BOS there instead of losing a token of the text.
            prefix_ids = [tokenizer.bos_token_id]
        elif not prefix_ids and prepend_bos and tokenizer.eos_token_id is not None:
            prefix_ids = [tokenizer.eos_token_id]
        return cls(prefix_ids, suffix_ids, _get_ids_by_role(tokenizer))

    @classmethod
    def from_model_config(cls, model_config: Any) -> "SpecialTokens":
        """Read the ids from the config of a model that has no tokenizer."""
        ids_by_role = _get_ids_by_role(model_config)
        return cls([ids_by_role["bos"]] if "bos" in ids_by_role else [], [], ids_by_role)

    @property
    def has_bos_prefix(self) -> bool:
        return self.ids_by_role.get("bos") in self.prefix_ids

    @property
    def all_ids(self) -> set[int]:
        return {*self.prefix_ids, *self.suffix_ids, *self.ids_by_role.values()}

    @property
    def dedicated_padding_id(self) -> int | None:
        """The padding token, unless it also has another role."""
        other_ids = [token_id for role, token_id in self.ids_by_role.items() if role != "pad"]
        padding_id = self.ids_by_role.get("pad")
        return None if padding_id in [*other_ids, *self.prefix_ids, *self.suffix_ids] else padding_id

    def strip_padding(self, token_ids: list[int]) -> list[int]:
        """Remove the padding at both ends of a table's row.

        Many models pad with EOS, which also separates documents. One such token is therefore kept, and only a run of
        them is padding.
        """
        padding_id = self.ids_by_role.get("pad", self.ids_by_role.get("eos"))
        leading_count = _count_leading(token_ids, padding_id)
        trailing_count = _count_leading(reversed(token_ids), padding_id)
        if self.dedicated_padding_id is None:
            if leading_count > 1 and [padding_id] == self.prefix_ids:
                leading_count -= 1  # The last token of the run is BOS.
            elif leading_count == 1:
                leading_count = 0
            if trailing_count == 1:
                trailing_count = 0
        return token_ids[leading_count : len(token_ids) - trailing_count]

    def strip_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Remove every special token at both ends."""
        special_ids = self.all_ids
        positions = [position for position, token_id in enumerate(token_ids) if token_id not in special_ids]
        return token_ids[positions[0] : positions[-1] + 1] if positions else []


def _get_ids_by_role(source: Any) -> dict[str, int]:
    candidates = {role: getattr(source, f"{role}_token_id", None) for role in SPECIAL_TOKEN_ROLES}
    return {role: token_id for role, token_id in candidates.items() if isinstance(token_id, int)}


def _count_leading(token_ids: Iterable[int], repeated_id: int | None) -> int:
    return sum(1 for _ in itertools.takewhile(lambda token_id: token_id == repeated_id, token_ids))
