"""The kernels as dense matmuls in plain PyTorch.

This module defines what every backend computes. It is also the backend for dense codes, and for devices and dtypes
without fused kernels. A weight may have a lower-precision dtype than the other arguments; its matmuls then run in
that dtype.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vecdot

from sae.codes import Codes
from sae.kernels.counters import ControllerParameters, StepCounters
from sae.kernels.normalization import BatchNormalizer, NormalizedBatch
from sae.kernels.optimizer import Adam, FactoredGradient, LearningRate, Optimizer, normalize_rows_
from sae.kernels.reconstruction import ReconstructionError, ReconstructionSums
from sae.utils.chunking import apply_in_chunks, get_chunk_size

COMPUTE_DTYPE: torch.dtype | None = None

SMALL_MATMUL_ELEMENTS = 2**22
SMALL_CUDA_MATMUL_ELEMENTS = 2**32
"""The largest `rows * latents * width` that `is_small_matmul` accepts. On a GPU, sparse codes cost a wait."""
SMALL_CUDA_OUTPUT_ELEMENTS = 2**23
"""On a GPU, also the largest `rows * latents`."""

MIN_EFFECTIVE_ROWS = 8
"""A matmul with fewer rows is bound by reading the weight, and takes as long as one with this many."""

DESCENT_SWEEPS = 4
"""Passes over the slots in one call of `run_coordinate_descent`."""


def is_small_matmul(row_count: int, weight: Tensor) -> bool:
    """Return whether dense encoding and decoding of `row_count` rows is faster than building CSR arrays."""
    element_count = max(MIN_EFFECTIVE_ROWS, row_count) * weight.numel()
    if weight.is_cuda:
        return element_count <= SMALL_CUDA_MATMUL_ELEMENTS and row_count * len(weight) <= SMALL_CUDA_OUTPUT_ELEMENTS
    return element_count <= SMALL_MATMUL_ELEMENTS and weight.is_cpu


def prefers_dense(codes: Codes, width: int) -> bool:
    """Return True, because this backend has only dense matmuls."""
    return True


def check_or_assume(condition: Tensor) -> bool:
    """Return the value of the scalar `condition`."""
    return bool(condition)


def get_active_indices(mask: Tensor) -> Tensor:
    """Return the positions at which the vector `mask` is true."""
    return mask.nonzero()[:, 0]


def compute_pre_activations(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `x @ weight.T + bias`, `[rows, latents]`, in the dtype of `weight`."""
    return torch.addmm(bias.to(weight.dtype), x.to(weight.dtype), weight.T)


def select_threshold(x: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor) -> Codes:
    """Select the entries of `x @ weight.T + bias` that exceed their latent's threshold. As with ReLU, NaN is kept.

    Args:
        x: `[rows, width]`.
        weight: `[latents, width]`.
        bias: `[latents]`.
        threshold: `[latents]`.

    Returns:
        The selected pre-activations, `[rows, latents]`, in the dtype of `bias`.
    """
    # The leading zero makes the cumulative sum of the counts equal to the CSR offsets.
    entry_counts = [x.new_zeros(1, dtype=torch.int64)]
    indices = []
    values = []
    for x_chunk in x.split(get_chunk_size(weight)):
        pre_activations = compute_pre_activations(x_chunk, weight, bias)
        row_indices, latent_indices = (pre_activations <= threshold).logical_not_().nonzero(as_tuple=True)
        entry_counts.append(torch.bincount(row_indices, minlength=len(x_chunk)))
        indices.append(latent_indices)
        values.append(pre_activations[row_indices, latent_indices].to(bias.dtype))
    offsets = torch.cat(entry_counts).cumsum(0)
    return Codes(offsets, torch.cat(indices), torch.cat(values), (len(x), len(weight)))


def get_topk_indices(pre_activations: Tensor, k: int) -> Tensor:
    """Return the indices of each row's `k` largest elements, `[rows, k]`, in ascending index order."""
    return pre_activations.topk(k, sorted=False).indices.sort().values


def select_topk(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    k: int,
    topk_indices_fn: Callable[[Tensor, int], Tensor] = get_topk_indices,
    chunk_size: int | None = None,
) -> Codes:
    """Select the `k` largest entries in each row of `x @ weight.T + bias`, even if they are negative.

    Args:
        x: `[rows, width]`.
        weight: `[latents, width]`.
        bias: `[latents]`.
        k: Entries per row, at most `latents`.
        topk_indices_fn: A replacement for `get_topk_indices`.
        chunk_size: Rows per matmul. Defaults to `get_chunk_size(weight)`.

    Returns:
        The selected pre-activations, `[rows, latents]`, in the dtype of `bias`.
    """

    def select_in_chunk(x_chunk: Tensor) -> tuple[Tensor, Tensor]:
        pre_activations = compute_pre_activations(x_chunk, weight, bias)
        chunk_indices = topk_indices_fn(pre_activations, k)
        return chunk_indices, pre_activations.gather(1, chunk_indices).to(bias.dtype)

    indices, values = apply_in_chunks(select_in_chunk, chunk_size or get_chunk_size(weight), x)
    return Codes.from_fixed_k(indices, values, len(weight))


