"""A factored weight gradient in latent order, from which an update kernel computes one row at a time."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sae.kernels.cpu.jit import F32, Array, serial_kernel
from sae.kernels.optimizer import FactoredGradient

LATENTS_PER_BLOCK = 16
"""In an update kernel, the latents that share one allocation of the gradient row."""


class SortedGradient(NamedTuple):
    """A `[latents, width]` gradient. With `entries = slice(latent_offsets[j], latent_offsets[j + 1])`:

    gradient[j] = dense[j] + values[entries] @ sources[source_rows[entries]]
    """

    latent_offsets: Array
    """At least `[latents + 1]`, int64."""
    source_rows: Array
    """`[entries]`, int64."""
    values: Array
    """`[entries]`, float32, without zeros."""
    sources: Tensor
    """`[factors * rows, width]`, float32."""
    dense: Tensor
    """`[latents, width]`, float32. Empty if there is no dense gradient."""


def sort_gradient(gradient: FactoredGradient) -> SortedGradient:
    """Merge the factors of `gradient`, and sort their nonzero entries by latent."""
    codes = gradient.codes
    values, sources = zip(*gradient.factors, strict=True)
    concatenated_sources = torch.cat(sources) if len(sources) > 1 else sources[0]
    dense = concatenated_sources[:0] if gradient.dense is None else gradient.dense
    latent_offsets, source_rows, sorted_values = _sort_by_latent_kernel(
        codes.offsets, codes.indices, torch.stack(values), codes.latents
    )
    return SortedGradient(latent_offsets, source_rows, sorted_values, concatenated_sources, dense)


@serial_kernel
def _sort_by_latent_kernel(
    offsets: Array, indices: Array, values: Array, latent_count: int
) -> tuple[Array, Array, Array]:
    """Transpose the nonzero `values`, `[factors, nnz]`, from CSR to CSC order with a stable counting sort.

    Returns:
        latent_offsets: The entries of latent `j` are `latent_offsets[j] : latent_offsets[j + 1]`.
        source_rows: For each entry, `factor * rows + row`.
        sorted_values: For each entry, its value.
    """
    row_count = len(offsets) - 1
    # Counts are stored two positions late. After the prefix sum, element `j + 1` is the write cursor of latent `j`,
    # and after the scatter it has advanced to the start of latent `j + 1`.
    latent_offsets = np.zeros(latent_count + 2, np.int64)
    for factor_values in values:
        for entry, latent in enumerate(indices):
            latent_offsets[latent + 2] += int(factor_values[entry] != 0)
    for latent in range(latent_count):
        latent_offsets[latent + 2] += latent_offsets[latent + 1]

    source_rows = np.empty(latent_offsets[-1], np.int64)
    sorted_values = np.empty(latent_offsets[-1], F32)
    for factor, factor_values in enumerate(values):
        for row in range(row_count):
            for entry in range(offsets[row], offsets[row + 1]):
                if factor_values[entry] != 0:
                    cursor = latent_offsets[indices[entry] + 1]
                    source_rows[cursor] = factor * row_count + row
                    sorted_values[cursor] = factor_values[entry]
                    latent_offsets[indices[entry] + 1] = cursor + 1
    return latent_offsets, source_rows, sorted_values
