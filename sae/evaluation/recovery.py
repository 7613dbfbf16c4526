"""Recovery of ground-truth features: mean correlation coefficient (MCC), F1 and per-feature verdicts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae.codes import Codes
from sae.data.ground_truth import GroundTruth
from sae.errors import UserError
from sae.evaluation.decomposition import MATCH_COSINE
from sae.evaluation.latent_metrics import to_optional_list
from sae.evaluation.matching import UNMATCHED, compute_chance_cosine, find_nearest, match_directions
from sae.evaluation.verdicts import VERDICTS, DetectionStatistics, FeatureDecomposition
from sae.models import SAE
from sae.utils.chunking import get_chunk_size

# Each latent is scored as a detector of three features, which are the columns of `_paired_features`.
MATCHED_COLUMN = 0
"""The feature from the one-to-one assignment."""
NEAREST_COLUMN = 1
"""The feature with the largest cosine."""
NEAREST_ABSOLUTE_COLUMN = 2
"""The feature with the largest absolute cosine."""
PAIRING_COUNT = 3


class RecoveryMetrics:
    """A `MetricAccumulator` that compares an SAE with the ground truth. docs/recovery.md defines the metrics.

    Args:
        model: The SAE.
        ground_truth: The feature directions and, optionally, their strengths in each row.
        row_indices: The dataset indices of the rows that will be evaluated. None means all rows, in order.
    """

    def __init__(self, model: SAE, ground_truth: GroundTruth, row_indices: np.ndarray | None = None) -> None:
        _check_feature_shape(tuple(ground_truth.directions.shape), model.out_width)
        self._get_strengths = ground_truth.strengths
        self._row_indices = row_indices
        self._directions = normalize(model.directions.float(), dim=1)
        self._features = ground_truth.directions.to(self._directions)
        self._decomposition = FeatureDecomposition(self._features, self._directions)
        self._matched_cosines, self._matched_latents = match_directions(self._features, self._directions)
        self._is_matched = self._matched_latents != UNMATCHED
        self._nearest_cosines, self._nearest_latents = find_nearest(self._features, self._directions)
        self._paired_features = self._pair_latents_with_features()

        self._row_count = 0
        self._firing_counts = torch.zeros(model.latents, dtype=torch.int64)
        self._true_positive_counts = torch.zeros(model.latents, PAIRING_COUNT, dtype=torch.int64)
        self._feature_counts = torch.zeros(len(self._features), dtype=torch.int64)
        self._detected_counts = torch.zeros(len(self._features), dtype=torch.int64)

    def update(self, codes: Codes, error: Tensor, row_offsets: np.ndarray) -> None:
        """Accumulate one batch."""
        self._row_count += len(row_offsets)
        self._firing_counts += codes.count_firings().cpu()
        if self._get_strengths is None:
            return
        row_indices = row_offsets if self._row_indices is None else self._row_indices[row_offsets]
        # The strengths are a dense [rows, features] matrix, so they are read in chunks.
        chunk_size = get_chunk_size(self._matched_cosines)
        for chunk_index, chunk_codes in enumerate(codes.split(chunk_size)):
            start = chunk_index * chunk_size
            strengths = self._get_strengths(row_indices[start : start + chunk_size])
            self._count_detections(chunk_codes, strengths != 0)

    def compute(self) -> dict[str, Any]:
        """Return the summary metrics, the count of each verdict, and one record per feature under `features`."""
        metrics = self._compute_direction_metrics()
        feature_columns = {
            "cosine": self._matched_cosines.tolist(),
            "match": to_optional_list(self._matched_latents, self._is_matched),
            "nearest": self._nearest_latents[:, 0].tolist(),
            "nearest_cosine": self._nearest_cosines[:, 0].tolist(),
        }
        detection = None
        if self._get_strengths is not None:
            scores = self._compute_detection_scores()
            detection_metrics, detection_columns = self._summarize_detection_scores(scores)
            metrics.update(detection_metrics)
            feature_columns.update(detection_columns)
            detection = DetectionStatistics(
                feature_counts=self._feature_counts.tolist(),
                detected_counts=self._detected_counts.tolist(),
                precision=scores["precision"][:, NEAREST_COLUMN].tolist(),
            )

        records = self._decomposition.classify_features(self._firing_counts.tolist(), detection)
        for feature, record in enumerate(records):
            record.update({name: column[feature] for name, column in feature_columns.items()})
        verdicts = [record["verdict"] for record in records]
        metrics["verdicts"] = {verdict: verdicts.count(verdict) for verdict in VERDICTS}
        metrics["features"] = records
        return metrics

    def _pair_latents_with_features(self) -> Tensor:
        """Return feature indices, [latents, PAIRING_COUNT]. The `MATCHED_COLUMN` of an unmatched latent is unused."""
        paired_features = torch.zeros(len(self._directions), PAIRING_COUNT, dtype=torch.int64)
        paired_features[self._matched_latents[self._is_matched], MATCHED_COLUMN] = self._is_matched.nonzero()[:, 0]
        paired_features[:, NEAREST_COLUMN] = self._decomposition.nearest_features
        _, nearest_absolute = find_nearest(self._directions, self._features, absolute=True)
        paired_features[:, NEAREST_ABSOLUTE_COLUMN] = nearest_absolute[:, 0]
        return paired_features

    def _count_detections(self, codes: Codes, active_mask: Tensor) -> None:
        """Compare `codes` with `active_mask`, [rows, features], which marks the active ground-truth features."""
        feature_count = len(self._features)
        rows = codes.rows.cpu()  # [nnz]
        latents = codes.indices.cpu()  # [nnz]
        is_true_positive = active_mask[rows[:, None], self._paired_features[latents]]  # [nnz, PAIRING_COUNT]
        self._true_positive_counts.index_add_(0, latents, is_true_positive.long())
        self._feature_counts += torch.bincount(active_mask.nonzero()[:, 1], minlength=feature_count)

        # A (row, feature) pair counts once, even if several candidate latents detect it.
        is_detection = is_true_positive[:, NEAREST_COLUMN] & self._decomposition.candidate_mask[latents]
        pair_ids = rows * feature_count + self._decomposition.nearest_features[latents]
        detected_features = pair_ids[is_detection].unique() % feature_count
        self._detected_counts += torch.bincount(detected_features, minlength=feature_count)

    def _compute_direction_metrics(self) -> dict[str, Any]:
        latent_count = len(self._directions)
        absolute_cosines, _ = match_directions(self._features, self._directions, absolute=True)
        return {
            "mcc": self._matched_cosines.mean().item(),
            "mcc_chance": compute_chance_cosine(self._features, latent_count),
            "mean_max_cosine": self._nearest_cosines.mean().item(),
            "mcc_absolute": absolute_cosines.sum().item() / min(len(self._features), latent_count),
            "uniqueness": len(self._paired_features[:, NEAREST_ABSOLUTE_COLUMN].unique()) / latent_count,
        }

    def _compute_detection_scores(self) -> dict[str, Tensor]:
        """Return the precision, recall and F1 of each latent for its paired features, [latents, PAIRING_COUNT]."""
        predicted_counts = self._firing_counts[:, None]
        actual_counts = self._feature_counts[self._paired_features]
        return {
            "precision": self._true_positive_counts / predicted_counts.clamp_min(1),
            "recall": self._true_positive_counts / actual_counts.clamp_min(1),
            "f1": 2 * self._true_positive_counts / (predicted_counts + actual_counts).clamp_min(1),
        }

    def _summarize_detection_scores(self, scores: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, list[Any]]]:
        """Return the summary metrics and the per-feature columns of `scores`. An unmatched feature scores 0."""
        # A feature that was never active is excluded only if its latent has the right direction and never fired.
        is_excluded = (
            (self._feature_counts == 0)
            & (self._matched_cosines >= MATCH_COSINE)
            & (self._firing_counts[self._matched_latents] == 0)
        )
        is_scored = ~is_excluded
        metrics: dict[str, Any] = {}
        feature_columns = {}
        for name, latent_scores in scores.items():
            feature_scores = torch.where(self._is_matched, latent_scores[self._matched_latents, MATCHED_COLUMN], 0.0)
            metrics[name] = feature_scores[is_scored].mean().item() if is_scored.any() else None
            feature_columns[name] = to_optional_list(feature_scores, is_scored)
        metrics["f1_by_latent"] = scores["f1"][:, NEAREST_ABSOLUTE_COLUMN].mean().item()
        metrics["true_l0"] = self._feature_counts.sum().item() / self._row_count
        metrics["unseen_features"] = int((self._feature_counts == 0).sum())
        feature_columns["firing_rate"] = (self._feature_counts / self._row_count).tolist()
        return metrics, feature_columns


def _check_feature_shape(shape: tuple[int, ...], out_width: int) -> None:
    if shape[1] != out_width:
        remedy = "Transpose them." if shape[0] == out_width else "Use an SAE and data of the same width."
        raise UserError(f"The ground-truth features have shape {shape}, not [features, {out_width}].", remedy)
