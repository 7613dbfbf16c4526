"""The view that an SAE has of the tensor at a hook point."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sae.errors import UserError
from sae.lm.hook_points import HookPoint, get_block_input, resolve_hook_point
from sae.lm.hooks import eval_mode, register_hook, run_until_hook_points
from sae.origin import SiteOrigin


class UnreachedSiteError(UserError):
    """The forward pass does not call the module of a site."""

    def __init__(self, hook_point: HookPoint) -> None:
        super().__init__(
            f"The model's forward pass on text never reaches the site {hook_point.module!r}.", "Choose another site."
        )


@dataclass(frozen=True)
class HookSlice:
    """The columns at a hook point that an SAE reads or writes."""

    hook_point: HookPoint
    width: int
    head: int | None
    """The attention head whose columns are used, or None for all columns."""
    centred: bool
    """Whether the SAE was trained on rows with their mean subtracted, as TransformerLens produces them."""
    value_bias: Tensor | None
    """[all columns]. The constant part of `hook_z`, if the SAE was trained without it."""

    @classmethod
    def from_origin(cls, model: Any, origin: SiteOrigin, width: int) -> "HookSlice":
        """Resolve the site of `origin` in a Hugging Face model."""
        hook_point = resolve_hook_point(model, str(origin.site))
        value_bias = _compute_value_bias(model, hook_point) if origin.value_bias_folded else None
        return cls(hook_point, width, origin.head, bool(origin.centred), value_bias)

    @property
    def columns(self) -> slice:
        if self.head is None:
            return slice(None)
        return slice(self.head * self.width, (self.head + 1) * self.width)

    def extract_rows(self, value: Tensor | None, token_count: int) -> Tensor:
        """Convert the value at the hook point to the SAE's rows, [token_count, width]."""
        if value is None:
            raise UnreachedSiteError(self.hook_point)
        if token_count not in (len(value), value.shape[:2].numel()):
            raise UserError(
                f"{self.hook_point.module} has shape {tuple(value.shape)}, not one vector for each of {token_count} "
                "tokens.",
                "Check the SAE's site.",
            )
        rows = value.reshape(token_count, -1)[:, self.columns]
        if rows.shape[1] != self.width:
            raise UserError(
                f"{self.hook_point.module} has width {rows.shape[1]}, but the SAE has width {self.width}.",
                "Check the SAE's site.",
            )
        if self.value_bias is not None:
            rows = rows - self.value_bias[self.columns].to(rows)
        if not self.centred:
            return rows
        rows = rows.float()
        return rows - rows.mean(1, keepdim=True)


@torch.no_grad()
def _compute_value_bias(model: Any, hook_point: HookPoint) -> Tensor:
    """Return `b_V + beta @ W_V`, where `beta` is the preceding norm's bias. TransformerLens folds it out of `hook_z`.

    Attention weights sum to 1, so this is the value of `hook_z` when the block's input is zero.
    """
    input_ids = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
    with eval_mode(model), register_hook(model, get_block_input(model, hook_point), torch.zeros_like):
        [value] = run_until_hook_points(model, [hook_point], input_ids=input_ids)
    return value.flatten()
