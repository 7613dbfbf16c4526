"""Reads the attention patterns of a Hugging Face causal language model, and ablates its heads."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from einops import rearrange
from torch import Tensor, nn

from sae.errors import UserError
from sae.lm.hooks import eval_mode

OUTPUT_PROJECTION_NAMES = ("o_proj", "c_proj", "out_proj", "dense")
"""Names, in different model families, of the layer whose input is the concatenated head outputs."""
LAYER_INDEX_PATTERN = re.compile(r"\.(\d+)\.")
EXCLUDED_PATH_PATTERN = re.compile("vis|audio|cross")
"""Matches vision towers, audio towers and cross-attention."""
MAX_FUTURE_ATTENTION = 1e-6


def find_output_projections(model: Any, model_name: str) -> dict[int, nn.Module]:
    """Return the attention output projection of each layer that has self-attention, by layer index."""
    projections = {}
    for path, module in model.named_modules():
        layer_match = LAYER_INDEX_PATTERN.search(path)
        if "Attention" not in type(module).__name__ or not layer_match or EXCLUDED_PATH_PATTERN.search(path):
            continue
        for child_name, child in module.named_children():
            if child_name in OUTPUT_PROJECTION_NAMES:
                projections[int(layer_match[1])] = child
    if not projections:
        raise UserError(f"Found no causal attention heads in {model_name}.", "Pass a decoder model, such as GPT-2.")
    return projections


def compute_attention_patterns(
    model: Any, model_name: str, layer_count: int, tokens: Tensor
) -> tuple[Sequence[Tensor], Tensor]:
    """Run `model`, which must have `layer_count` causal attention layers, on `tokens`.

    Returns:
        One [sequences, heads, query, key] pattern per attention layer, and the logits.
    """
    output = model(tokens, output_attentions=True, use_cache=False)
    attentions = getattr(output, "attentions", None) or ()
    patterns = [pattern for pattern in attentions if pattern is not None]
    if len(patterns) != layer_count or any(pattern.triu(1).max() > MAX_FUTURE_ATTENTION for pattern in patterns):
        raise UserError(
            f"{model_name} returns no causal attention patterns.",
            'Pass a decoder model loaded with attn_implementation="eager".',
        )
    return patterns, output.logits


@contextmanager
def use_eager_attention(model: Any) -> Iterator[None]:
    """Temporarily switch `model` to eval mode and to the attention implementation that returns patterns."""
    original_implementation = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        with eval_mode(model):
            yield
    finally:
        model.set_attn_implementation(original_implementation)


@contextmanager
def ablate_heads(output_projections: Iterable[nn.Module], head_mask: Tensor) -> Iterator[None]:
    """Temporarily zero the outputs of the heads selected by `head_mask`, [sequences, layers, heads].

    Heads are query heads, so with grouped-query attention the other heads of a group are unaffected.
    """

    def zero_head_outputs(layer_mask: Tensor, _module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        head_outputs = rearrange(inputs[0], "batch token (head dim) -> batch token head dim", head=layer_mask.shape[1])
        zero_mask = rearrange(layer_mask, "batch head -> batch 1 head 1").to(head_outputs.device)
        head_outputs = head_outputs.masked_fill(zero_mask, 0)
        return rearrange(head_outputs, "batch token head dim -> batch token (head dim)"), *inputs[1:]

    with ExitStack() as hooks:
        for projection, layer_mask in zip(output_projections, head_mask.unbind(1), strict=True):
            hooks.enter_context(projection.register_forward_pre_hook(partial(zero_head_outputs, layer_mask)))
        yield
