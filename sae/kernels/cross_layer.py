"""The block-sparse matrices of a cross-layer transcoder, expressed as calls of the ordinary kernels.

With `L` layers of `n` latents each, latent `l * n + j` is latent `j` of layer `l`. Both matrices have rows of one
layer's width:

    w_enc   [L * n, d]                  block diagonal: row `l * n + j` reads the input of layer `l`
    w_dec   [L * (L + 1) / 2 * n, d]    block triangular: the `(t + 1) * n` rows from `t * (t + 1) / 2 * n` on are
                                        the outputs at layer `t` of the latents of layers 0 to `t`

A batch, `[batch, L * d]`, is viewed as `[batch * L, d]`, and its codes are rewritten for those rows. For padded codes
every shape is static and the host reads no device value, so a CUDA graph can capture all of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sae.codes import Codes
from sae.kernels import reference
from sae.kernels.latent_shard import UNSHARDED, LatentShard
from sae.kernels.optimizer import FactoredGradient, LearningRate, Optimizer
from sae.kernels.reconstruction import ReconstructionError


@dataclass(frozen=True)
class CausalBlocks:
    """The row layout of the two matrices. Under torchrun, the rows of each are split evenly across the ranks."""

    layer_count: int
    layer_latents: int
    encoder_shard: LatentShard = UNSHARDED

    @property
    def decoder_row_count(self) -> int:
        return self.get_decoder_start(self.layer_count)

    @property
    def decoder_shard(self) -> LatentShard:
        return replace(self.encoder_shard, latent_count=self.decoder_row_count)

    def get_decoder_start(self, target_layer: Any) -> Any:
        """Return the first decoder row that writes to `target_layer`, which is an int or an integer tensor."""
        return target_layer * (target_layer + 1) // 2 * self.layer_latents

    def split_encoder(self, local_rows: Tensor) -> Sequence[Tensor]:
        """Split this rank's encoder rows into one view per layer. Some views may be empty."""
        starts = [layer * self.layer_latents for layer in range(self.layer_count)]
        return _split_local_rows(local_rows, starts, self.encoder_shard)

    def split_decoder(self, local_rows: Tensor) -> Sequence[Tensor]:
        """Split this rank's decoder rows into one view per target layer. Some views may be empty."""
        starts = [self.get_decoder_start(layer) for layer in range(self.layer_count)]
        return _split_local_rows(local_rows, starts, self.decoder_shard)

    def select_threshold(
        self,
        select_fn: Callable[[Tensor, Tensor, Tensor, Tensor], Codes],
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        threshold: Tensor,
        check_fn: Callable[[Tensor], bool] = reference.check_or_assume,
    ) -> Codes:
        """Select in each layer, and return the codes of all layers, `[batch, L * n]`, on every rank.

        Args:
            select_fn: A backend's `select_threshold`, or a differentiable equivalent.
            x: `[batch, L * d]`.
            weight: This rank's encoder rows.
            bias: `[L * n]`.
            threshold: `[L * n]`.
            check_fn: The backend's `check_or_assume`.
        """
        shard = self.encoder_shard
        local_tensors = (weight, bias[shard.local_slice], threshold[shard.local_slice])
        layers = zip(x.chunk(self.layer_count, 1), *map(self.split_encoder, local_tensors), strict=True)
        parts = [select_fn(layer_x.contiguous(), *tensors) for layer_x, *tensors in layers if len(tensors[0])]
        codes = _concatenate_latents(parts, check_fn)
        if not shard.distributed.is_distributed:
            return codes
        return shard.all_gather_codes(codes, first_row=0, first_latent=shard.local_slice.start, row_count=len(x))


class _Patterns(NamedTuple):
    """One sparsity pattern, rewritten for `batch * L` rows."""

    indices: Tensor
    """The `Codes.indices` from which this was computed. Its identity is the cache key."""
    encoder_codes: Codes
    """`[batch * L, L * n]`. The same entries in the same order, each in the row of its own layer."""
    decoder_codes: Codes
    """`[batch * L, decoder rows]`. One copy of each entry for its own layer and for each later one."""
    positions: Tensor
    """For each entry of `decoder_codes`, the position of the entry that it copies."""
    target_layers: Tensor
    """For each entry of `decoder_codes`, the layer to which it writes."""


