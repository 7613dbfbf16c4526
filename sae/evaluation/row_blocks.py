"""Division of the evaluated rows into blocks, and of each block into ordinary rows and attention-sink rows."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from sae.data.site_statistics import find_site_outliers, may_have_outliers
from sae.layout import Layout
from sae.utils.tensors import compute_min_max

MIN_ROWS_FOR_SINK_DETECTION = 16


def iterate_blocks(batches: Iterable[Tensor], block_size: int) -> Iterator[Tensor]:
    """Yield the rows of `batches` in blocks that do not depend on the batch size.

    Each block has `block_size` rows, except that the last one also holds a remainder of less than half a block.
    """
    pending_batches: list[Tensor] = []
    pending_count = 0
    for batch in batches:
        pending_batches.append(batch)
        pending_count += len(batch)
        while pending_count >= block_size + block_size // 2:
            if len(pending_batches[0]) < block_size:
                pending_batches = [torch.cat(pending_batches)]
            rows = pending_batches.pop(0)
            yield rows[:block_size]
            if len(rows) > block_size:
                pending_batches.insert(0, rows[block_size:])
            pending_count -= block_size
    if pending_count > 0:
        yield pending_batches[0] if len(pending_batches) == 1 else torch.cat(pending_batches)


def classify_rows(rows: Tensor, layout: Layout, block_size: int) -> tuple[Tensor, Tensor]:
    """Return the masks, each [rows], of the ordinary rows and of the sink rows. A non-finite row is in neither."""
    is_finite = bool(compute_min_max(rows).isfinite().all())
    finite_mask = rows.new_ones(len(rows), dtype=torch.bool) if is_finite else rows.isfinite().all(dim=1)
    block_sink_masks = []
    for block, block_mask in zip(*(iterate_blocks([part], block_size) for part in (rows, finite_mask)), strict=True):
        block_sink_masks.append(_find_sink_rows(block if is_finite else block[block_mask], layout))
    sink_mask = torch.zeros_like(finite_mask).masked_scatter_(finite_mask, torch.cat(block_sink_masks))
    return finite_mask & ~sink_mask, sink_mask


def _find_sink_rows(block: Tensor, layout: Layout) -> Tensor:
    """Return the mask, [rows], of the rows of a finite `block` that are outliers at any site.

    The result depends only on the block, so every SAE is scored on the same rows, and a distribution that drifts
    between blocks has no outliers.
    """
    sink_mask = torch.zeros(len(block), dtype=torch.bool, device=block.device)
    if len(block) < MIN_ROWS_FOR_SINK_DETECTION:
        return sink_mask
    for site_rows in block.float().split(layout.sites, dim=1):
        outliers = find_site_outliers(site_rows) if may_have_outliers(site_rows) else None
        if outliers is not None:
            sink_mask |= outliers.outlier_mask
    return sink_mask
