"""The result of `HookedModel.attribute`, and the parsing of its target tokens."""

import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from sae.analysis.latent_index import Latent, LatentIndexer
from sae.codes import Codes
from sae.errors import UserError

DISPLAYED_LATENT_COUNT = 10


class LatentEffect(NamedTuple):
    """One latent's entry in an `Attribution`."""

    latent: Latent
    effect: float
    """The sum over the positions."""
    position: int
    """The position at which the effect has the largest magnitude."""


@dataclass(frozen=True, repr=False, eq=False)
class Attribution:
    """Each latent's effect on a logit: `z * d(logit) / dz`. To first order, ablating it lowers the logit by that much.

    `attribution[latent]` is one latent's effect, summed over the positions.
    """

    logit: float
    """The attributed value, without any ablation."""
    tokens: list[str]
    """The token at each position, including any BOS token."""
    position_effects: Codes
    """[positions, latents]. It stores only the nonzero effects."""
    indexer: LatentIndexer

    @property
    def effects(self) -> Tensor:
        """[latents], summed over the positions. The layers are concatenated, as in the output of `encode`."""
        return self.position_effects.sum_by_latent()

    def __getitem__(self, latent: Latent) -> float:
        return self.effects[self.indexer.to_flat_index(latent)].item()

    def list_largest(self, count: int = DISPLAYED_LATENT_COUNT) -> list[LatentEffect]:
        """Return at most `count` latents with a nonzero effect, in descending order of its magnitude."""
        effects = self.effects
        flat_indices = effects.abs().topk(max(0, min(count, int(effects.count_nonzero())))).indices
        largest = []
        for flat_index in flat_indices.tolist():
            entries = self.position_effects.filter(self.position_effects.indices == flat_index)
            position = int(entries.rows[entries.values.abs().argmax()])
            largest.append(LatentEffect(self.indexer.from_flat_index(flat_index), effects[flat_index].item(), position))
        return largest

    def __repr__(self) -> str:
        lines = [
            f"latent {latent}: {effect:+.3g}, largest at position {position} ({self.tokens[position]!r})"
            for latent, effect, position in self.list_largest()
        ]
        return "\n".join([f"logit {self.logit:.4g}", *lines])


def resolve_token_id(token: str | int, parameter_name: str, tokenizer: Any, vocabulary_size: int) -> int:
    """Return the id of `token`, which is an id or the text of exactly one token."""
    if isinstance(token, str):
        token_ids = tokenizer.encode(token, add_special_tokens=False)
        if len(token_ids) != 1:
            pieces = [tokenizer.decode([token_id]) for token_id in token_ids]
            raise UserError(
                f"{parameter_name} is {token!r}, which has {len(token_ids)} tokens: {pieces}.",
                "Pass one token, with its leading space if it has one, or a token id.",
            )
        return token_ids[0]
    if not (isinstance(token, numbers.Integral) and 0 <= token < vocabulary_size):
        raise UserError(
            f"{parameter_name} is {token!r}.", f"Pass the text of one token, or an id from 0 to {vocabulary_size - 1}."
        )
    return int(token)