class CrossLayerBackend:
    """Wraps a backend, which then takes the matrices of `CausalBlocks` in place of `[L * n, L * d]` matrices.

    Operations that involve no weight matrix are delegated unchanged.

    Args:
        backend: The device's kernels.
        blocks: The row layout and the sharding.
        w_dec: The decoder parameter, by which `apply_factored_gradient` distinguishes the two matrices.
    """

    def __init__(self, backend: Any, blocks: CausalBlocks, w_dec: Tensor) -> None:
        self._backend = backend
        self._blocks = blocks
        self._w_dec = w_dec
        self._encoder_backend = blocks.encoder_shard.wrap_backend(backend)
        self._decoder_backend = blocks.decoder_shard.wrap_backend(backend)
        self._cached_patterns: _Patterns | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def prefers_dense(self, codes: Codes, width: int) -> bool:
        """Return False: a dense matmul would multiply every row by the blocks of all `L` target layers."""
        return False

    def select_threshold(self, x: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor) -> Codes:
        backend = self._backend
        return self._blocks.select_threshold(
            backend.select_threshold, x, weight, bias, threshold, backend.check_or_assume
        )

    def decode(self, codes: Codes, weight: Tensor, bias: Tensor) -> Tensor:
        output = self._decoder_backend.decode(self._expand(codes), weight, bias.new_zeros(weight.shape[1]))
        return output.view(codes.row_count, len(bias)).add_(bias)

    def sampled_matmul(self, codes: Codes, source: Tensor, weight: Tensor) -> Tensor:
        products = self._decoder_backend.sampled_matmul(self._expand(codes), self._stack_layers(source), weight)
        return self._sum_over_targets(codes, products)

    def compute_residual(self, codes: Codes, weight: Tensor, bias: Tensor, target: Tensor) -> ReconstructionError:
        layer_count = self._blocks.layer_count
        # A kernel adds one bias to all rows, so the layers' biases are subtracted from the target instead.
        layer_targets = self._stack_layers(target - bias)
        zero_bias = bias.new_zeros(weight.shape[1])
        error = self._decoder_backend.compute_residual(self._expand(codes), weight, zero_bias, layer_targets)
        # The kernel's gradients are those of a mean over `batch * L` rows, and the loss is a mean over `batch`.
        return ReconstructionError(
            residual=error.residual.view(target.shape),
            squared_errors=error.squared_errors.view(-1, layer_count).sum(1),
            output_gradient=error.output_gradient.view(target.shape).mul_(layer_count),
            value_gradients=self._sum_over_targets(codes, error.value_gradients).mul_(layer_count),
        )

    def apply_factored_gradient(
        self, optimizer: Optimizer, gradient: FactoredGradient, lr: LearningRate, unit_norm: bool
    ) -> None:
        patterns = self._get_patterns(gradient.codes)
        factors = [(values, self._stack_layers(source)) for values, source in gradient.factors]
        if optimizer.weight.data_ptr() == self._w_dec.data_ptr():
            backend = self._decoder_backend
            codes = patterns.decoder_codes
            factors = [(self._expand(gradient.codes.with_values(values)).values, source) for values, source in factors]
        else:
            backend = self._encoder_backend
            codes = patterns.encoder_codes
        backend.apply_factored_gradient(optimizer, FactoredGradient(codes, factors, gradient.dense), lr, unit_norm)

    def _stack_layers(self, rows: Tensor) -> Tensor:
        """Reshape `[batch, L * d]` to `[batch * L, d]`."""
        return rows.reshape(-1, rows.shape[1] // self._blocks.layer_count)

    def _expand(self, codes: Codes) -> Codes:
        """Return `_Patterns.decoder_codes` with the values of `codes`."""
        patterns = self._get_patterns(codes)
        decoder_codes = patterns.decoder_codes
        values = codes.values.index_select(0, patterns.positions)
        return decoder_codes.with_values(_zero_padding(values, decoder_codes.valid_mask))

    def _sum_over_targets(self, codes: Codes, expanded_values: Tensor) -> Tensor:
        """Sum `expanded_values`, whose padding is zero, over the copies of each entry of `codes`. Returns `[nnz]`."""
        patterns = self._get_patterns(codes)
        entry_count = len(codes.indices)
        # At most one nonzero value is added to each element, so the result is deterministic on every device.
        by_target = expanded_values.new_zeros(self._blocks.layer_count * entry_count)
        by_target.index_add_(0, patterns.target_layers * entry_count + patterns.positions, expanded_values)
        return by_target.view(self._blocks.layer_count, entry_count).sum(0)

    def _get_patterns(self, codes: Codes) -> _Patterns:
        # One training step asks several times about the same sparsity pattern.
        if self._cached_patterns is None or self._cached_patterns.indices is not codes.indices:
            self._cached_patterns = _build_patterns(codes, self._blocks)
        return self._cached_patterns


def _build_patterns(codes: Codes, blocks: CausalBlocks) -> _Patterns:
    layer_count = blocks.layer_count
    row_count = codes.row_count * layer_count
    entry_count = len(codes.indices)

    # Latents ascend within a row, so the entries are already sorted by (row, layer). Padding sorts last.
    layer_rows = _get_segment_indices(codes.offsets, entry_count) * layer_count + codes.indices // blocks.layer_latents
    if codes.valid_mask is not None:
        layer_rows = layer_rows.where(codes.valid_mask, row_count)
    layer_offsets = torch.searchsorted(layer_rows, torch.arange(row_count + 1, device=layer_rows.device))
    # The indices are cloned because the GPU backend caches each entry's row by the identity of that tensor.
    encoder_shape = (row_count, codes.latents)
    encoder_codes = Codes(layer_offsets, codes.indices.clone(), codes.values, encoder_shape, codes.valid_mask)

    # The entries that write to layer t are a prefix of their row: those of the layers up to t.
    starts = codes.offsets[:-1, None].expand(-1, layer_count).flatten()
    capacity = None if codes.valid_mask is None else layer_count * entry_count
    copies = _concatenate_ranges(starts, layer_offsets[1:] - starts, capacity, entry_count)
    row_targets = torch.arange(row_count, device=starts.device) % layer_count
    first_decoder_rows = blocks.get_decoder_start(row_targets).index_select(0, copies.range_indices)
    indices = _zero_padding(codes.indices.index_select(0, copies.positions) + first_decoder_rows, copies.valid_mask)
    decoder_shape = (row_count, blocks.decoder_row_count)
    decoder_codes = Codes(
        copies.offsets, indices, codes.values.new_empty(len(indices)), decoder_shape, copies.valid_mask
    )
    target_layers = row_targets.index_select(0, copies.range_indices)
    return _Patterns(codes.indices, encoder_codes, decoder_codes, copies.positions, target_layers)


def _concatenate_latents(parts: Sequence[Codes], check_fn: Callable[[Tensor], bool]) -> Codes:
    """Join codes of equal row count along the latents. Padded parts give a result of the capacity of one part."""
    indices = []
    starts = []
    latent_count = 0
    entry_count = 0
    for part in parts:
        indices.append(part.indices + latent_count)
        starts.append(part.offsets[:-1] + entry_count)
        latent_count += part.latents
        entry_count += len(part.indices)
    lengths = torch.stack([part.offsets.diff() for part in parts], 1).flatten()

    capacity = None if parts[0].valid_mask is None else len(parts[0].indices)
    if capacity is not None:
        # As in the selection kernel, an overflow invalidates the step and leaves the codes empty.
        is_within_capacity = lengths.sum() <= capacity
        check_fn(is_within_capacity)
        lengths = lengths * is_within_capacity

    entries = _concatenate_ranges(torch.stack(starts, 1).flatten(), lengths, capacity, entry_count)
    values = torch.cat([part.values for part in parts])
    return Codes(
        entries.offsets[:: len(parts)].contiguous(),
        _zero_padding(torch.cat(indices).index_select(0, entries.positions), entries.valid_mask),
        _zero_padding(values.index_select(0, entries.positions), entries.valid_mask),
        (parts[0].row_count, latent_count),
        entries.valid_mask,
    )


class _Ranges(NamedTuple):
    """The concatenation of several ranges of positions."""

    offsets: Tensor
    """`[ranges + 1]`. Where each range starts in the concatenation."""
    positions: Tensor
    """`[length]`."""
    range_indices: Tensor
    """`[length]`. The range to which each position belongs."""
    valid_mask: Tensor | None
    """`[length]`, bool. False for padding, or None if there is none."""


def _concatenate_ranges(starts: Tensor, lengths: Tensor, capacity: int | None, source_length: int) -> _Ranges:
    """Concatenate `range(start, start + length)`. With a `capacity`, pad to it with positions below `source_length`."""
    offsets = pad(lengths.cumsum(0), (1, 0))
    length = int(offsets[-1]) if capacity is None else capacity
    range_indices = _get_segment_indices(offsets, length)
    counter = torch.arange(length, device=offsets.device)
    positions = counter + (starts - offsets[:-1]).index_select(0, range_indices)
    if capacity is None:
        return _Ranges(offsets, positions, range_indices, None)
    return _Ranges(offsets, positions % source_length, range_indices, counter < offsets[-1])


def _get_segment_indices(offsets: Tensor, length: int) -> Tensor:
    """Return the CSR segment of each of `length` positions. Those beyond `offsets[-1]` count as the last segment."""
    boundaries = offsets[1:-1]
    boundary_counts = offsets.new_zeros(length + 1).index_add_(0, boundaries, torch.ones_like(boundaries))
    return boundary_counts[:-1].cumsum(0)


def _zero_padding(values: Tensor, valid_mask: Tensor | None) -> Tensor:
    return values if valid_mask is None else values.where(valid_mask, 0)


def _split_local_rows(local_rows: Tensor, global_starts: Sequence[int], shard: LatentShard) -> Sequence[Tensor]:
    first_row = shard.local_slice.start or 0
    bounds = [min(max(start - first_row, 0), len(local_rows)) for start in global_starts]
    return local_rows.split([end - start for start, end in pairwise([*bounds, len(local_rows)])])
