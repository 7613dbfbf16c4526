"""Reconstruction, sparsity and shrinkage metrics, accumulated in float64 in one pass over the data."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from sae.codes import Codes
from sae.errors import UserError
from sae.evaluation.row_blocks import classify_rows, iterate_blocks
from sae.kernels.backend import get_inference_backend
from sae.kernels.reconstruction import ReconstructionSums
from sae.layout import Layout
from sae.models import SAE, SAESet
from sae.origin import Origin
from sae.utils.explained_variance import compute_explained_variance, compute_explained_variance_per_dimension

EVAL_BATCH_SIZE = 2048
"""Sink rows are identified within blocks of this many rows."""
PASS_INPUT_ELEMENTS = 2**19
PASS_CODE_ELEMENTS = 2**24
"""A small SAE takes several blocks in one forward pass, up to these sizes of its input and its dense codes."""
DENSE_FIRING_RATE = 0.1
"""A latent that fires on more than this fraction of rows is dense."""
LOG10_FIRING_RATE_EDGES = np.arange(-8, 0.25, 0.5)
MIN_OUTPUT_SCALE = 1e-30
SPECIAL_TOKEN_LABELS = {False: "excluded", True: "included", None: "unknown"}


class MetricAccumulator(Protocol):
    """Additional metrics that are computed in the same pass as the reconstruction metrics."""

    def update(self, codes: Codes, error: Tensor, row_offsets: np.ndarray) -> None:
        """Accumulate the ordinary rows of one batch.

        Args:
            codes: The SAE's activations, [rows, latents].
            error: `x - x_hat` in the units of the decoder's output, [rows, out_width].
            row_offsets: [rows], the position of each row among all evaluated rows, including excluded ones.
        """

    def compute(self) -> dict[str, Any]:
        """Return the metrics of all batches so far."""


@torch.no_grad()
def compute_reconstruction_metrics(
    model: SAE | SAESet,
    batches: Iterable[Tensor],
    origin: Origin | None = None,
    data_name: str = "The data",
    accumulators: Sequence[MetricAccumulator] = (),
) -> dict[str, Any]:
    """Return the metrics of `sae eval`, defined in docs/metrics.md.

    They describe the ordinary rows. Sink rows are scored separately, and non-finite rows are only counted.

    Args:
        model: The SAE, or a set, which is scored as one SAE of its concatenated sites.
        batches: Tensors of [rows, columns], with the input columns followed by any target columns.
        origin: The origin of the data, if it is known.
        data_name: The name of the data in error messages.
        accumulators: Their metrics are added to the result. They require a single SAE.
    """
    # Not every accelerator supports float64.
    device = model.centre.device if model.centre.is_cuda else torch.device("cpu")
    statistics = _ReconstructionStatistics(model, device)
    total_row_count = 0
    for batch in iterate_blocks(check_widths(batches, model.layout, data_name), get_pass_size(model)):
        batch = batch.to(device)
        row_offsets = total_row_count + np.arange(len(batch))
        total_row_count += len(batch)

        ordinary_mask, sink_mask = classify_rows(batch, model.layout, EVAL_BATCH_SIZE)
        if sink_mask.any():
            statistics.update_sinks(*_reconstruct(model, batch[sink_mask]))
        if not ordinary_mask.all():
            batch = batch[ordinary_mask]
            row_offsets = row_offsets[ordinary_mask.cpu().numpy()]
        if len(batch) == 0:
            continue

        codes, x, x_hat = _reconstruct(model, batch)
        statistics.update(codes, x, x_hat)
        if accumulators and isinstance(model, SAE):
            inputs, _ = model.layout.split(batch)
            output_scale = torch.as_tensor(model.compute_output_scale(inputs)).to(device)
            error = (x - x_hat) / output_scale.clamp_min(MIN_OUTPUT_SCALE)
            for accumulator in accumulators:
                accumulator.update(codes, error, row_offsets)

    if statistics.row_count == 0:
        raise UserError("There are no finite rows to evaluate on.", "Check how the activations were produced.")
    metrics = statistics.compute()
    metrics["non_finite_rows"] = total_row_count - statistics.row_count - metrics["sink_rows"]
    keep_special = None if origin is None else origin.inputs[0].keep_special
    metrics["special_tokens"] = SPECIAL_TOKEN_LABELS[keep_special]
    metrics["firing_rate_histogram"] = compute_firing_rate_histogram(statistics.compute_firing_rates())
    for accumulator in accumulators:
        metrics.update(accumulator.compute())
    return metrics


def get_pass_size(model: SAE | SAESet) -> int:
    """Return the number of rows that `compute_reconstruction_metrics` passes to `model` at a time."""
    max_row_count = min(PASS_INPUT_ELEMENTS // sum(model.layout.sites), PASS_CODE_ELEMENTS // model.latents)
    return EVAL_BATCH_SIZE * max(1, max_row_count // EVAL_BATCH_SIZE)


def compute_firing_rate_histogram(firing_rates: np.ndarray) -> dict[str, list[float]]:
    """Count the live latents by log10 firing rate. The first and last bins also hold the rates beyond the edges."""
    log10_rates = np.log10(firing_rates[firing_rates > 0])
    bin_indices = np.searchsorted(LOG10_FIRING_RATE_EDGES[1:-1], log10_rates, side="right")
    counts = np.bincount(bin_indices, minlength=len(LOG10_FIRING_RATE_EDGES) - 1)
    return {"log10_edges": LOG10_FIRING_RATE_EDGES.tolist(), "latents": counts.tolist()}


def check_widths(batches: Iterable[Tensor], layout: Layout, data_name: str) -> Iterator[Tensor]:
    """Yield each of `batches` after checking its width."""
    for batch in batches:
        if batch.shape[1] != sum(layout.sites):
            remedy = "Pass --target too." if layout.is_transcoder else "Use the model and site that it was trained on."
            raise UserError(f"{data_name} has width {batch.shape[1]}, but this SAE takes width {layout}.", remedy)
        yield batch


def _reconstruct(model: SAE | SAESet, batch: Tensor) -> tuple[Codes, Tensor, Tensor]:
    """Return the activations, and the targets and reconstructions in one type on the device of `batch`."""
    inputs, targets = model.layout.split(batch)
    codes, x_hat = model.run(inputs)
    dtype = torch.promote_types(torch.promote_types(targets.dtype, x_hat.dtype), torch.float32)
    return codes, targets.to(dtype), x_hat.to(batch.device, dtype)


def _list_layer_latent_counts(model: SAE | SAESet) -> list[int]:
    if isinstance(model, SAESet):
        return [member.latents for member in model.values()]
    return [model.latents // model.layer_count] * model.layer_count


def _to_optional_float(value: Tensor) -> float | None:
    """Return a scalar's value, or None if it is not finite, because JSON has no NaN."""
    return value.item() if value.isfinite() else None


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    """Return the quotient, or None if it is undefined, because JSON has no NaN."""
    return numerator / denominator if denominator else None


