"""Converts an `ExampleIndex` to the data of the report's latent browser, `page/browser.js`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae.analysis.example_collector import CONTEXT_BEFORE, CONTEXT_LENGTH, TOP_EXAMPLE_COUNT
from sae.analysis.example_index import ExampleIndex
from sae.kernels.similarity import find_topk_similar
from sae.models import SAE

MAX_BROWSER_LATENTS = 2**16
NEIGHBOR_COUNT = 5
PROMOTED_TOKEN_COUNT = 10
# browser.js defines the same two constants.
ROW_INDEX_BASE = 2**30
MAX_CONTEXT_LEVEL = 255


@torch.no_grad()
def build_browser_data(
    model: SAE, example_index: ExampleIndex, promoted_token_ids: Tensor | None
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the browser's settings and arrays for the first MAX_BROWSER_LATENTS latents.

    Args:
        promoted_token_ids: [latents, PROMOTED_TOKEN_COUNT], or None to omit promoted tokens.

    Returns:
        settings: Array sizes, and `strings`, the table that string ids index.
        arrays: Always:
                firing_rates, max_values: [latents].
                histograms: [latents, bins], from zero to histogram_ranges, [latents].
                neighbors, neighbor_cosines: [latents, NEIGHBOR_COUNT].
                values, positions: [latents, examples]. The position of an empty slot is -1.
            For data without text:
                row_indices: [latents, examples, 2], the quotient and remainder by ROW_INDEX_BASE.
            For data with text:
                string_ids: [tokens], which `positions` indexes.
                context_levels: [latents, examples, CONTEXT_LENGTH], in units of max_values / MAX_CONTEXT_LEVEL.
                context_bounds: [latents, examples, 2], the start and end of the valid part of each context.
                promoted_string_ids: [latents, PROMOTED_TOKEN_COUNT], if `promoted_token_ids` is passed.
    """
    latent_count = min(MAX_BROWSER_LATENTS, model.latents)
    row_count = len(example_index.row_indices)
    max_values = example_index.values[:, 0]
    neighbors, neighbor_cosines = _find_neighbors(model, latent_count)
    latent_tensors = {
        "firing_rates": example_index.histograms.sum(1) / row_count,
        "max_values": max_values,
        "histograms": example_index.histograms.int(),
        "histogram_ranges": example_index.histogram_ranges,
        "values": example_index.values.where(example_index.positions >= 0, 0),
        "neighbors": neighbors.int(),
        "neighbor_cosines": neighbor_cosines,
    }

    string_id_arrays = {}
    text = example_index.text
    if text is None:
        row_indices = torch.from_numpy(example_index.row_indices)[example_index.positions]
        # Without text, the browser uses positions only to detect empty slots, and constants compress better.
        latent_tensors["positions"] = example_index.positions.clamp_max(0).int()
        latent_tensors["row_indices"] = torch.stack(
            [row_indices // ROW_INDEX_BASE, row_indices % ROW_INDEX_BASE], 2
        ).int()
    else:
        context_mask, positions = _select_context_rows(
            text.centres[:latent_count], text.bounds[:latent_count], row_count
        )
        levels = MAX_CONTEXT_LEVEL * example_index.contexts / max_values.clamp_min(1e-37)[:, None, None]
        latent_tensors["positions"] = positions.int()
        latent_tensors["context_bounds"] = text.bounds.byte()
        latent_tensors["context_levels"] = levels.ceil_().clamp_(max=MAX_CONTEXT_LEVEL).byte()
        string_id_arrays["string_ids"] = text.string_ids[context_mask.numpy()]
        if promoted_token_ids is not None:
            token_ids = promoted_token_ids[:latent_count].cpu().numpy()
            string_id_arrays["promoted_string_ids"] = example_index.token_decoder.decode_isolated(token_ids)

    arrays = {name: tensor[:latent_count].numpy() for name, tensor in latent_tensors.items()}
    # The table has only displayed strings. The others would disclose text that the report does not quote.
    used_string_ids = np.unique(np.concatenate([[0], *(ids.ravel() for ids in string_id_arrays.values())]))
    for name, string_ids in string_id_arrays.items():
        arrays[name] = np.searchsorted(used_string_ids, string_ids).astype(np.int32)

    settings = {
        "latent_count": latent_count,
        "row_count": row_count,
        "strings": example_index.token_decoder.get_strings(used_string_ids),
        "examples_per_latent": example_index.positions.shape[1],
        "top_example_count": TOP_EXAMPLE_COUNT,
        "context_before": CONTEXT_BEFORE,
        "context_length": CONTEXT_LENGTH,
    }
    return settings, arrays


def _find_neighbors(model: SAE, latent_count: int) -> tuple[Tensor, Tensor]:
    """Return the indices and cosines of the nearest other latents of the first `latent_count` latents."""
    directions = normalize(model.directions.float(), dim=1)
    cosines, indices = find_topk_similar(directions[:latent_count], directions, min(NEIGHBOR_COUNT + 1, model.latents))
    indices = indices.cpu()
    # Among duplicates, a latent need not be its own first match. Sort it last, then drop the last column.
    is_self = indices == torch.arange(latent_count)[:, None]
    columns = is_self.byte().argsort(dim=1, stable=True)[:, :-1]
    return indices.gather(1, columns), cosines.cpu().gather(1, columns)


def _select_context_rows(centres: Tensor, bounds: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
    """Find the rows that appear in the context of any example.

    Args:
        centres: [latents, examples], the position of each example among the `row_count` rows, or -1.
        bounds: [latents, examples, 2], the start and end of each context, in context columns.

    Returns:
        context_mask: [row_count].
        positions: [latents, examples], the position of each example among the selected rows, or -1.
    """
    valid_mask = centres >= 0
    starts, ends = (bounds[valid_mask] + centres[valid_mask][:, None] - CONTEXT_BEFORE).unbind(1)
    covering_counts = (starts.bincount(minlength=row_count + 1) - ends.bincount(minlength=row_count + 1)).cumsum(0)
    context_mask = covering_counts[:-1] > 0
    selected_positions = context_mask.cumsum(0) - 1
    return context_mask, selected_positions[centres].where(valid_mask, -1)
