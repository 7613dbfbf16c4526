"""The Triton kernels behind the protocols of `sae.kernels.backend`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from sae.codes import Codes
from sae.kernels import reference
from sae.kernels.counters import StepCounters
from sae.kernels.gpu import coordinate_descent, fused_optimizer, latent_order, prefilter, sparse_decode, topk_selection
from sae.kernels.gpu.bitmask import unpack_mask
from sae.kernels.gpu.counters import update_controller, update_counters
from sae.kernels.gpu.encoder import encode_to_mask
from sae.kernels.gpu.normalization import normalize_batch
from sae.kernels.gpu.prefix_sum import consume_counts
from sae.kernels.normalization import BatchNormalizer, NormalizedBatch
from sae.kernels.optimizer import Adam, FactoredGradient, LearningRate, Optimizer

INFERENCE_CHUNK_BYTES = 2**28
"""The memory for the pre-activations of one chunk of rows."""
MIN_CHUNK_ROWS = 256
FUSED_BATCH_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# Both are estimates; scripts/crossover.py measures them.
MAX_SPARSE_DENSITY = 0.02
"""Dense matmuls are faster than gathers above this fraction of nonzeros."""
DENSE_OVERHEAD_ELEMENTS = 1e9
"""The gathered elements that dense matmuls must save to pay for leaving the CUDA graph."""


class _TritonBackend:
    """The kernels that training and inference share."""

    run_coordinate_descent = staticmethod(coordinate_descent.run_coordinate_descent)
    sampled_matmul = staticmethod(sparse_decode.sampled_matmul)
    decode = staticmethod(sparse_decode.decode)
    compute_reconstruction_sums = staticmethod(reference.compute_reconstruction_sums)
    compute_weight_gradient = staticmethod(reference.compute_weight_gradient)
    select_topk: Callable[..., Codes]

    def __init__(self) -> None:
        self._scratch_counts: dict[int, Tensor] = {}
        self._sorted_indices: Tensor | None = None
        self._order: latent_order.LatentOrder | None = None

    def sum_by_latent(self, codes: Codes) -> Tensor:
        return latent_order.sum_by_latent(self._get_order(codes), codes.values)

    def select_pursuit_candidates(self, x: Tensor, weight: Tensor, k: int) -> Tensor:
        return reference.select_pursuit_candidates(x, weight, k, self.select_topk)

    def prefers_dense(self, codes: Codes, width: int) -> bool:
        if codes.valid_mask is not None:  # inside a CUDA graph
            return False
        excess_nonzeros = len(codes.indices) - MAX_SPARSE_DENSITY * codes.row_count * codes.latents
        return excess_nonzeros * width > DENSE_OVERHEAD_ELEMENTS

    def _get_order(self, codes: Codes) -> latent_order.LatentOrder:
        """Sort `codes` by latent, and cache the result: a step asks several times about the same nonzeros."""
        if self._order is None or self._sorted_indices is not codes.indices:
            self._sorted_indices = codes.indices
            bucket_sizes = self._get_scratch_counts(latent_order.count_buckets(codes), codes.indices.device)
            self._order = latent_order.sort_by_latent(codes, bucket_sizes)
        return self._order

    def _get_scratch_counts(self, length: int, device: torch.device) -> Tensor:
        """Return int32 zeros, which the caller must pass to `consume_counts`. That clears them for the next use."""
        # Rounding up bounds the number of buffers, which are never freed because a CUDA graph may use them.
        size = 1 << length.bit_length()
        if size not in self._scratch_counts:
            self._scratch_counts[size] = torch.zeros(size, dtype=torch.int32, device=device)
        return self._scratch_counts[size][:length]

    def _select_threshold(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        threshold: Tensor,
        capacity: int | None = None,
        enabled: Tensor | None = None,
    ) -> Codes:
        """Select with a 16-bit `weight`. `consume_counts` and `unpack_mask` explain `capacity` and `enabled`."""
        row_counts = self._get_scratch_counts(len(x), x.device)
        mask = encode_to_mask(x, weight, bias, threshold, row_counts)
        offsets = consume_counts(row_counts, capacity or 0, enabled)
        return unpack_mask(mask, offsets, len(weight), bias.dtype, capacity)


class TritonInferenceBackend(_TritonBackend):
    """Gives results in the precision of the weights. Pre-activations exist for one chunk of rows at a time."""

    get_active_indices = staticmethod(reference.get_active_indices)
    check_or_assume = staticmethod(reference.check_or_assume)

    def select_threshold(self, x: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor) -> Codes:
        if weight.dtype == torch.float32:
            return prefilter.select_threshold(x, weight, bias, threshold)
        chunks = x.split(_get_chunk_size(weight))
        return Codes.concatenate([self._select_threshold(chunk, weight, bias, threshold) for chunk in chunks])

    def select_topk(self, x: Tensor, weight: Tensor, bias: Tensor, k: int) -> Codes:
        if weight.dtype == torch.float32:
            return reference.select_topk(x, weight, bias, k, topk_selection.get_topk_indices, _get_chunk_size(weight))
        chunks = x.split(_get_chunk_size(weight))
        return Codes.concatenate([topk_selection.select_topk(chunk, weight, bias, k) for chunk in chunks])


class TritonTrainingBackend(_TritonBackend):
    """Multiplies bfloat16 operands, and accumulates in float32.

    Threshold selection synchronizes with the device to read its number of nonzeros, except within
    `use_fixed_capacity`.

    Attributes:
        step_enabled: A device flag. While it is false, `select_threshold` selects nothing and
            `apply_factored_gradient` changes nothing.
        failed_assumption_count: How many times `check_or_assume` has returned false.
    """

    COMPUTE_DTYPE: torch.dtype | None = torch.bfloat16

    select_topk = staticmethod(topk_selection.select_topk)
    compute_residual = staticmethod(sparse_decode.compute_residual)
    update_controller = staticmethod(update_controller)

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.step_enabled = torch.ones((), dtype=torch.bool, device=device)
        self.failed_assumption_count = 0
        self._capacity: int | None = None

    @contextmanager
    def use_fixed_capacity(self, capacity: int) -> Iterator[None]:
        """Pad selections to `capacity` nonzeros, as a CUDA graph requires. A larger one clears `step_enabled`."""
        self._capacity = capacity
        try:
            yield
        finally:
            self._capacity = None
            self._sorted_indices = None
            self._order = None

    def check_or_assume(self, condition: Tensor) -> bool:
        if self._capacity is not None:
            self.step_enabled &= condition
            return True
        if condition:
            return True
        self.failed_assumption_count += 1
        return False

    def get_active_indices(self, mask: Tensor) -> Tensor:
        return torch.arange(len(mask), device=mask.device)

    def normalize_batch(self, batch: Tensor, normalizer: BatchNormalizer, outlier_count: Tensor) -> NormalizedBatch:
        if normalizer.input_transform is not None or batch.dtype not in FUSED_BATCH_DTYPES:
            return reference.normalize_batch(batch, normalizer, outlier_count, self.check_or_assume)
        enabled = None if self._capacity is None else self.step_enabled
        normalized, finite_mask = normalize_batch(batch.to(outlier_count.device), normalizer, outlier_count, enabled)
        if enabled is not None or self.check_or_assume(finite_mask.all()):
            return normalized
        return normalized.filter(finite_mask)

    def select_threshold(self, x: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor) -> Codes:
        enabled = None if self._capacity is None else self.step_enabled
        return self._select_threshold(x, weight, bias, threshold, self._capacity, enabled)

    def apply_factored_gradient(
        self, optimizer: Optimizer, gradient: FactoredGradient, lr: LearningRate, unit_norm: bool
    ) -> None:
        order = self._get_order(gradient.codes)
        device_lr = self._to_device_scalar(lr)
        fused_optimizer.update_matrix(optimizer, order, gradient, device_lr, unit_norm, self.step_enabled)

    def apply_dense_gradient(self, optimizer: Adam, gradient: Tensor, lr: LearningRate) -> None:
        if gradient.ndim == 1:
            fused_optimizer.update_vector(optimizer, gradient, self._to_device_scalar(lr))
        else:
            optimizer.step(gradient, lr)

    def update_counters(self, counters: StepCounters, codes: Codes, squared_errors: Tensor) -> Tensor:
        return update_counters(counters, self._get_order(codes), codes, squared_errors)

    def _to_device_scalar(self, lr: LearningRate) -> Tensor:
        return lr if isinstance(lr, Tensor) else self.step_enabled.new_full((), lr, dtype=torch.float32)


def _get_chunk_size(weight: Tensor) -> int:
    """Return the number of rows whose pre-activations inference computes at once."""
    chunk_rows = INFERENCE_CHUNK_BYTES // (len(weight) * weight.itemsize)
    return max(1, chunk_rows // MIN_CHUNK_ROWS) * MIN_CHUNK_ROWS