def select_pursuit_candidates(
    x: Tensor, weight: Tensor, k: int, select_topk_fn: Callable[..., Codes] = select_topk
) -> Tensor:
    """Find, for each row, up to `k` latents whose entry of `x @ weight.T` exceeds 1 or is NaN.

    Args:
        x: `[rows, width]`, scaled so that the candidate threshold is 1.
        weight: `[latents, width]`.
        k: The maximum number of candidates per row.
        select_topk_fn: A replacement for `select_topk`.

    Returns:
        Latent indices, `[rows, k]`, in descending order of dot product, padded with -1.
    """
    zero_bias = x.new_zeros(len(weight), dtype=torch.promote_types(x.dtype, torch.float32))
    codes = select_topk_fn(x, weight, zero_bias, k)
    dot_products, order = codes.values.view(-1, k).sort(dim=1, descending=True, stable=True)
    candidates = codes.indices.view(-1, k).gather(1, order)
    return candidates.masked_fill_(dot_products <= 1, -1)


def run_coordinate_descent(
    indices: Tensor, values: Tensor, weight: Tensor, residual: Tensor, threshold: Tensor
) -> None:
    """Minimize each row's squared residual over its candidate latents, with hard thresholding.

    Each of `DESCENT_SWEEPS` sweeps visits the slots in order, and sets

        new_value = old_value + weight[index] @ residual, or 0 if that is at most `threshold`
        residual += (old_value - new_value) * weight[index]

    A zero slot can become nonzero only in the first sweep, and only if no other slot of its row is active with the
    same latent.

    Args:
        indices: `[rows, slots]`. The latent of each slot, or -1 for a slot that stays zero.
        values: `[rows, slots]`. Updated in place.
        weight: `[latents, width]`, with rows of unit norm.
        residual: `[rows, width]`. The input minus the decoded `values`. Updated in place.
        threshold: A scalar.
    """
    for sweep in range(DESCENT_SWEEPS):
        for slot in range(indices.shape[1]):
            latent_indices = indices[:, slot]
            old_value = values[:, slot]
            direction = weight[latent_indices].to(residual.dtype)
            new_value = old_value + vecdot(direction, residual)

            stays_zero = old_value == 0
            if sweep == 0:
                is_latent_active = ((indices == latent_indices[:, None]) & (values != 0)).any(1)
                stays_zero &= is_latent_active
            new_value.masked_fill_((new_value <= threshold) | (latent_indices < 0) | stays_zero, 0)

            residual.addcmul_((old_value - new_value)[:, None], direction)
            values[:, slot] = new_value


