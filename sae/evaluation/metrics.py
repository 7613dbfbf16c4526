"""All metrics of an SAE on some data, computed in one pass."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from sae.data.centring import apply_training_centring
from sae.data.dataset import Activations
from sae.data.eval_split import get_evenly_spaced_indices
from sae.data.ground_truth import GroundTruth
from sae.data.origin_check import select_kept_rows
from sae.errors import UserError
from sae.evaluation.latent_metrics import LatentMetrics
from sae.evaluation.reconstruction import MetricAccumulator, compute_reconstruction_metrics, get_pass_size
from sae.evaluation.recovery import RecoveryMetrics
from sae.models import SAE
from sae.origin import Origin


def compute_metrics(
    model: SAE,
    batches: Iterable[Tensor],
    ground_truth: GroundTruth | None = None,
    details: bool = False,
    origin: Origin | None = None,
    data_name: str = "The data",
    row_indices: np.ndarray | None = None,
) -> dict[str, Any]:
    """Return the reconstruction metrics of `model`, and its recovery metrics if there is a `ground_truth`.

    Args:
        model: The SAE.
        batches: Tensors of [rows, columns], with the input columns followed by any target columns.
        ground_truth: The true features of the data, if they are known.
        details: Add per-latent metrics under `latents`, and per-feature records under `features`.
        origin: The origin of the data, if it is known.
        data_name: The name of the data in error messages.
        row_indices: The dataset indices of the rows in `batches`. None means all rows, in order.
    """
    accumulators: list[MetricAccumulator] = []
    if ground_truth is not None:
        accumulators.append(RecoveryMetrics(model, ground_truth, row_indices))
    if details:
        accumulators.append(LatentMetrics(model))
    metrics = compute_reconstruction_metrics(model, batches, origin, data_name, accumulators)
    if not details:
        metrics.pop("features", None)
    return metrics


def evaluate_dataset(
    model: SAE, dataset: Activations, ground_truth: GroundTruth | None, row_count: int | None, details: bool
) -> dict[str, Any]:
    """Return `compute_metrics` on `row_count` evenly spaced rows of `dataset`.

    If `ground_truth` or `row_count` is None, the dataset's own is used. A dataset that is not synthetic has no ground
    truth and is evaluated in full.
    """
    if len(dataset.layout.sites) > 1 and dataset.layout != model.layout:
        raise UserError(
            f"{dataset.name} has width {dataset.layout}, but this SAE takes width {model.layout}.",
            "Pass the sites that it was trained on, in the same order.",
        )
    dataset, row_indices = select_eval_rows(model.origin_record, dataset, row_count)
    batches = dataset.iterate_batches(get_pass_size(model), row_indices)
    return compute_metrics(
        model, batches, ground_truth or dataset.truth, details, dataset.origin_record, dataset.name, row_indices
    )


def select_eval_rows(
    training_origin: Origin, dataset: Activations, row_count: int | None
) -> tuple[Activations, np.ndarray | None]:
    """Return `dataset` with the centring of training, and the indices of the rows to evaluate. None means all."""
    if row_count is not None and row_count < 1:
        raise UserError(f"Cannot evaluate on {row_count} rows.", "Set --rows to at least 1.")
    dataset = apply_training_centring(training_origin, dataset)

    row_count = int(row_count) if row_count else dataset.default_eval_rows  # Users may pass 1e4.
    row_indices = None
    if row_count and row_count < len(dataset):
        row_indices = get_evenly_spaced_indices(len(dataset), row_count)
    return dataset, select_kept_rows(training_origin, dataset, row_indices)
