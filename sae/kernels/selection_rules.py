"""Selection rules: how an architecture specifies which latents are active.

Every rule has `select(backend, x, weight, bias)`, which takes `x`, `[rows, width]`, `weight`, `[latents, width]`, and
`bias`, `[latents]`, and returns `Codes`. Except in `PursuitRule`, the values are entries of the pre-activations
`x @ weight.T + bias`. Rules that have `compute_margins` also support a dense forward pass for small inputs.
"""

import itertools
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from sae.codes import Codes
from sae.kernels import reference
from sae.kernels.backend import SelectionBackend

BATCH_TOPK_THRESHOLD_FACTORS = (1, 0.7, 0.3, 0)
"""Multiples of `BatchTop.guess` to try as the threshold, in order."""

MAX_CHANCE_CORRELATION = 0.5
"""Upper limit on the cosine similarity that pursuit requires of a candidate."""
MIN_ROW_THRESHOLD_FRACTION = 0.5
"""With `PursuitRule.min_snr`, the threshold of a row without noise, relative to the common one."""


@dataclass(frozen=True)
class Above:
    """Threshold selection: the pre-activations that exceed their latent's threshold."""

    floor: Tensor
    """The threshold of each latent, `[latents]`."""

    def select(self, backend: SelectionBackend, x: Tensor, weight: Tensor, bias: Tensor) -> Codes:
        return backend.select_threshold(x, weight, bias, self.floor)

    def compute_margins(self, pre_activations: Tensor) -> Tensor:
        """Return a tensor like `pre_activations`, `[..., latents]`, that is at most 0 at the unselected entries."""
        return pre_activations - self.floor


@dataclass(frozen=True)
class Top:
    """Top-k selection: the `k` largest pre-activations of each row, even if they are negative."""

    k: int

    def select(self, backend: SelectionBackend, x: Tensor, weight: Tensor, bias: Tensor) -> Codes:
        return backend.select_topk(x, weight, bias, min(int(self.k), len(bias)))

    def compute_margins(self, pre_activations: Tensor) -> Tensor:
        """Return a tensor like `pre_activations`, `[..., latents]`, that is 1 at selected entries and 0 elsewhere."""
        k = min(int(self.k), pre_activations.shape[-1])
        topk_indices = pre_activations.topk(k, sorted=False).indices
        return torch.zeros_like(pre_activations).scatter_(-1, topk_indices, 1.0)


@dataclass(frozen=True)
class GroupMaxRule:
    """The largest pre-activation in each of `k` equal groups of consecutive latents."""

    k: int

    def select(self, backend: SelectionBackend, x: Tensor, weight: Tensor, bias: Tensor) -> Codes:
        return reference.select_topk(x, weight, bias, self.k, _get_group_max_indices)


