"""Input normalization: centring, scaling and outlier clipping, so that the defaults suit activations of any scale."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sae.data.site_statistics import OUTLIER_NORM_RATIO, SiteStatistics, estimate_site_statistics
from sae.errors import UserError
from sae.layout import Layout
from sae.utils.tensors import compute_min_max

MAX_BATCH_OUTLIER_FRACTION = 1 / 64
"""Outliers beyond this fraction of a batch are replaced, because they would distort the L0 of the ordinary rows."""
MAX_TAIL_RATIO = 2.0
"""Training also clips a row whose norm exceeds this multiple of the tail distance. A rare partial sink can be within
`OUTLIER_NORM_RATIO`, yet activate half of the latents, whose simultaneous updates then undo much of the training."""
UNCLIPPED_OUTLIER_NORM = 1e30
"""Above every finite float32 norm, whose square must not overflow, and itself finite, so that it is valid JSON."""


class Normalizer:
    """Computes `(x - centre) * scale`, such that the mean squared norm of each site's ordinary rows equals its width.

    A CUDA graph captures the addresses of `centre`, `scale`, `reference_norm` and `outlier_norm`, so they are only
    updated in place.

    Args:
        sample: The rows from which the statistics are estimated, [rows, width].
        name: What error messages call the data.
        device: The device of the statistics and of the normalized batches.
        layout: The sites in a row, which are scaled separately. The default is one site.
        input_transform: Applied to the input columns before normalization, such as an SAE's per-row norm.
        column_gains: [width]. By default they are estimated from `sample`.
        site_gains: The scale of each site, relative to the first. By default they are estimated from `sample`.
        clip_outliers: If False, no finite row is an outlier, although the statistics still omit distant rows.

    Attributes:
        centre: The mean ordinary row, [width].
        scales: The scale factor of each site.
        column_gains: [width]. A further factor for each column, which is below 1 for massive dimensions.
        scale: The product of `scales` and `column_gains`, [width].
        outlier_norm: A scalar. A normalized row with a larger norm is an outlier.
        reference_norm: A scalar. The norm to which outliers are clipped.
        outlier_fraction: The fraction of `sample` that are outliers.
    """

    def __init__(
        self,
        sample: Tensor,
        name: str,
        device: torch.device,
        layout: Layout | None = None,
        input_transform: Callable[[Tensor], Tensor] | None = None,
        column_gains: Tensor | None = None,
        site_gains: Sequence[float] | None = None,
        clip_outliers: bool = True,
    ) -> None:
        self.layout = layout or Layout((sample.shape[1],))
        self.input_transform = input_transform

        rows = self._copy_and_transform(sample, sample.device)
        if not compute_min_max(rows).isfinite().all():
            rows = rows[rows.isfinite().all(dim=1)]
        sites = self._estimate_statistics(rows, column_gains, name)
        scales = [math.sqrt(len(site.centre) / site.mean_squared_norm) for site in sites]
        if site_gains is not None:
            scales = [scales[0] * gain for gain in site_gains]
        reference_norms = [site.reference_distance * scale for site, scale in zip(sites, scales, strict=True)]
        tail_norms = [site.tail_distance * scale for site, scale in zip(sites, scales, strict=True)]

        self.centre = torch.cat([site.centre for site in sites]).to(device)
        self.column_gains = torch.cat([site.column_gains for site in sites]).to(device)
        self.scale = torch.empty_like(self.centre)
        self.set_scales(scales)
        self.reference_norm = self.centre.new_tensor(math.hypot(*reference_norms))
        self.outlier_norm = OUTLIER_NORM_RATIO * self.reference_norm
        self.outlier_norm.clamp_(max=MAX_TAIL_RATIO * math.hypot(*tail_norms))
        self.outlier_fraction = torch.stack([site.outlier_mask for site in sites]).any(dim=0).float().mean().item()
        if not clip_outliers:
            self.outlier_norm.fill_(UNCLIPPED_OUTLIER_NORM)
            self.outlier_fraction = 0.0

    def __call__(self, batch: Tensor) -> Tensor:
        """Return the ordinary rows of `batch`, normalized. This synchronizes with the device."""
        x = self.normalize(batch)
        ordinary_mask = x.norm(dim=1) <= self.outlier_norm
        return x if ordinary_mask.all() else x[ordinary_mask]

    def normalize(self, batch: Tensor) -> Tensor:
        """Return all rows of `batch`, [rows, width], normalized in float32 and not clipped."""
        return self._copy_and_transform(batch, self.centre.device).sub_(self.centre).mul_(self.scale)

    def normalize_and_clip(self, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Normalize `batch`, [rows, width], and rescale its outliers to `reference_norm`.

        Clipping rows replaces gradient clipping, which the fused step cannot do: it never holds the full gradient.

        Returns:
            x: The normalized rows, float32, [rows, width].
            finite_mask: Which rows are finite, [rows].
            outlier_mask: Which finite rows were clipped, [rows].
        """
        x = self.normalize(batch)
        norms = x.norm(dim=1)
        finite_mask = norms < math.inf
        clip_mask = norms > self.outlier_norm
        x.mul_(torch.where(clip_mask, self.reference_norm / norms, 1)[:, None])
        return x, finite_mask, finite_mask & clip_mask

    def replace_excess_outliers(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Replace the outliers beyond `MAX_BATCH_OUTLIER_FRACTION` of a raw batch with copies of its other rows.

        The shape is unchanged and the host does not wait for the device, so the step can still be a graph replay.

        Returns:
            The new batch, and the number of replaced rows as a scalar tensor.
        """
        batch = batch.to(self.centre.device)
        norms = self.normalize(batch).norm(dim=1)
        outlier_mask = (norms > self.outlier_norm) & (norms < math.inf)
        excess_ranks = outlier_mask.cumsum(dim=0) - math.ceil(MAX_BATCH_OUTLIER_FRACTION * len(batch))
        excess_mask = outlier_mask & (excess_ranks > 0)
        ordinary_first = outlier_mask.to(torch.uint8).argsort(stable=True)
        replacements = batch[ordinary_first[(excess_ranks - 1).clamp_min(0)]]
        return torch.where(excess_mask[:, None], replacements, batch), excess_mask.sum()

    def set_scales(self, scales: Sequence[float]) -> None:
        """Set the scale factor of each site."""
        self.scales = list(scales)
        self.scale.copy_(self.layout.expand_to_columns(scales).float()).mul_(self.column_gains)

    def state_dict(self) -> dict[str, Any]:
        """Return the statistics under their checkpoint keys. The tensors are not copied."""
        return {
            "centre": self.centre,
            "scales": self.scales,
            "column_gains": self.column_gains,
            "usual_norm": self.reference_norm.item(),
            "outlier_norm": self.outlier_norm.item(),
            "outlier_fraction": self.outlier_fraction,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the result of `state_dict`. Release 0.5 stored only "centre", "scales" and "usual_norm"."""
        self.centre.copy_(state["centre"].view_as(self.centre))
        self.column_gains.copy_(state.get("column_gains", torch.ones(())))
        self.set_scales(state["scales"])
        self.reference_norm.fill_(state["usual_norm"])
        self.outlier_norm.fill_(state.get("outlier_norm", OUTLIER_NORM_RATIO * state["usual_norm"]))
        self.outlier_fraction = state.get("outlier_fraction", 0.0)

    def _copy_and_transform(self, batch: Tensor, device: torch.device) -> Tensor:
        rows = batch.to(device, torch.float32, copy=True)
        if self.input_transform is not None:
            inputs, _ = self.layout.split(rows)
            inputs.copy_(self.input_transform(inputs))
        return rows

    def _estimate_statistics(self, finite_rows: Tensor, column_gains: Tensor | None, name: str) -> list[SiteStatistics]:
        sites = []
        for site_index, site_rows in enumerate(finite_rows.split(self.layout.sites, dim=1)):
            gains = None if column_gains is None else column_gains.to(site_rows).split(self.layout.sites)[site_index]
            statistics = estimate_site_statistics(site_rows, gains)
            if statistics is None:
                raise UserError(
                    f"{name} has no finite rows that differ from each other.",
                    "Check how the activations were produced.",
                )
            sites.append(statistics)
        return sites
