"""A run-time comparison of a device's kernels with `reference`, on the arguments with which they are really called."""

import copy
from typing import Any

import torch
from torch import Tensor

from sae.codes import Codes
from sae.errors import UserError
from sae.kernels import reference
from sae.kernels.backend import get_inference_backend, get_training_backend
from sae.kernels.counters import StepCounters
from sae.kernels.normalization import BatchNormalizer, NormalizedBatch
from sae.kernels.optimizer import Adam, FactoredGradient, LearningRate, Optimizer, RowwiseRMSprop
from sae.kernels.reconstruction import ReconstructionError

FLOAT32_TOLERANCE = 1e-3
LOW_PRECISION_TOLERANCE = 2e-2
CHECKED_ROWS = 64
CHECKED_LATENTS = 128
"""Only this many rows and latents are recomputed, so that checking needs little time and memory."""
LATENTS_PER_CHUNK = 2**14
CANCELLATION_FRACTION = 1e-3
"""A result can be no more accurate than its operands. Errors are relative to at least this fraction of their norm."""
MIN_NORM = 1e-30
CHECK_LR = 1e-3


class VerifyingBackend:
    """Wraps a backend, and compares a sample of each result with `reference` in float32.

    An operation raises `UserError` if its error is too large to be caused by rounding.

    Attributes:
        errors: The largest `norm(actual - expected) / norm(expected)` of each kernel. `sae bench` reports the keys.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        is_rounded = getattr(backend, "COMPUTE_DTYPE", None) is not None
        self._tolerance = LOW_PRECISION_TOLERANCE if is_rounded else FLOAT32_TOLERANCE
        self.errors: dict[str, float] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def normalize_batch(self, batch: Tensor, normalizer: BatchNormalizer, outlier_count: Tensor) -> NormalizedBatch:
        expected = reference.normalize_batch(batch, normalizer, outlier_count.clone())
        actual = self._backend.normalize_batch(batch, normalizer, outlier_count)
        self._compare("normalize", actual.x, expected.x)
        self._compare("normalize", actual.compute_x, expected.x)
        return actual

    def select_threshold(self, x: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor) -> Codes:
        codes = self._backend.select_threshold(x, weight, bias, threshold)
        sample = next(codes.split(CHECKED_ROWS))
        pre_activations = _compute_pre_activations(x, weight, bias)
        # The excess over the threshold is continuous, even where rounding selects or drops an entry.
        actual = sample.with_values(sample.values - threshold[sample.indices]).to_dense()
        expected = (pre_activations - threshold).relu()
        selected_norm = pre_activations[(actual != 0) | (expected != 0)].norm()
        self._compare("select", actual, expected, selected_norm + CANCELLATION_FRACTION * pre_activations.abs().max())
        return codes

    def select_topk(self, x: Tensor, weight: Tensor, bias: Tensor, k: int) -> Codes:
        codes = self._backend.select_topk(x, weight, bias, k)
        sample = next(codes.split(CHECKED_ROWS))
        pre_activations = _compute_pre_activations(x, weight, bias)
        # Rounding creates ties, so the indices may differ. Compare the sorted values, then each value with its index.
        values = sample.values.view(-1, k)
        self._compare("select_top", values.sort(descending=True).values, pre_activations.topk(k).values)
        self._compare("select_top", values, pre_activations.gather(1, sample.indices.view(-1, k)))
        return codes

    def run_coordinate_descent(
        self, indices: Tensor, values: Tensor, weight: Tensor, residual: Tensor, threshold: Tensor
    ) -> None:
        # At threshold zero the result is continuous, even where rounding activates or deactivates a latent.
        residuals = []
        for backend in (self._backend, reference):
            residuals.append(residual[:CHECKED_ROWS].clone())
            sample_values = values[:CHECKED_ROWS].clone()
            backend.run_coordinate_descent(indices[:CHECKED_ROWS], sample_values, weight, residuals[-1], threshold * 0)
        self._compare("descend", residuals[0], residuals[1], residual[:CHECKED_ROWS].norm())
        self._backend.run_coordinate_descent(indices, values, weight, residual, threshold)

    def decode(self, codes: Codes, weight: Tensor, bias: Tensor) -> Tensor:
        output = self._backend.decode(codes, weight, bias)
        self._compare("decode", output[:CHECKED_ROWS], reference.decode(*_take_first_rows(codes, weight), bias))
        return output

    def compute_residual(self, codes: Codes, weight: Tensor, bias: Tensor, target: Tensor) -> ReconstructionError:
        actual = self._backend.compute_residual(codes, weight, bias, target)
        sample, sample_weight = _take_first_rows(codes, weight)
        target = target[:CHECKED_ROWS]
        residual = actual.residual[:CHECKED_ROWS]
        expected_residual = reference.decode(sample, sample_weight, bias) - target
        self._compare("residual", residual, expected_residual, target.norm())

        gradient = residual * (2 / codes.row_count)
        value_gradients = reference.sampled_matmul(sample, gradient, sample_weight)
        min_norm = CANCELLATION_FRACTION * gradient.norm()
        self._compare("residual", actual.squared_errors[:CHECKED_ROWS], residual.square().sum(1))
        self._compare("residual", actual.output_gradient[:CHECKED_ROWS], gradient)
        self._compare("residual", actual.value_gradients[: len(value_gradients)], value_gradients, min_norm)
        return actual

    def sum_by_latent(self, codes: Codes) -> Tensor:
        sums = self._backend.sum_by_latent(codes)
        self._compare("sum_by_latent", sums, codes.sum_by_latent(), CANCELLATION_FRACTION * codes.values.norm())
        return sums

    def apply_factored_gradient(
        self, optimizer: Optimizer, gradient: FactoredGradient, lr: LearningRate, unit_norm: bool
    ) -> None:
        # Kernels treat latents with many entries separately, so the sample includes the most frequent ones.
        entry_counts = gradient.codes.indices.bincount(minlength=gradient.codes.latents)
        is_checked = torch.zeros_like(entry_counts, dtype=torch.bool)
        is_checked[:: max(1, len(is_checked) // CHECKED_LATENTS)] = True
        is_checked[entry_counts.topk(min(len(is_checked), CHECKED_LATENTS)).indices] = True

        expected = _copy_rows(optimizer, is_checked)
        initial_weight = expected.weight.clone()
        reference.apply_factored_gradient(expected, _take_latents(gradient, is_checked), lr, unit_norm)
        self._backend.apply_factored_gradient(optimizer, gradient, lr, unit_norm)
        self._compare_optimizers("update", _copy_rows(optimizer, is_checked), expected, initial_weight)

    def apply_dense_gradient(self, optimizer: Adam, gradient: Tensor, lr: LearningRate) -> None:
        expected = copy.deepcopy(optimizer)
        initial_weight = expected.weight.clone()
        reference.apply_dense_gradient(expected, gradient, lr)
        self._backend.apply_dense_gradient(optimizer, gradient, lr)
        self._compare_optimizers("step", optimizer, expected, initial_weight)

    def update_counters(self, counters: StepCounters, codes: Codes, squared_errors: Tensor) -> Tensor:
        expected = StepCounters(*(tensor.clone() for tensor in counters))
        expected_counts = reference.update_counters(expected, codes, squared_errors)
        firing_counts = self._backend.update_counters(counters, codes, squared_errors)
        for tensors in zip((*counters, firing_counts), (*expected, expected_counts), strict=True):
            self._compare("counters", *tensors)
        return firing_counts

    def update_controller(self, error: Tensor, integral: Tensor, *arguments: Any) -> None:
        expected = torch.stack([error, integral])
        reference.update_controller(expected[0], expected[1], *arguments)
        self._backend.update_controller(error, integral, *arguments)
        self._compare("controller", torch.stack([error, integral]), expected, CANCELLATION_FRACTION)

    def _compare_optimizers(self, name: str, actual: Optimizer, expected: Optimizer, initial_weight: Tensor) -> None:
        for tensors in zip(actual.state_dict().values(), expected.state_dict().values(), strict=True):
            self._compare(name, *tensors)
        self._compare(name, actual.compute_weight, actual.weight)
        # An update is about lr * gradient / |gradient|, which rounding can reverse where the gradient is near zero.
        # Weighting each update by the size of its gradient discounts those elements.
        importance = expected.exp_avg_sq.sqrt().view(len(initial_weight), -1)
        actual_update, expected_update, weighted_weight = (
            tensor.view(len(importance), -1) * importance
            for tensor in (actual.weight - initial_weight, expected.weight - initial_weight, initial_weight)
        )
        self._compare(name, actual_update, expected_update, CANCELLATION_FRACTION * weighted_weight.norm())

    def _compare(self, name: str, actual: Tensor, expected: Tensor, min_norm: Tensor | float = 0.0) -> None:
        expected = expected.double()
        if not expected.isfinite().all():
            return  # The inputs are at fault, and the trainer reports that as a divergence.
        norm = max(expected.norm().item(), float(min_norm), MIN_NORM)
        relative_error = torch.dist(actual.double(), expected).item() / norm
        if not relative_error <= self._tolerance:  # Also true for NaN.
            raise UserError(
                f"Kernel `{name}` on {actual.device} has relative error {relative_error:.2g}, "
                f"above the tolerance of {self._tolerance:g}.",
                "Set SAE_KERNELS=reference to disable the fused kernels, and please report this.",
            )
        self.errors[name] = max(relative_error, self.errors.get(name, 0))


@torch.no_grad()
def verify_kernels(x: Tensor, weight: Tensor, bias: Tensor, k: int) -> dict[str, float]:
    """Run the selection, decoding and update kernels of the device of `weight`, and return `VerifyingBackend.errors`.

    Args:
        x: `[rows, width]`.
        weight: `[latents, width]`.
        bias: `[latents]`.
        k: Entries per row for top-k selection and pursuit.
    """
    backend = VerifyingBackend(get_training_backend(weight))
    compute_dtype = backend.COMPUTE_DTYPE or weight.dtype
    compute_x = x.to(compute_dtype)
    compute_weight = weight.to(compute_dtype)
    threshold = torch.zeros_like(bias)
    codes = backend.select_threshold(compute_x, compute_weight, bias, threshold)
    backend.select_topk(compute_x, compute_weight, bias, k)

    unit_weight = torch.nn.functional.normalize(weight, dim=1).to(compute_dtype)
    candidates = backend.select_pursuit_candidates(compute_x, unit_weight, k)
    backend.run_coordinate_descent(candidates, x.new_zeros(candidates.shape), unit_weight, x.clone(), x.new_zeros(()))

    backend.compute_residual(codes, compute_weight, x[0], x)
    backend.sum_by_latent(codes)
    gradient = FactoredGradient(codes, [(codes.values, compute_x)])
    for optimizer_class in (Adam, RowwiseRMSprop):
        for unit_norm in (False, True):
            optimizer = optimizer_class(weight.clone(), backend.COMPUTE_DTYPE)
            backend.apply_factored_gradient(optimizer, gradient, CHECK_LR, unit_norm)
    backend.apply_dense_gradient(Adam(x[0].clone()), x[-1], CHECK_LR)

    inference_backend = VerifyingBackend(get_inference_backend(weight))
    inference_backend.decode(inference_backend.select_threshold(x, weight, bias, threshold), weight, x[0])
    return backend.errors | {"encode": inference_backend.errors["select"], "decode": inference_backend.errors["decode"]}


def _compute_pre_activations(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return the float32 pre-activations of the first `CHECKED_ROWS` rows."""
    x = x[:CHECKED_ROWS].to(weight.dtype).float()
    return torch.cat([x @ chunk.float().T for chunk in weight.split(LATENTS_PER_CHUNK)], 1) + bias


