"""Activations on random tokens, which tell position 0 from the later positions without the training text."""

import torch
from torch import Tensor

from sae.analysis.hooked_model import HookedModel
from sae.formats.first_position_latent import CalibrationRows

ORDINARY_TOKEN_COUNT = 4096
MAX_SEQUENCE_LENGTH = 128
FIRST_TOKEN_COUNT = 512
"""The number of tokens that are tried at position 0, if the sequences have no prefix."""
BATCH_TOKENS = 1024
SEED = 0


def capture_calibration_rows(hooked_model: HookedModel) -> CalibrationRows:
    """Run the language model on random ordinary tokens, after the prefix that training used."""
    chunker = hooked_model.chunker
    vocabulary_size = hooked_model.lm.get_input_embeddings().num_embeddings
    ordinary_ids = torch.tensor(sorted(set(range(vocabulary_size)) - chunker.special_ids))
    generator = torch.Generator().manual_seed(SEED)
    length = min(chunker.context_length, MAX_SEQUENCE_LENGTH)
    shape = (ORDINARY_TOKEN_COUNT // length, length)
    token_ids = ordinary_ids[torch.randint(len(ordinary_ids), shape, generator=generator)]

    prefix_ids = chunker.special_tokens.prefix_ids
    token_ids[:, : len(prefix_ids)] = torch.tensor(prefix_ids)
    rows = _capture_in_batches(hooked_model, token_ids)
    ordinary_rows = rows[:, max(1, len(prefix_ids)) :].flatten(0, 1)
    if prefix_ids:
        return CalibrationRows(rows[:, 0].mean(0, keepdim=True), ordinary_rows)
    first_token_ids = token_ids.reshape(-1, 1)[:FIRST_TOKEN_COUNT]
    return CalibrationRows(_capture_in_batches(hooked_model, first_token_ids)[:, 0], ordinary_rows)


def _capture_in_batches(hooked_model: HookedModel, token_ids: Tensor) -> Tensor:
    """Return float32 activations, [sequences, positions, columns], for `token_ids`, [sequences, positions]."""
    batches = token_ids.split(BATCH_TOKENS // token_ids.shape[1])
    return torch.cat([hooked_model.capture_batch(batch).float() for batch in batches])
