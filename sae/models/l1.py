"""The standard SAE: a ReLU encoder, a unit-norm decoder and an L1 penalty.

    z    = relu(pre)
    loss = ||x_hat - target||^2 + coefficient * sum_i z_i

With several output sites, the penalty is `sum_i z_i * sum_s ||w_dec[i, site s]||`.
"""

from torch import Tensor

from sae.codes import Codes
from sae.models.base import SAE


class L1(SAE, name="l1"):
    # Above the default, because the L1 penalty rewards a child latent for absorbing its parent's direction.
    UNTANGLE = 30.0

    def penalty(self, codes: Codes) -> Tensor:
        if len(self.layout.outputs) == 1:
            return codes.values
        # A sum of per-site norms, unlike one joint norm, keeps a site-specific latent's other weights at zero.
        return codes.values * codes.lookup(self.site_norms().sum(1))