class _ReconstructionStatistics:
    """The running sums behind the reconstruction and sparsity metrics."""

    def __init__(self, model: SAE | SAESet, device: torch.device) -> None:
        layout = model.layout
        # `model.centre` is in the input space, so it does not apply to a transcoder's outputs.
        centre = model.centre if model.centre.any() and not layout.is_transcoder else model.b_dec
        self._centre = centre.to(device).double()
        self._site_widths = layout.outputs
        self._layer_latent_counts = _list_layer_latent_counts(model)
        self._firing_counts = torch.zeros(model.latents, dtype=torch.int64, device=device)
        self._alignment = _AlignmentStatistics()
        self._centred_alignment = _AlignmentStatistics()
        self._variance = _VarianceStatistics()
        self._sink_variance = _VarianceStatistics()
        self._sink_firing_count = 0

    @property
    def row_count(self) -> int:
        return self._variance.row_count

    def update(self, codes: Codes, x: Tensor, x_hat: Tensor) -> None:
        """Accumulate the targets `x` and reconstructions `x_hat`, both [rows, out_width]."""
        self._firing_counts += codes.count_firings().to(self._firing_counts.device)
        sums = self._compute_sums(x, x_hat)
        row_products, centred_row_products = sums.row_products.cpu().numpy()
        self._alignment.update(*row_products)
        self._centred_alignment.update(*centred_row_products)
        self._variance.merge(len(x), sums.mean, sums.squared_deviations, sums.squared_errors)

    def update_sinks(self, codes: Codes, x: Tensor, x_hat: Tensor) -> None:
        """Accumulate sink rows, with the arguments of `update`."""
        self._sink_firing_count += len(codes.values)
        sums = self._compute_sums(x, x_hat)
        self._sink_variance.merge(len(x), sums.mean, sums.squared_deviations, sums.squared_errors)

    def compute_firing_rates(self) -> np.ndarray:
        return self._firing_counts.cpu().numpy() / self.row_count

    def compute(self) -> dict[str, Any]:
        firing_rates = self.compute_firing_rates()
        sums = (self._variance.squared_errors, self._variance.squared_deviations)
        metrics: dict[str, Any] = {
            "explained_variance": _to_optional_float(compute_explained_variance(*sums)),
            "explained_variance_per_dimension": _to_optional_float(compute_explained_variance_per_dimension(*sums)),
        }
        if len(self._site_widths) > 1:
            site_sums = zip(*(column_sums.split(self._site_widths) for column_sums in sums), strict=True)
            metrics["explained_variance_by_site"] = [
                _to_optional_float(compute_explained_variance(*pair)) for pair in site_sums
            ]
        if len(self._layer_latent_counts) > 1:
            layer_firing_counts = self._firing_counts.split(self._layer_latent_counts)
            metrics["l0_by_layer"] = [counts.sum().item() / self.row_count for counts in layer_firing_counts]
        return metrics | {
            "l0": float(firing_rates.sum()),
            "dead_fraction": float(np.mean(firing_rates == 0)),
            "dense_fraction": float(np.mean(firing_rates > DENSE_FIRING_RATE)),
            "cosine_similarity": self._alignment.mean_cosine,
            "shrinkage": self._alignment.shrinkage,
            "shrinkage_centred": self._centred_alignment.shrinkage,
            "norm_ratio": self._alignment.mean_norm_ratio,
            "norm_ratio_centred": self._centred_alignment.mean_norm_ratio,
            "squared_error": self._variance.squared_errors.sum().item() / self.row_count,
            "rows": self.row_count,
            **self._compute_sink_metrics(),
        }

    def _compute_sums(self, x: Tensor, x_hat: Tensor) -> ReconstructionSums:
        return get_inference_backend(x).compute_reconstruction_sums(x, x_hat, self._centre)

    def _compute_sink_metrics(self) -> dict[str, Any]:
        sinks = self._sink_variance
        if sinks.row_count == 0:
            return {"sink_rows": 0}
        ordinary = self._variance
        # Sink rows are nearly identical, so their variance about their own mean would say nothing.
        sink_deviations = sinks.squared_deviations + sinks.row_count * (sinks.mean - ordinary.mean).square()
        all_rows = copy.copy(ordinary)
        all_rows.merge(sinks.row_count, sinks.mean, sinks.squared_deviations, sinks.squared_errors)
        return {
            "sink_rows": sinks.row_count,
            "sink_explained_variance": _to_optional_float(
                compute_explained_variance(sinks.squared_errors, sink_deviations)
            ),
            "sink_l0": self._sink_firing_count / sinks.row_count,
            "explained_variance_with_sinks": _to_optional_float(
                compute_explained_variance(all_rows.squared_errors, all_rows.squared_deviations)
            ),
        }


