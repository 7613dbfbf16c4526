"""The firing rate and shrinkage of each latent."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae.codes import Codes
from sae.kernels.backend import get_inference_backend
from sae.models import SAE


class LatentMetrics:
    """A `MetricAccumulator` of per-latent metrics.

    The shrinkage of latent j is 1 / s, where s is the scale of its activations that minimizes the squared error while
    the other latents are fixed. With activations z_j, decoder row d_j and error e = x - x_hat, summed over rows:

        s = 1 + sum(z_j * (e @ d_j)) / (sum(z_j^2) * |d_j|^2)
    """

    def __init__(self, model: SAE) -> None:
        self._w_dec = model.w_dec.detach().float()
        self._model = model
        self._row_count = 0
        self._firing_counts = torch.zeros(model.latents, dtype=torch.float64)
        self._squared_activation_sums = torch.zeros(model.latents, dtype=torch.float64)
        self._error_product_sums = torch.zeros(model.latents, dtype=torch.float64)

    def update(self, codes: Codes, error: Tensor, row_offsets: np.ndarray) -> None:
        """Accumulate one batch."""
        backend = self._model.wrap_backend(get_inference_backend(self._w_dec))
        values = codes.values.float()
        error_projections = backend.sampled_matmul(codes.with_values(values), error.to(self._w_dec), self._w_dec)
        self._row_count += len(row_offsets)
        self._firing_counts += codes.count_firings().cpu()
        self._squared_activation_sums += backend.sum_by_latent(codes.with_values(values.square())).cpu()
        self._error_product_sums += backend.sum_by_latent(codes.with_values(values * error_projections)).cpu()

    def compute(self) -> dict[str, Any]:
        """Return `{"latents": {"firing_rate": [...], "shrinkage": [...]}}`. Undefined shrinkages are None."""
        decoder_norms = self._model.compute_decoder_norms().detach().cpu().double()
        squared_output_norms = self._squared_activation_sums * decoder_norms.square()
        denominators = squared_output_norms + self._error_product_sums
        is_defined = (squared_output_norms > 0) & (denominators > 0)
        return {
            "latents": {
                "firing_rate": (self._firing_counts / self._row_count).tolist(),
                "shrinkage": to_optional_list(squared_output_norms / denominators, is_defined),
            }
        }


def to_optional_list(values: Tensor, valid_mask: Tensor) -> list[Any]:
    """Return the 1-D `values` as a list, with None where `valid_mask` is false, because JSON has no NaN."""
    return [value if is_valid else None for value, is_valid in zip(values.tolist(), valid_mask.tolist(), strict=True)]
