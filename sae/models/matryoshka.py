"""Matryoshka (Bussmann et al., 2025): BatchTopK in which each prefix of the latents must reconstruct the target.

    loss = sum over m in prefixes of ||z[:m] @ w_dec[:m] + b_dec - target||^2

The last prefix is always all latents. The default prefixes are 1/16, 1/4 and all of them.
"""

from typing import Any

from sae.codes import Codes
from sae.errors import UserError
from sae.models.batchtopk import BatchTopK
from sae.models.terms import Terms


class Matryoshka(BatchTopK, name="matryoshka"):
    OPTIONS = BatchTopK.OPTIONS | {"prefixes": None}
    # Latents in the short prefixes take most of the top-k slots, so the others fire rarely and die more easily.
    INITIAL_THRESHOLD_FRACTION = 0.7
    LR_SHARE = 0.6
    # The prefix losses already reduce absorption, and a new parent latent outside a prefix increases its error.
    RECYCLE = 0.0
    UNTANGLE = 0.0

    @classmethod
    def resolve_options(cls, latents: int, options: dict[str, Any]) -> dict[str, Any]:
        requested_prefixes = options["prefixes"] or [latents // 16, latents // 4]
        prefixes = sorted({*requested_prefixes, latents} - {0})
        if prefixes[-1] > latents:
            raise UserError(f"A prefix of {prefixes[-1]:,} exceeds the {latents:,} latents.", "Lower --prefixes.")
        return options | {"prefixes": prefixes}

    def terms(self, selected: Codes) -> Terms:
        values = super().terms(selected).values
        proper_prefixes = self.options["prefixes"][:-1]
        prefix_values = [values * (selected.indices < prefix) for prefix in proper_prefixes]
        return Terms(values, also=prefix_values)