def _get_group_max_indices(pre_activations: Tensor, group_count: int) -> Tensor:
    """Return the latent index of the maximum of each group, `[rows, group_count]`."""
    latent_count = pre_activations.shape[1]
    group_starts = torch.arange(0, latent_count, latent_count // group_count, device=pre_activations.device)
    return pre_activations.unflatten(1, (group_count, -1)).argmax(2) + group_starts


@dataclass(frozen=True)
class BatchTop:
    """Batch top-k selection: a superset of the `k * rows` largest positive pre-activations of the batch.

    It thresholds at `guess`, and lowers the threshold until enough entries pass. The architecture discards the excess.
    """

    k: float
    """The mean number of entries per row."""
    guess: Tensor
    """A scalar estimate of a threshold that at least `k * rows` pre-activations exceed."""

    def select(self, backend: SelectionBackend, x: Tensor, weight: Tensor, bias: Tensor) -> Codes:
        for factor in BATCH_TOPK_THRESHOLD_FACTORS:
            threshold = (factor * self.guess).expand(len(bias))
            codes = backend.select_threshold(x, weight, bias, threshold)
            has_enough_entries = backend.check_or_assume(codes.offsets[-1] >= self.k * len(x))
            if has_enough_entries:
                break
        return codes


@dataclass(frozen=True)
class PursuitRule:
    """Greedy sparse coding: finds codes such that `codes @ weight` approximates `x - origin`.

    Each iteration adds the latents most correlated with the residual as candidates, then refits all values by
    coordinate descent. A row has converged once an iteration activates no new latent. The rows of `weight` must have
    unit norm, and `bias` only sets the dtype of the result.

    The GPU training backend needs static shapes, so its codes also hold a zero entry for each unused slot.
    """

    origin: Tensor
    """`[width]`. Subtracted from the input."""
    threshold: Tensor
    """A scalar. Values at or below it are set to zero."""
    candidate_counts: tuple[int, ...]
    """The maximum number of new candidates per row in each iteration."""
    min_snr: float = 0.0
    """If positive, all candidates are refitted once more, with this multiple of the row's RMS residual as threshold."""

    def select(self, backend: SelectionBackend, x: Tensor, weight: Tensor, bias: Tensor) -> Codes:
        row_count = len(x)
        latent_count = len(weight)
        candidate_counts = [min(count, latent_count) for count in self.candidate_counts]
        slot_count = sum(candidate_counts)

        residual = (x - self.origin).to(torch.promote_types(x.dtype, torch.float32))
        indices = x.new_zeros(row_count, slot_count, dtype=torch.int64)
        values = residual.new_zeros(row_count, slot_count)
        unconverged_mask = x.new_ones(row_count, dtype=torch.bool)

        # Each iteration fills the next `k` slots of every unconverged row.
        for k, used_slots in zip(candidate_counts, itertools.accumulate(candidate_counts), strict=True):
            active_rows = backend.get_active_indices(unconverged_mask)
            active_indices = indices[:, :used_slots].index_select(0, active_rows)
            old_values = values[:, :used_slots].index_select(0, active_rows)
            active_residual = residual.index_select(0, active_rows)

            active_indices[:, -k:] = self._select_candidates(backend, active_residual, weight, k)
            new_values = old_values.clone()
            backend.run_coordinate_descent(active_indices, new_values, weight, active_residual, self.threshold)

            indices[:, :used_slots].index_copy_(0, active_rows, active_indices)
            # `active_rows` may include converged rows, which must keep their values.
            updated_values = new_values.where(unconverged_mask[active_rows, None], old_values)
            values[:, :used_slots].index_copy_(0, active_rows, updated_values)
            residual.index_copy_(0, active_rows, active_residual)
            unconverged_mask[active_rows] &= ((new_values != 0) & (old_values == 0)).any(1)

        if self.min_snr > 0:
            self._refit_with_row_thresholds(backend, indices, values, weight, residual)
        return _convert_slots_to_codes(backend, indices, values, latent_count, bias.dtype)

    def _refit_with_row_thresholds(
        self, backend: SelectionBackend, indices: Tensor, values: Tensor, weight: Tensor, residual: Tensor
    ) -> None:
        """Update `values`, `[rows, slots]`. Each row is divided by its threshold, because the kernel takes a scalar."""
        relative_noise = (residual / self.threshold).square().mean(1, keepdim=True).sqrt()
        row_thresholds = self.threshold * (self.min_snr * relative_noise).clamp_min(MIN_ROW_THRESHOLD_FRACTION)
        values /= row_thresholds
        backend.run_coordinate_descent(indices, values, weight, residual / row_thresholds, values.new_ones(()))
        values *= row_thresholds

    def _select_candidates(self, backend: SelectionBackend, residual: Tensor, weight: Tensor, k: int) -> Tensor:
        """Return up to `k` latents per row, `[rows, k]`, padded with -1.

        A candidate's dot product with the residual exceeds both `threshold` and `chance_correlation * norm(residual)`.
        `chance_correlation` is the expected k-th largest cosine similarity among `latents` random directions.
        """
        latent_count, width = weight.shape
        chance_correlation = NormalDist().inv_cdf(1 - k / (latent_count + 1)) / width**0.5
        chance_correlation = min(MAX_CHANCE_CORRELATION, chance_correlation)
        # Divide by the threshold before taking the norm, because the squares of unscaled values can overflow.
        scaled_residual = residual / self.threshold
        scaled_residual /= (chance_correlation * scaled_residual.norm(dim=1, keepdim=True)).clamp_min(1)
        return backend.select_pursuit_candidates(scaled_residual.to(weight.dtype), weight, k)


def _convert_slots_to_codes(
    backend: SelectionBackend, indices: Tensor, values: Tensor, latent_count: int, dtype: torch.dtype
) -> Codes:
    """Convert unordered `indices` and `values`, both `[rows, slots]`, to CSR format with values of `dtype`."""
    row_count, slot_count = indices.shape
    flat_values = values.flatten()
    positions = backend.get_active_indices(flat_values != 0)
    # Distribute any zero entries over all latents, so that they do not unbalance the per-latent kernels.
    latent_indices = indices.flatten()[positions].where(flat_values[positions] != 0, positions % latent_count)

    row_indices = positions // slot_count
    sort_keys, order = (row_indices * latent_count + latent_indices).sort(stable=True)
    offsets = torch.searchsorted(sort_keys, torch.arange(row_count + 1, device=values.device) * latent_count)
    sorted_values = flat_values[positions[order]].to(dtype)
    return Codes(offsets, sort_keys % latent_count, sorted_values, (row_count, latent_count))


SelectionRule = Above | Top | GroupMaxRule | BatchTop | PursuitRule