def decode(codes: Codes, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `codes @ weight + bias`, `[rows, width]`, for `weight`, `[latents, width]`, and `bias`, `[width]`."""
    code_chunks = codes.with_values(codes.values.to(weight.dtype)).split(get_chunk_size(weight))
    return torch.cat([code_chunk.to_dense() @ weight + bias for code_chunk in code_chunks])


def compute_residual(codes: Codes, weight: Tensor, bias: Tensor, target: Tensor) -> ReconstructionError:
    """Decode `codes`, and return the error of the reconstruction with its gradients.

    Args:
        codes: `[rows, latents]`, with `nnz` entries.
        weight: `[latents, width]`.
        bias: `[width]`.
        target: `[rows, width]`.
    """
    residual = decode(codes, weight, bias) - target
    return ReconstructionError.from_residual(residual, sampled_matmul(codes, residual, weight), weight.dtype)


def compute_reconstruction_sums(x: Tensor, x_hat: Tensor, centre: Tensor) -> ReconstructionSums:
    """Return the sums of evaluation. `x` and `x_hat` are `[rows, width]`, and `centre` is float64, `[width]`."""
    x = x.double()
    x_hat = x_hat.double()
    row_products = [
        torch.stack([vecdot(target, target), vecdot(output, output), vecdot(target, output)])
        for target, output in ((x, x_hat), (x - centre, x_hat - centre))
    ]
    mean = x.mean(dim=0)
    squared_deviations = (x - mean).square_().sum(dim=0)
    squared_errors = (x - x_hat).square_().sum(dim=0)
    return ReconstructionSums(torch.stack(row_products), mean, squared_deviations, squared_errors)


def sampled_matmul(codes: Codes, source: Tensor, weight: Tensor) -> Tensor:
    """Return `source[i] @ weight[j]` for each entry (i, j) of `codes`, `[nnz]`. `source` is `[rows, width]`."""
    chunk_size = get_chunk_size(weight)
    code_chunks = codes.split(chunk_size)
    source_chunks = source.to(weight.dtype).split(chunk_size)
    dot_products = [
        (source_chunk @ weight.T)[code_chunk.rows, code_chunk.indices]
        for code_chunk, source_chunk in zip(code_chunks, source_chunks, strict=True)
    ]
    return torch.cat(dot_products).to(source.dtype)


def compute_weight_gradient(codes: Codes, source: Tensor) -> Tensor:
    """Return `codes.T @ source`, `[latents, width]`. `source` is `[rows, width]`."""
    gradient = source.new_zeros(codes.latents, source.shape[1])
    chunk_size = get_chunk_size(gradient)
    code_chunks = codes.with_values(codes.values.to(source.dtype)).split(chunk_size)
    for code_chunk, source_chunk in zip(code_chunks, source.split(chunk_size), strict=True):
        gradient.addmm_(code_chunk.to_dense().T, source_chunk)
    return gradient


def sum_by_latent(codes: Codes) -> Tensor:
    """Return the sum of each latent's values, `[latents]`, added in a deterministic order on every device."""
    if codes.values.is_cpu:
        return codes.sum_by_latent()
    # `Codes.sum_by_latent` uses atomic additions on an accelerator.
    sums = codes.values.new_zeros(codes.latents)
    for code_chunk in codes.split(get_chunk_size(sums)):
        sums += code_chunk.to_dense().sum(0)
    return sums


def apply_factored_gradient(
    optimizer: Optimizer, gradient: FactoredGradient, lr: LearningRate, unit_norm: bool
) -> None:
    """Take one optimizer step on a `[latents, width]` weight, and refresh its low-precision copy.

    With `unit_norm`, each gradient row is first projected onto the orthogonal complement of its weight row, and each
    weight row that moved is rescaled to unit L2 norm after the step.
    """
    weight = optimizer.weight
    total_gradient = gradient.dense
    for values, source in gradient.factors:
        factor_gradient = compute_weight_gradient(gradient.codes.with_values(values), source).to(weight.dtype)
        if total_gradient is not None:
            factor_gradient.add_(total_gradient)
        total_gradient = factor_gradient
    assert total_gradient is not None

    if unit_norm:
        parallel_component = vecdot(total_gradient, weight)
        total_gradient.addcmul_(parallel_component[:, None], weight, value=-1)
    moved_mask = optimizer.step(total_gradient, lr)
    if unit_norm:
        normalize_rows_(weight, moved_mask)
    optimizer.refresh_low_precision_copy()


def apply_dense_gradient(optimizer: Adam, gradient: Tensor, lr: LearningRate) -> None:
    """Take one optimizer step with a `gradient` that has the shape of the parameter."""
    optimizer.step(gradient, lr)


def normalize_batch(
    batch: Tensor,
    normalizer: BatchNormalizer,
    outlier_count: Tensor,
    check_fn: Callable[[Tensor], bool] = check_or_assume,
) -> NormalizedBatch:
    """Return the finite rows of `batch`, normalized and clipped, and add its outliers to the scalar `outlier_count`."""
    x, finite_mask, outlier_mask = normalizer.normalize_and_clip(batch)
    outlier_count += outlier_mask.sum()
    normalized = NormalizedBatch(x, x, outlier_mask)
    return normalized if check_fn(finite_mask.all()) else normalized.filter(finite_mask)


def update_counters(counters: StepCounters, codes: Codes, squared_errors: Tensor) -> Tensor:
    """Add one batch to `counters`, in place.

    Args:
        counters: The tensors to update.
        codes: [batch, latents]. The batch's activations.
        squared_errors: [batch]. The squared reconstruction error of each sample.

    Returns:
        [latents]. The number of samples in this batch on which each latent is nonzero.
    """
    firing_counts = sum_by_latent(codes.with_values((codes.values != 0).float()))
    fired_mask = firing_counts > 0
    counters.sample_count.add_(codes.row_count)
    counters.squared_error_sum.add_(squared_errors.sum())
    counters.firing_counts.add_(firing_counts)
    counters.squared_activation_sums.add_(sum_by_latent(codes.with_values(codes.values.square())))
    counters.snapshot_firing_counts.add_(firing_counts)
    counters.samples_since_fired.add_(codes.row_count).masked_fill_(fired_mask, 0)
    counters.fired_since_resampling.logical_or_(fired_mask)
    return firing_counts


def update_controller(
    error: Tensor, integral: Tensor, firing_counts: Tensor, batch_size: int, parameters: ControllerParameters
) -> None:
    """Update the scalars `error` and `integral` in place, from the `firing_counts` [latents] of one batch."""
    l0 = firing_counts.sum() / batch_size
    log_ratio = (l0 / parameters.target_l0).log().clamp(-1, 1)
    error.lerp_(log_ratio, parameters.error_ema_rate)
    integral.add_(error, alpha=parameters.integral_gain)
    integral.clamp_(parameters.min_integral, parameters.max_integral)
