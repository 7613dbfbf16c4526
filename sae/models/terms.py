"""`Terms`: how an architecture describes its training loss to the fused step."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Terms:
    """The loss terms of one batch. Every tensor is [nnz], with one element per selected entry.

    With `error(v) = ||decode(v) - target||^2`, summed over the batch, the training step minimizes

        (error(values) + sum(error(v) for v in also + frozen) + coefficient * sum(penalty)) / batch_size
    """

    values: Tensor
    """The latent activations `z`."""
    penalty: Tensor | None = None
    """The sparsity loss of each entry, before multiplication by the coefficient."""
    also: Sequence[Tensor] = ()
    """Further activations to decode. Each adds a reconstruction loss."""
    frozen: Sequence[Tensor] = ()
    """Like `also`, but `w_dec` and `b_dec` get no gradient from these reconstruction losses."""
