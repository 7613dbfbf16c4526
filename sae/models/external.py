"""Architectures that exist to load other frameworks' SAEs."""

from typing import Any

from sae.codes import Codes
from sae.errors import UserError
from sae.kernels.selection_rules import GroupMaxRule, SelectionRule
from sae.models.base import SAE, elementwise
from sae.models.topk import TopK


class GroupMax(TopK, name="groupmax"):
    """From sparsify: `z = relu(pre)` at the largest entry of each of `l0` contiguous groups of latents."""

    @classmethod
    def resolve_options(cls, latents: int, options: dict[str, Any]) -> dict[str, Any]:
        if latents % options["l0"] != 0:
            raise UserError(
                f"groupmax cannot split {latents:,} latents into {options['l0']:g} equal groups.",
                "Set --l0 to a divisor of --latents.",
            )
        return super().resolve_options(latents, options)

    def rule(self) -> SelectionRule:
        return GroupMaxRule(self.options["l0"])


class SignedTopK(TopK, name="topk-signed"):
    """From OpenAI: `z = pre` at the `l0` largest entries of each row, without a ReLU."""

    TRAINABLE = False

    @elementwise
    def activate(self, selected: Codes) -> Codes:
        return selected


class TanhReLU(SAE, name="tanh-relu"):
    """From early SAELens releases: `z = tanh(relu(pre))`."""

    TRAINABLE = False

    @elementwise
    def activate(self, selected: Codes) -> Codes:
        return selected.with_values(selected.values.tanh())
