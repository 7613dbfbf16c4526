"""The argument and the result of a backend's `normalize_batch`."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor


class BatchNormalizer(Protocol):
    """What the kernels use of `sae.data.normalizer.Normalizer`, which documents it."""

    centre: Tensor
    scale: Tensor
    outlier_norm: Tensor
    reference_norm: Tensor
    input_transform: Callable[[Tensor], Tensor] | None

    def normalize_and_clip(self, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]: ...


class NormalizedBatch(NamedTuple):
    x: Tensor
    """[batch, columns], float32."""
    compute_x: Tensor
    """`x`, which a backend may already have cast to its compute type."""
    outlier_mask: Tensor | None
    """[batch], bool. The samples that were clipped. None means that there are none."""

    def filter(self, mask: Tensor) -> "NormalizedBatch":
        """Return the samples at which `mask`, [batch], is true."""
        outlier_mask = None if self.outlier_mask is None else self.outlier_mask[mask]
        return NormalizedBatch(self.x[mask], self.compute_x[mask], outlier_mask)