class _AlignmentStatistics:
    """Sums that compare the norm and direction of `x_hat` with those of `x`. The means exclude rows where x = 0."""

    def __init__(self) -> None:
        self._nonzero_row_count = 0
        self._squared_output_norm_sum = 0.0
        self._dot_product_sum = 0.0
        self._cosine_sum = 0.0
        self._norm_ratio_sum = 0.0

    @np.errstate(all="ignore")
    def update(self, squared_target_norms: np.ndarray, squared_output_norms: np.ndarray, dots: np.ndarray) -> None:
        """Accumulate `|x|^2`, `|x_hat|^2` and `x @ x_hat`, each [rows]."""
        target_norms = np.sqrt(squared_target_norms)
        output_norms = np.sqrt(squared_output_norms)
        self._nonzero_row_count += int(np.count_nonzero(target_norms))
        self._squared_output_norm_sum += float(squared_output_norms.sum())
        self._dot_product_sum += float(dots.sum())
        self._cosine_sum += float(np.nansum(dots / (target_norms * output_norms)))
        self._norm_ratio_sum += float((output_norms / target_norms).sum(where=target_norms > 0))

    @property
    def mean_cosine(self) -> float | None:
        """mean(cos(x, x_hat))"""
        return _divide_or_none(self._cosine_sum, self._nonzero_row_count)

    @property
    def mean_norm_ratio(self) -> float | None:
        """mean(|x_hat| / |x|)"""
        return _divide_or_none(self._norm_ratio_sum, self._nonzero_row_count)

    @property
    def shrinkage(self) -> float | None:
        """sum(|x_hat|^2) / sum(x @ x_hat), the reciprocal of the least-squares scale of `x_hat`."""
        return _divide_or_none(self._squared_output_norm_sum, self._dot_product_sum)


class _VarianceStatistics:
    """Each column's mean, and its sums of squared errors and of squared deviations from that mean.

    The deviations are combined across batches by Chan's parallel update, which is stable when the mean is large.
    """

    def __init__(self) -> None:
        self.row_count = 0
        self.mean = torch.zeros((), dtype=torch.float64)
        self.squared_deviations = torch.zeros((), dtype=torch.float64)
        self.squared_errors = torch.zeros((), dtype=torch.float64)

    def merge(self, row_count: int, mean: Tensor, squared_deviations: Tensor, squared_errors: Tensor) -> None:
        """Add the statistics of other rows. No tensor is modified in place."""
        new_row_count = self.row_count + row_count
        mean_shift = mean - self.mean
        between_groups = mean_shift.square() * (self.row_count * row_count / new_row_count)
        self.squared_deviations = self.squared_deviations + squared_deviations + between_groups
        self.squared_errors = self.squared_errors + squared_errors
        self.mean = self.mean + mean_shift * (row_count / new_row_count)
        self.row_count = new_row_count
