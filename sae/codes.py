"""`Codes`: sparse latent activations in compressed sparse row (CSR) format."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sae.errors import UserError
from sae.utils.tensors import allocate_zeros_like


@dataclass(frozen=True, eq=False)
class Codes:
    """The selected entries of a `[..., latents]` array, in CSR format.

    Leading dimensions are flattened into rows. Each row holds any number of the `nnz` stored entries, and a stored
    value may be zero.
    """

    offsets: Tensor
    """`[rows + 1]`, int64. The entries of row `r` are `offsets[r] : offsets[r + 1]`."""
    indices: Tensor
    """`[nnz]`, int64. The latent index of each entry, ascending within a row."""
    values: Tensor
    """`[nnz]`. The activation of each entry."""
    shape: tuple[int, ...]
    """The shape of the dense array."""
    valid_mask: Tensor | None = None
    """`[nnz]`, bool. False for padding. Set only inside a CUDA graph, where `nnz` is a fixed capacity."""
    sum_by_latent_fn: Callable[["Codes"], Tensor] | None = None
    """The backend's `sum_by_latent`. Set in training, where it makes the gradient of `lookup` deterministic."""

    @classmethod
    def from_fixed_k(cls, indices: Tensor, values: Tensor, latent_count: int) -> "Codes":
        """Build codes with `k` entries per row from `indices` and `values`, both `[rows, k]`."""
        row_count, k = indices.shape
        offsets = torch.arange(0, (row_count + 1) * k, k, device=indices.device)
        return cls(offsets, indices.flatten(), values.flatten(), (row_count, latent_count))

    @classmethod
    def from_dense(cls, dense: Tensor) -> "Codes":
        """Build codes that store every element of `dense`, zeros included."""
        latent_count = dense.shape[-1]
        row_count = dense.numel() // latent_count
        if type(dense) is Tensor:
            offsets, indices = _get_cached_dense_pattern(row_count, latent_count, dense.device)
        else:
            # A tracer's tensor subclasses are invalid outside its trace, so they must not be cached.
            offsets, indices = _build_dense_pattern(row_count, latent_count, dense.device)
        return cls(offsets, indices, dense.flatten(), dense.shape)

    @classmethod
    def concatenate(cls, parts: Sequence["Codes"]) -> "Codes":
        """Join two-dimensional codes along the rows. This is the inverse of `split`."""
        if len(parts) == 1:
            return parts[0]
        row_lengths = [parts[0].offsets[:1], *(part.offsets.diff() for part in parts)]
        offsets = torch.cat(row_lengths).cumsum(0)
        indices = torch.cat([part.indices for part in parts])
        values = torch.cat([part.values for part in parts])
        return cls(offsets, indices, values, (len(offsets) - 1, parts[0].latents))

    @classmethod
    def concatenate_latents(cls, parts: Sequence["Codes"]) -> "Codes":
        """Join codes that have the same rows along the last dimension."""
        first_indices = [0, *itertools.accumulate(part.latents for part in parts)]
        indices = torch.cat([part.indices + first for part, first in zip(parts, first_indices, strict=False)])
        values = torch.cat([part.values for part in parts])
        order = torch.cat([part.rows for part in parts]).argsort(stable=True)
        offsets = torch.stack([part.offsets for part in parts]).sum(0)
        return cls(offsets, indices[order], values[order], (*parts[0].shape[:-1], first_indices[-1]))

    @property
    def row_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def latents(self) -> int:
        """The number of latents."""
        return self.shape[-1]

    @property
    def density(self) -> float:
        """The fraction of the dense array's elements that are stored."""
        return len(self.indices) / max(1, self.row_count * self.latents)

    @property
    def rows(self) -> Tensor:
        """The row index of each entry, `[nnz]`."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.indices))

    def validate(self, latent_count: int) -> None:
        """Raise `UserError` unless these are well-formed CSR arrays. The kernels do no bounds checking."""
        entry_count = len(self.indices)
        is_valid = (
            self.latents == latent_count
            and self.row_count == math.prod(self.shape[:-1])
            and self.values.shape == self.indices.shape == (entry_count,)
            and self.offsets[0] == 0
            and self.offsets[-1] == entry_count
            and (self.offsets.diff() >= 0).all()
            and ((self.indices >= 0) & (self.indices < latent_count)).all()
        )
        if not is_valid:
            raise UserError(
                f"Codes of shape {self.shape} have inconsistent offsets, indices and values, "
                f"or do not match an SAE with {latent_count} latents.",
                "Create them with that SAE's encode_sparse, and modify them with with_values.",
            )

    def with_values(self, values: Tensor) -> "Codes":
        """Return codes with the same sparsity pattern and the given `values`, `[nnz]`."""
        return Codes(self.offsets, self.indices, values, self.shape, self.valid_mask, self.sum_by_latent_fn)

    def filter(self, mask: Tensor) -> "Codes":
        """Return the entries for which `mask`, `[nnz]`, is true."""
        entry_indices = mask.nonzero()[:, 0]
        offsets = torch.searchsorted(entry_indices, self.offsets)
        return Codes(offsets, self.indices[entry_indices], self.values[entry_indices], self.shape)

    def slice_latents(self, start: int, count: int) -> "Codes":
        """Return the two-dimensional codes of `count` consecutive latents from `start` on."""
        selected = self.filter((self.indices >= start) & (self.indices < start + count))
        return Codes(selected.offsets, selected.indices - start, selected.values, (self.row_count, count))

    def lookup(self, per_latent: Tensor) -> Tensor:
        """Return `per_latent[self.indices]`: `[latents]` to `[nnz]`."""
        if self.sum_by_latent_fn is None:
            return per_latent.index_select(0, self.indices)
        return _LookupFunction.apply(per_latent, self)

    def sum_valid(self, per_entry: Tensor) -> Tensor:
        """Return the sum of `per_entry`, `[nnz]`, over the entries that are not padding."""
        if self.valid_mask is None:
            return per_entry.sum()
        return per_entry.where(self.valid_mask, 0).sum()

    def sum_by_latent(self) -> Tensor:
        """Return the sum of each latent's values, `[latents]`. The summation order is deterministic only on the CPU."""
        return self.values.new_zeros(self.latents).index_add(0, self.indices, self.values)

    def count_firings(self) -> Tensor:
        """Return the number of rows in which each latent is nonzero, `[latents]`."""
        return self.with_values((self.values != 0).long()).sum_by_latent()

    def split(self, size: int) -> Iterator["Codes"]:
        """Yield two-dimensional chunks of `size` rows. As with `Tensor.split`, zero rows give one empty chunk."""
        for start in range(0, max(1, self.row_count), size):
            offsets = self.offsets[start : start + size + 1]
            entries = slice(int(offsets[0]), int(offsets[-1]))
            shape = (len(offsets) - 1, self.latents)
            yield Codes(offsets - offsets[0], self.indices[entries], self.values[entries], shape)

    def to_dense(self) -> Tensor:
        """Return the dense array, of shape `self.shape`."""
        dense = allocate_zeros_like(self.values, self.row_count * self.latents)
        dense.scatter_add_(0, self.rows * self.latents + self.indices, self.values)
        return dense.view(self.shape)


@torch.inference_mode(False)  # A cached inference tensor could not be used by a later call that needs autograd.
def _build_dense_pattern(row_count: int, latent_count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the CSR offsets and indices of a `[row_count, latent_count]` array in which every element is stored."""
    offsets = torch.arange(row_count + 1, device=device) * latent_count
    indices = torch.arange(latent_count, device=device).repeat(row_count)
    return offsets, indices


_get_cached_dense_pattern = lru_cache(maxsize=4)(_build_dense_pattern)


class _LookupFunction(torch.autograd.Function):
    """`per_latent[codes.indices]`, with a backward pass that sums in a deterministic order on every device."""

    @staticmethod
    def forward(ctx: Any, per_latent: Tensor, codes: Codes) -> Tensor:
        ctx.codes = codes
        return per_latent.index_select(0, codes.indices)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return ctx.codes.sum_by_latent_fn(ctx.codes.with_values(grad_output)), None
