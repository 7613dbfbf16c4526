"""What a SAELens cache reveals about its origin. Its only metadata is the hook name, which names its column."""

import re
from typing import Any

from sae.data.dataset import Activations
from sae.origin import Origin, SiteOrigin

TOKEN_COLUMN = "token_ids"
HOOK_NAME_PATTERN = re.compile(r"hook_embed|blocks\.\d+\.[\w.]*hook_\w+")
CENTRED_HOOK_PATTERN = re.compile(r"hook_(embed|resid_\w+|attn_out|mlp_out)$")
"""The tensors that TransformerLens' `center_writing_weights` changes."""
SAMPLE_ROW_COUNT = 64
CENTRED_MEAN_TOLERANCE = 2e-3
"""The largest mean of a centred row, relative to its RMS. It allows for rounding to 16 bits."""


def set_saelens_origin(dataset: Activations, sample_table: Any, column: str) -> None:
    """If `column` is a hook name, record the site, the centring and the BOS rows of `dataset`.

    Args:
        dataset: The rows of `column`, sequence after sequence.
        sample_table: An Arrow table of the first sequences, with all columns.
        column: The column of activations.
    """
    if not HOOK_NAME_PATTERN.fullmatch(column):
        return
    is_centred = CENTRED_HOOK_PATTERN.search(column) is not None and _has_zero_row_means(dataset)
    dataset.origin_record = Origin((SiteOrigin(site=column, centred=is_centred or None),))

    if TOKEN_COLUMN in sample_table.schema.names:
        sequences = sample_table[TOKEN_COLUMN].to_pylist()
        has_sequences = len(sequences) > 1 and all(isinstance(ids, list) and len(ids) > 1 for ids in sequences)
        # With a `seqpos_slice` that omits position 0, the first token differs between sequences.
        if has_sequences and len({(ids[0], len(ids)) for ids in sequences}) == 1:
            dataset.bos_interval = len(sequences[0])


def _has_zero_row_means(dataset: Activations) -> bool:
    rows = dataset[:SAMPLE_ROW_COUNT]
    root_mean_squares = rows.square().mean(1).sqrt()
    return bool((rows.mean(1).abs() < CENTRED_MEAN_TOLERANCE * root_mean_squares).all())
