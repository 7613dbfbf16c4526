"""The hooks that modify a language model's activations at an SAE's output site."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sae.analysis.hook_slice import HookSlice, UnreachedSiteError
from sae.errors import UserError
from sae.lm.sequences import PADDING_ID, SequenceChunker

UNKNOWN_TOKEN_ID = -2
"""Stands for a token that was passed as an embedding. It is neither padding nor a special token."""


class Intervention:
    """Sets the output site to `f(x)`, or adds `f(x)` to it, where `x` is the value at the input site.

    In each forward pass the hooks run in this order: `select_tokens`, `read_input`, `write_output`, `check_applied`.

    Args:
        output_fn: `f`, from [tokens, input width] to a tensor that broadcasts to [tokens, output width].
        additive: Add `f(x)` to the site instead of replacing its value.
        token_mask: [sequences, positions], the tokens to modify. The default is those that `chunker` keeps.
        chunker: The tokenization rules of the SAE's training data.
        in_place: Overwrite the site's tensor instead of returning a new one.
    """

    def __init__(
        self,
        input_slice: HookSlice,
        output_slice: HookSlice,
        output_fn: Callable[[Tensor], Tensor],
        *,
        additive: bool,
        token_mask: Tensor | None,
        chunker: SequenceChunker,
        in_place: bool,
    ) -> None:
        self._input_slice = input_slice
        self._output_slice = output_slice
        self._output_fn = output_fn
        self._additive = additive
        self._token_mask = token_mask
        self._chunker = chunker
        self._in_place = in_place
        # The state of the current forward pass.
        self._selected_tokens = torch.empty(0, dtype=torch.bool)
        self._pending_output: Tensor | None = None
        self._is_applied = False

    def select_tokens(self, _model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Determine which tokens of this forward pass to modify. This is a pre-hook of the whole model."""
        token_mask = self._token_mask
        if token_mask is None:
            token_ids, positions = _get_token_ids_and_positions(args, kwargs)
            token_mask = torch.from_numpy(self._chunker.compute_kept_mask(token_ids.numpy(), positions.numpy()))
        self._selected_tokens = token_mask.flatten()
        self._is_applied = False

    def check_applied(self, *_hook_arguments: Any) -> None:
        """Raise UserError if the forward pass that has just ended never reached the output site."""
        if not self._is_applied:
            raise UnreachedSiteError(self._output_slice.hook_point)

    def read_input(self, value: Tensor) -> None:
        """Compute `f(x)` from the value at the input site."""
        x = self._input_slice.extract_rows(value, len(self._selected_tokens))
        self._pending_output = self._output_fn(x)

    def write_output(self, value: Tensor) -> Tensor:
        """Return the modified value of the output site."""
        if self._pending_output is None:
            raise UserError(
                "This transcoder's target site runs before its input site, so it cannot modify the model.",
                "Use a transcoder whose target follows its input.",
            )
        output = self._pending_output.to(value)
        self._pending_output = None
        self._is_applied = True

        selected_tokens = self._selected_tokens.to(value.device)
        token_count = len(selected_tokens)
        columns = self._output_slice.columns
        modified = value.reshape(token_count, -1).clone()
        original = modified[:, columns].clone()
        baseline = original
        if not self._additive:
            # This leaves what `extract_rows` subtracts: the row mean, the value bias, or nothing.
            baseline = original - self._output_slice.extract_rows(value, token_count).to(value)
        modified[:, columns] = torch.where(selected_tokens[:, None], baseline + output, original)

        modified = modified.view_as(value)
        if self._in_place:
            return value.copy_(modified)
        return modified


def _get_token_ids_and_positions(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the token ids, with PADDING_ID for padding, and their positions. Both are [sequences, positions].

    `args` and `kwargs` are those of the model's forward pass. Positions count the tokens in the key-value cache, and
    do not count left padding.
    """
    input_candidates = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    inputs = next(candidate for candidate in input_candidates if candidate is not None)
    sequence_count, position_count = inputs.shape[:2]

    attention_mask = kwargs.get("attention_mask")
    if not (isinstance(attention_mask, Tensor) and attention_mask.ndim == 2):
        # The cache's keyword differs between versions of transformers, so it is identified by its method.
        caches = [value for value in kwargs.values() if hasattr(value, "get_seq_length")]
        cached_count = max((int(cache.get_seq_length()) for cache in caches), default=0)
        attention_mask = torch.ones(sequence_count, cached_count + position_count)
    is_token = attention_mask.bool().cpu()
    positions = is_token.cumsum(1)[:, -position_count:] - 1
    token_ids = torch.full_like(positions, UNKNOWN_TOKEN_ID) if inputs.is_floating_point() else inputs.cpu()
    return token_ids.masked_fill(~is_token[:, -position_count:], PADDING_ID), positions
