"""Classification of each ground-truth feature by how the SAE represents it.

found: one latent represents the feature.
split: several latents represent it.
absorbed: it is a component of mixed latents, and also has a dedicated latent or occurs in several different mixtures.
merged: it is represented only as a component of one mixture of features.
missed: none of the above.

A dedicated latent represents one feature. A mixed latent's direction is a sum of several features.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sae.evaluation.decomposition import MATCH_COSINE, PARTIAL_MATCH_COSINE, decompose_directions
from sae.evaluation.matching import find_nearest

VERDICTS = ("found", "split", "absorbed", "merged", "missed")
MIN_DETECTION_SCORE = 0.5
"""The precision and recall that latents need in order to represent a feature."""
FULL_RECALL = 0.9
"""If a feature's dedicated latents reach this recall, mixed latents do not count as absorbing it."""
MIN_RELATIVE_FIRING_COUNT = 0.1
"""Latents that fire less than this fraction as often as a feature, or as its main latent, are ignored."""


@dataclass(frozen=True)
class DetectionStatistics:
    """How the firing of latents agrees with the firing of ground-truth features."""

    feature_counts: list[int]
    """For each feature, the number of rows in which it is active."""
    detected_counts: list[int]
    """For each feature, the number of those rows in which one of its candidate latents fires."""
    precision: list[float]
    """For each latent, its precision as a detector of its nearest feature."""


class FeatureDecomposition:
    """The ground-truth features that each latent's decoder direction consists of.

    Args:
        features: The ground-truth unit directions, [feature_count, width].
        directions: The SAE's unit decoder directions, [latents, width].

    Attributes:
        nearest_features: [latents], the index of the feature with the largest cosine.
        nearest_cosines: [latents], that cosine.
        components: For each latent, the features that its direction is a sum of.
        candidate_mask: [latents], whether the latent may be a dedicated latent of its nearest feature. Below
            `MATCH_COSINE`, its firing must confirm this.
    """

    def __init__(self, features: Tensor, directions: Tensor) -> None:
        self.feature_count = len(features)
        cosines, feature_indices = find_nearest(directions, features)
        self.nearest_cosines = cosines[:, 0]
        self.nearest_features = feature_indices[:, 0]
        self.components = decompose_directions(features, directions)
        is_mixed = torch.tensor([len(feature_list) > 1 for feature_list in self.components])
        is_partial_match = ~is_mixed & (self.nearest_cosines >= PARTIAL_MATCH_COSINE)
        self.candidate_mask = (self.nearest_cosines >= MATCH_COSINE) | is_partial_match

    def classify_features(
        self, firing_counts: list[int], detection: DetectionStatistics | None
    ) -> list[dict[str, Any]]:
        """Return one record per feature: its `verdict`, the `latents` involved, and their other features (`with`).

        Args:
            firing_counts: For each latent, the number of rows in which it fires.
            detection: None if it is unknown when the features are active.
        """
        dedicated_latents, mixed_latents = self._group_latents_by_feature(firing_counts, detection)
        records = []
        for feature in range(self.feature_count):
            verdict, latents = self._classify_feature(
                feature, dedicated_latents[feature], mixed_latents[feature], firing_counts, detection
            )
            other_features = {other for latent in latents for other in self.components[latent]} - {feature}
            records.append({"verdict": verdict, "latents": latents, "with": sorted(other_features)})
        return records

    def _group_latents_by_feature(
        self, firing_counts: list[int], detection: DetectionStatistics | None
    ) -> tuple[list[list[int]], list[list[int]]]:
        """Return each feature's dedicated latents, and the live mixed latents that contain it."""
        dedicated_latents: list[list[int]] = [[] for _ in range(self.feature_count)]
        mixed_latents: list[list[int]] = [[] for _ in range(self.feature_count)]
        nearest_cosines = self.nearest_cosines.tolist()
        candidate_mask = self.candidate_mask.tolist()
        for latent, nearest_feature in enumerate(self.nearest_features.tolist()):
            has_fired = firing_counts[latent] > 0
            if detection is not None and (has_fired or detection.feature_counts[nearest_feature] > 0):
                is_dedicated = candidate_mask[latent] and detection.precision[latent] >= MIN_DETECTION_SCORE
            else:
                is_dedicated = nearest_cosines[latent] >= MATCH_COSINE
            if is_dedicated:
                dedicated_latents[nearest_feature].append(latent)
            if has_fired and len(self.components[latent]) > 1:
                for feature in self.components[latent]:
                    if not (is_dedicated and feature == nearest_feature):
                        mixed_latents[feature].append(latent)
        return dedicated_latents, mixed_latents

    def _classify_feature(
        self,
        feature: int,
        dedicated: list[int],
        mixed: list[int],
        firing_counts: list[int],
        detection: DetectionStatistics | None,
    ) -> tuple[str, list[int]]:
        """Return the verdict of `feature` and the latents that it is based on."""
        max_firing_count = max((firing_counts[latent] for latent in dedicated), default=0)
        if max_firing_count > 0:
            min_firing_count = MIN_RELATIVE_FIRING_COUNT * max_firing_count
            dedicated = [latent for latent in dedicated if firing_counts[latent] >= min_firing_count]
        else:
            dedicated = dedicated[:1]  # Duplicates that never fire are not a split.

        active_row_count = 0 if detection is None else detection.feature_counts[feature]
        recall = None
        if detection is not None and active_row_count > 0 and dedicated:
            recall = detection.detected_counts[feature] / active_row_count

        mixed_firing_count = sum(firing_counts[latent] for latent in mixed)
        mixed_is_negligible = mixed_firing_count < MIN_RELATIVE_FIRING_COUNT * (active_row_count or max_firing_count)
        if mixed_is_negligible or (recall is not None and recall >= FULL_RECALL):
            mixed = []

        distinct_mixtures = {frozenset(self.components[latent]) for latent in mixed}
        if mixed and (dedicated or len(distinct_mixtures) > 1):
            return "absorbed", dedicated + mixed
        if dedicated and (recall is None or recall >= MIN_DETECTION_SCORE):
            verdict = "found" if len(dedicated) == 1 else "split"
            return verdict, dedicated
        if mixed:
            return "merged", mixed
        return "missed", dedicated
