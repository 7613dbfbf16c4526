"""The metrics of a run's "snapshot" records and of its final "eval" record."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae.data.replay_buffer import ReplayBuffer
from sae.data.shuffle_buffer import ShuffleBuffer
from sae.evaluation.metrics import compute_metrics
from sae.evaluation.reconstruction import EVAL_BATCH_SIZE, compute_firing_rate_histogram, compute_reconstruction_metrics
from sae.kernels.similarity import find_topk_similar
from sae.models import SAESet
from sae.training.trainer import FinalizedSAE, Trainer
from sae.utils.device import training_context
from sae.utils.json_io import JsonDict

DETAIL_KEYS = ("latents", "features")
"""The entries of `compute_metrics` that have a value per latent or per ground-truth feature."""
SHRINKAGE_METRICS = ("explained_variance", "shrinkage", "shrinkage_centred", "norm_ratio", "norm_ratio_centred")
"""The metrics that are also reported for the SAE before its shrinkage correction."""


def compute_snapshot_metrics(trainer: Trainer, firing_rates: Tensor) -> JsonDict:
    """Return the histogram of `firing_rates`, [latents], and for synthetic data the recovery so far.

    `mean_max_cosine` is the mean over ground-truth features of the largest cosine with a decoder direction. The
    ground truth is read only for the log, and never reaches the trainer.
    """
    metrics: JsonDict = {"firing_rate_histogram": compute_firing_rate_histogram(firing_rates.cpu().numpy())}
    ground_truth = trainer.buffer.truth
    if ground_truth is None:
        return metrics

    with training_context(trainer.device):
        # The model is trained on columns that are multiplied by `column_gains`, and the features are in raw units.
        _, output_gains = trainer.model.layout.split(trainer.normalizer.column_gains)
        local_directions = normalize(trainer.model.directions / output_gains, dim=1)
        feature_directions = ground_truth.directions.to(local_directions)
        local_cosines, _ = find_topk_similar(feature_directions, local_directions, 1)  # [features, 1]
        cosines_by_rank = torch.cat(trainer.distributed.all_gather(local_cosines.T))  # [world_size, features]
        metrics["mean_max_cosine"] = cosines_by_rank.amax(0).mean().item()
    return metrics


def evaluate_trained_sae(trainer: Trainer, result: FinalizedSAE) -> tuple[dict[str, Any], dict[str, Any]]:
    """Evaluate a finished SAE on the held-out rows of `trainer.buffer`.

    Returns:
        metrics: The metrics of `sae.evaluate`, and the trainer's totals of resampled latents and skipped samples.
        details: The metrics of each latent and each ground-truth feature.
    """
    buffer = trainer.buffer
    all_metrics = compute_metrics(
        result.sae,
        buffer.iterate_eval_batches(EVAL_BATCH_SIZE),
        ground_truth=buffer.truth,
        details=True,
        origin=buffer.origin_record,
        row_indices=buffer.eval_indices,
    )
    details = {key: all_metrics[key] for key in DETAIL_KEYS if key in all_metrics}
    metrics = {key: value for key, value in all_metrics.items() if key not in DETAIL_KEYS}

    if result.uncorrected_sae is not None:
        result.uncorrected_sae.to(result.sae.centre.device)
        uncorrected_metrics = compute_metrics(result.uncorrected_sae, buffer.iterate_eval_batches(EVAL_BATCH_SIZE))
        # The copies of all the runs of a sweep might not fit on the device together.
        result.uncorrected_sae.cpu()
        metrics["before_unshrinking"] = {key: uncorrected_metrics[key] for key in SHRINKAGE_METRICS}

    metrics |= trainer.get_summary()
    if buffer.training_row_count is not None:
        metrics["training_rows"] = buffer.training_row_count
    elif isinstance(buffer.shared_buffer, ReplayBuffer):
        metrics["training_rows"] = buffer.shared_buffer.plan.training_rows
    return metrics, details


def evaluate_trained_set(sae_set: SAESet, buffer: ShuffleBuffer) -> dict[str, Any]:
    """Return the metrics of all sites together, on the held-out rows of the `buffer` that the members share."""
    return compute_reconstruction_metrics(sae_set, buffer.iterate_eval_batches(EVAL_BATCH_SIZE), buffer.origin_record)
