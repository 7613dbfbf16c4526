"""Latent parallelism: the rows of the encoder and decoder matrices are sharded across ranks.

Everything else is replicated: biases, thresholds, counters and the codes. An architecture therefore sees the same
tensors as in a single process, and only the kernels communicate.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from sae.codes import Codes
from sae.kernels import reference
from sae.kernels.backend import SelectionBackend
from sae.kernels.optimizer import FactoredGradient, LearningRate, Optimizer
from sae.kernels.reconstruction import ReconstructionError
from sae.kernels.selection_rules import Above, BatchTop, SelectionRule, Top
from sae.utils.distributed import SINGLE_PROCESS, DistributedContext

BackendT = TypeVar("BackendT")

TOPK_MARGIN_STDS = 6
TOPK_MARGIN_ENTRIES = 2
"""In sharded top-k, each rank first proposes its expected count plus this many standard deviations and entries."""


@dataclass(frozen=True)
class LatentShard:
    """The contiguous range of latents whose weights this rank holds.

    In every method, `weight` is this rank's rows of a matrix, and latent indices are global. Methods that communicate
    must be called by all ranks.
    """

    distributed: DistributedContext = SINGLE_PROCESS
    latent_count: int = 0
    """The number of latents on all ranks together. Unused in a single process."""

    @property
    def local_slice(self) -> slice:
        """This rank's range of the global latent indices."""
        if not self.distributed.is_distributed:
            return slice(None)
        return self.distributed.get_shard_slices(self.latent_count)[self.distributed.rank]

    def get_local_indices(self, latent_indices: Tensor) -> tuple[Tensor | slice, Tensor]:
        """Find the elements of `latent_indices` that belong to this rank.

        Returns:
            positions: Their positions in `latent_indices`.
            local_indices: Their row indices in this rank's `weight`.
        """
        if not self.distributed.is_distributed:
            return slice(None), latent_indices
        local_slice = self.local_slice
        is_local = (latent_indices >= local_slice.start) & (latent_indices < local_slice.stop)
        positions = is_local.nonzero()[:, 0]
        return positions, latent_indices[positions] - local_slice.start

    def whole(self, local_tensor: Tensor) -> Tensor:
        """All-gather `local_tensor`, `[local latents, ...]`, into `[latents, ...]`. Differentiable."""
        if not self.distributed.is_distributed:
            return local_tensor
        return _AllGatherFunction.apply(local_tensor, self.distributed)

    def gather_rows(self, weight: Tensor, latent_indices: Tensor) -> Tensor:
        """Return the rows `latent_indices` of the unsharded matrix, on every rank."""
        if not self.distributed.is_distributed:
            return weight[latent_indices]
        # `unique` sorts, so concatenating the ranks' rows gives the order of `unique_indices`.
        unique_indices, inverse_indices = latent_indices.unique(return_inverse=True)
        _, local_indices = self.get_local_indices(unique_indices)
        return self.whole(weight[local_indices])[inverse_indices]

    def set_rows(self, weight: Tensor, latent_indices: Tensor | slice, rows: Tensor) -> None:
        """Assign `rows` to the rows `latent_indices` of the unsharded matrix. Each rank writes those that it holds.

        A slice is local: it indexes both `weight` and `rows` directly.
        """
        if isinstance(latent_indices, slice):
            weight[latent_indices] = rows[latent_indices]
        else:
            positions, local_indices = self.get_local_indices(latent_indices)
            weight[local_indices] = rows[positions]

    def wrap_backend(self, backend: BackendT) -> BackendT:
        """Return a backend that takes sharded weights and gives the results of `backend` on unsharded ones."""
        if not self.distributed.is_distributed:
            return backend
        return cast(BackendT, _ShardedBackend(backend, self))

    def select(self, rule: SelectionRule, backend: SelectionBackend, x: Tensor, weight: Tensor, bias: Tensor) -> Codes:
        """Apply `rule` with a sharded `weight`. Every rank receives the complete codes."""
        if not self.distributed.is_distributed or isinstance(rule, Above | Top | BatchTop):
            return rule.select(self.wrap_backend(backend), x, weight, bias)

        # The other rules need all latents of a row together, so gather the weight and split the batch instead.
        full_weight = self.whole(weight)
        if len(x) < self.distributed.world_size:
            return rule.select(backend, x, full_weight, bias)
        local_rows = self.distributed.get_shard_slices(len(x))[self.distributed.rank]
        local_codes = rule.select(backend, x[local_rows], full_weight, bias)
        return self.all_gather_codes(local_codes, first_row=local_rows.start, first_latent=0, row_count=len(x))

    def all_gather_codes(self, codes: Codes, first_row: int, first_latent: int, row_count: int) -> Codes:
        """Merge the float32 codes of all ranks into `[row_count, latent_count]` codes.

        Args:
            codes: This rank's block of the result.
            first_row: The global index of its row 0.
            first_latent: The global index of its latent 0.
            row_count: The number of rows in the result.
        """
        # One collective carries (row, latent, value) triples, with each value reinterpreted as int32.
        columns = [(codes.rows + first_row).int(), (codes.indices + first_latent).int(), codes.values.view(torch.int32)]
        triples = torch.cat(self.distributed.all_gather(torch.stack(columns, 1)))
        row_indices, latent_indices, value_bits = triples.unbind(1)

        # Ranks are in latent order, so a stable sort by row leaves each row's latents ascending.
        sorted_rows, order = row_indices.long().sort(stable=True)
        offsets = torch.searchsorted(sorted_rows, torch.arange(row_count + 1, device=sorted_rows.device))
        values = value_bits[order].view(torch.float32)
        return Codes(offsets, latent_indices[order].long(), values, (row_count, self.latent_count))