def _take_first_rows(codes: Codes, weight: Tensor) -> tuple[Codes, Tensor]:
    """Return the first `CHECKED_ROWS` rows of `codes`, renumbered to index the returned float32 rows of `weight`."""
    sample = next(codes.split(CHECKED_ROWS))
    # Latent 0 is always included, so that the weight is never empty.
    latents, indices = torch.cat([sample.offsets[:1], sample.indices]).unique(return_inverse=True)
    return Codes(sample.offsets, indices[1:], sample.values, (sample.row_count, len(latents))), weight[latents].float()


def _take_latents(gradient: FactoredGradient, latent_mask: Tensor) -> FactoredGradient:
    """Return the rows of `gradient` at which `latent_mask` is true, with float32 sources."""
    entry_mask = latent_mask[gradient.codes.indices]
    kept = gradient.codes.filter(entry_mask)
    indices = latent_mask.cumsum(0)[kept.indices] - 1
    codes = Codes(kept.offsets, indices, kept.values, (kept.row_count, int(latent_mask.sum())))
    factors = [(values[entry_mask], source.float()) for values, source in gradient.factors]
    return FactoredGradient(codes, factors, None if gradient.dense is None else gradient.dense[latent_mask])


def _copy_rows(optimizer: Optimizer, row_mask: Tensor) -> Optimizer:
    """Return an optimizer with float32 copies of the rows at which `row_mask` is true."""
    sample = copy.copy(optimizer)
    for name, value in vars(optimizer).items():
        if isinstance(value, Tensor):
            setattr(sample, name, value[row_mask].float())
    return sample
