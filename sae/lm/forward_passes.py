"""Division of a batch of sequences into forward passes.

Rounding depends on the shape of a forward pass. To keep a resumed run bit-exact, every size here is a function of the
model and the device's total memory, and never of free memory or a timing.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

MAX_FORWARD_PASS_TOKENS = 2**15
MIN_CPU_TOKENS = 2**10
CPU_HIDDEN_ELEMENTS = 2**19
"""The size of a hidden state above which a CPU gains nothing from a larger forward pass."""
DEFAULT_ACCELERATOR_TOKENS = 2**13
ACTIVATION_MEMORY_FRACTION = 1 / 8
"""The share of the GPU memory beside the weights that a forward pass may use. A streamed run needs the rest."""
HIDDEN_STATES_PER_BLOCK = 32
"""An upper bound on a block's live temporaries, in hidden states. A gated MLP of 8 times the width has 24."""
EAGER_ATTENTION_BYTES = 12
"""Per attention score: the logit, its float32 softmax and their copies."""
MAX_PADDING_FRACTION = 1 / 16


def compute_forward_pass_tokens(model: Any, widths: Sequence[int], context_length: int, device: torch.device) -> int:
    """Return the token budget of one forward pass, including padding. `widths` are those of the captured sites."""
    config = model.config.get_text_config()
    hidden_size = getattr(config, "hidden_size", None) or max(widths)
    if device.type == "cpu":
        token_count = max(MIN_CPU_TOKENS, CPU_HIDDEN_ELEMENTS // hidden_size)
    elif device.type == "cuda":
        bytes_per_token = model.dtype.itemsize * (HIDDEN_STATES_PER_BLOCK * hidden_size + 2 * sum(widths))
        if config._attn_implementation == "eager":
            bytes_per_token += EAGER_ATTENTION_BYTES * getattr(config, "num_attention_heads", 1) * context_length
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        # The weights exceed one GPU only with a device map, which leaves about a tenth of each GPU free.
        spare_bytes = max(total_bytes - weight_bytes, total_bytes // 10)
        token_count = int(ACTIVATION_MEMORY_FRACTION * spare_bytes / bytes_per_token)
    else:
        token_count = DEFAULT_ACCELERATOR_TOKENS
    return max(context_length, min(token_count, MAX_FORWARD_PASS_TOKENS))


def plan_forward_passes(lengths: np.ndarray, max_tokens: int) -> Iterator[np.ndarray]:
    """Yield the sequence indices of each forward pass, from the longest sequences to the shortest.

    A pass has at most `max_tokens` tokens, of which at most `MAX_PADDING_FRACTION * max_tokens` are padding.
    """
    remaining_indices = np.argsort(-lengths, kind="stable")
    while len(remaining_indices):
        padded_length = lengths[remaining_indices[0]]
        candidate_indices = remaining_indices[: max_tokens // padded_length]
        padding_counts = np.cumsum(padded_length - lengths[candidate_indices])
        sequence_count = np.count_nonzero(padding_counts <= MAX_PADDING_FRACTION * max_tokens)
        yield remaining_indices[:sequence_count]
        remaining_indices = remaining_indices[sequence_count:]