UNSHARDED = LatentShard()


class _AllGatherFunction(torch.autograd.Function):
    """All-gather along dimension 0. Every rank computes the same loss, so the backward pass is a local slice."""

    @staticmethod
    def forward(ctx: Any, local_tensor: Tensor, distributed: DistributedContext) -> Tensor:
        tensors = distributed.all_gather(local_tensor)
        ctx.start = sum(len(tensor) for tensor in tensors[: distributed.rank])
        ctx.length = len(local_tensor)
        return torch.cat(tensors)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output.narrow(0, ctx.start, ctx.length), None


class _LocalPattern(NamedTuple):
    """The part of a sparsity pattern that belongs to this rank's latents."""

    global_indices: Tensor
    """The `Codes.indices` from which this was computed. Its identity is the cache key."""
    positions: Tensor
    """The positions of the local entries among all entries."""
    offsets: Tensor
    local_indices: Tensor


class _ShardedBackend:
    """Runs a backend on this rank's latents and combines the results of all ranks.

    Operations that involve no weight matrix are delegated unchanged.
    """

    def __init__(self, backend: Any, shard: LatentShard) -> None:
        self._backend = backend
        self._shard = shard
        self._cached_pattern: _LocalPattern | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def select_threshold(self, x: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor) -> Codes:
        local_slice = self._shard.local_slice
        local_codes = self._backend.select_threshold(x, weight, bias[local_slice], threshold[local_slice])
        return self._shard.all_gather_codes(local_codes, first_row=0, first_latent=local_slice.start, row_count=len(x))

    def select_topk(self, x: Tensor, weight: Tensor, bias: Tensor, k: int) -> Codes:
        """Select the global top `k` from each rank's local top `local_k`.

        To save communication, `local_k` is first only somewhat larger than `k / world_size`. That is exact unless all
        `local_k` proposals of some rank are selected in some row; then the selection is repeated with `local_k = k`.
        """
        expected_count = k / self._shard.distributed.world_size
        local_k = min(k, math.ceil(expected_count + TOPK_MARGIN_STDS * expected_count**0.5 + TOPK_MARGIN_ENTRIES))
        indices, values = self._select_topk_from_proposals(x, weight, bias, k, local_k)
        if local_k < k and self._is_any_rank_saturated(indices, local_k):
            indices, values = self._select_topk_from_proposals(x, weight, bias, k, local_k=k)
        return Codes.from_fixed_k(indices, values, self._shard.latent_count)

    def decode(self, codes: Codes, weight: Tensor, bias: Tensor) -> Tensor:
        _, local_codes = self._get_local_codes(codes, weight)
        partial_output = self._backend.decode(local_codes, weight, torch.zeros_like(bias))
        output = self._shard.distributed.all_reduce_sum(partial_output)
        return output.add_(bias)

    def sampled_matmul(self, codes: Codes, source: Tensor, weight: Tensor) -> Tensor:
        positions, local_codes = self._get_local_codes(codes, weight)
        dot_products = torch.zeros_like(codes.values)
        dot_products[positions] = self._backend.sampled_matmul(local_codes, source, weight)
        return self._shard.distributed.all_reduce_sum(dot_products)

    def compute_residual(self, codes: Codes, weight: Tensor, bias: Tensor, target: Tensor) -> ReconstructionError:
        residual = self.decode(codes, weight, bias).sub_(target)
        return ReconstructionError.from_residual(residual, self.sampled_matmul(codes, residual, weight), weight.dtype)

    def apply_factored_gradient(
        self, optimizer: Optimizer, gradient: FactoredGradient, lr: LearningRate, unit_norm: bool
    ) -> None:
        positions, local_codes = self._get_local_codes(gradient.codes, optimizer.weight)
        local_factors = [(values[positions], source) for values, source in gradient.factors]
        local_gradient = FactoredGradient(local_codes, local_factors, gradient.dense)
        self._backend.apply_factored_gradient(optimizer, local_gradient, lr, unit_norm)

    def _select_topk_from_proposals(
        self, x: Tensor, weight: Tensor, bias: Tensor, k: int, local_k: int
    ) -> tuple[Tensor, Tensor]:
        """Return the indices and values, both `[rows, k]`, of the `k` largest of all ranks' top `local_k`."""
        row_count = len(x)
        local_slice = self._shard.local_slice
        local_codes = self._backend.select_topk(x, weight, bias[local_slice], min(local_k, len(weight)))
        proposals = self._shard.all_gather_codes(
            local_codes, first_row=0, first_latent=local_slice.start, row_count=row_count
        )
        proposed_indices = proposals.indices.view(row_count, -1)
        proposed_values = proposals.values.view(row_count, -1)
        positions = reference.get_topk_indices(proposed_values, k)
        return proposed_indices.gather(1, positions), proposed_values.gather(1, positions)

    def _is_any_rank_saturated(self, indices: Tensor, local_k: int) -> bool:
        """Return whether some row of `indices`, `[rows, k]` and ascending, has `local_k` latents of one rank."""
        shard_slices = self._shard.distributed.get_shard_slices(self._shard.latent_count)
        shard_ends = torch.tensor([shard_slice.stop for shard_slice in shard_slices], device=indices.device)
        owner_ranks = torch.bucketize(indices, shard_ends, right=True)
        # Owners ascend within a row, so compare the two ends of each window of `local_k` entries.
        window_count = indices.shape[1] - local_k + 1
        return bool((owner_ranks[:, local_k - 1 :] == owner_ranks[:, :window_count]).any())

    def _get_local_codes(self, codes: Codes, weight: Tensor) -> tuple[Tensor, Codes]:
        """Return the positions of this rank's entries in `codes`, and those entries with local latent indices."""
        pattern = self._cached_pattern
        # One training step calls this several times with the same sparsity pattern.
        if pattern is None or pattern.global_indices is not codes.indices:
            positions, local_indices = self._shard.get_local_indices(codes.indices)
            assert isinstance(positions, Tensor)
            offsets = torch.searchsorted(positions, codes.offsets)
            pattern = _LocalPattern(codes.indices, positions, offsets, local_indices)
            self._cached_pattern = pattern
        local_values = codes.values[pattern.positions]
        local_codes = Codes(pattern.offsets, pattern.local_indices, local_values, (codes.row_count, len(weight)))
        return pattern.positions, local_codes
