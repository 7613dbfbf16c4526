"""Finds and ablates the induction circuit of a causal language model.

A previous-token head writes each token's predecessor to the residual stream. An induction head in a later layer reads
it, to attend to the token that followed an earlier occurrence of the current token.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sae.config.superposition import CircuitsConfig
from sae.errors import UserError
from sae.superposition.attention_heads import ablate_heads, compute_attention_patterns, find_output_projections

MIN_HEAD_SCORE = 0.2
MIN_CAUSAL_EFFECT = 0.5
MAX_CONTROL_EFFECT = 0.1
BATCH_TOKENS = 512
NON_CONTROL_PASS_COUNT = 3
"""Passes over the sequences: the baseline, without the induction heads, and without a previous-token head."""


class Baseline(NamedTuple):
    """Measurements of the model without ablation."""

    previous_token_scores: Tensor
    """[layers, heads]"""
    induction_scores: Tensor
    """[layers, heads]"""
    accuracies: Tensor
    """[sequences]"""


def compute_causal_effect(baseline_accuracy: float, ablated_accuracy: float) -> float | None:
    """Return the fraction of accuracy that an ablation removes, or None if the baseline accuracy is zero."""
    if not baseline_accuracy:
        return None
    # Mathematically equal means can differ in their last bit. Adding 0.0 converts -0.0 to 0.0.
    return round(1 - ablated_accuracy / baseline_accuracy, 12) + 0.0


def compute_head_scores(pattern: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Return the previous-token and induction scores, each [...], of an attention pattern, [..., query, key].

    The sequence is a start token followed by two copies of `length` tokens.
    """
    pattern = pattern.float()
    previous_token_attention = pattern.diagonal(-1, -2, -1)
    induction_attention = pattern.diagonal(-(length - 1), -2, -1)[..., -length:]
    return previous_token_attention.mean(-1), induction_attention.mean(-1)


def generate_repeated_tokens(model: Any, config: CircuitsConfig) -> Tensor:
    """Return [sequences, 1 + 2 × length] token ids: a start token, then two copies of a random sequence.

    The tokens of one copy are distinct, so each has exactly one correct continuation.
    """
    text_config = model.config.get_text_config()
    special_ids = _get_special_token_ids(text_config)
    ordinary_ids = np.setdiff1d(np.arange(text_config.vocab_size), special_ids)
    max_positions = getattr(text_config, "max_position_embeddings", None) or 2**31
    max_length = min(len(ordinary_ids), (max_positions - 1) // 2)
    if config.length > max_length:
        raise UserError(
            f"The context or vocabulary of {config.model} is too small for two copies of {config.length} tokens.",
            f"Pass --length {max_length} or less.",
        )

    start_id = special_ids[0] if special_ids else 0
    rng = np.random.default_rng(config.seed)
    sequences = []
    for _ in range(config.sequences):
        token_ids = rng.choice(ordinary_ids, config.length, replace=False).tolist()
        sequences.append([start_id, *token_ids, *token_ids])
    return torch.tensor(sequences)


def check_model_supported(model: Any, config: CircuitsConfig) -> None:
    """Raise a UserError if `find_circuit` cannot run on `model`, which may be on the meta device."""
    find_output_projections(model, config.model)
    if not (hasattr(model, "get_output_embeddings") and model.get_output_embeddings()):
        raise UserError(
            f"{config.model} has no language modeling head.", "Load it with AutoModelForCausalLM, or pass its name."
        )
    generate_repeated_tokens(model, config)


def count_evaluated_sequences(config: CircuitsConfig) -> int:
    """Return the total progress that `find_circuit` reports."""
    return config.sequences * (config.controls + NON_CONTROL_PASS_COUNT)


@torch.no_grad()
def find_circuit(model: Any, config: CircuitsConfig, on_progress: Callable[[int], None]) -> dict[str, Any]:
    """Score every head, ablate the best ones, and return the metrics of `sae.circuits`.

    Args:
        on_progress: Receives the number of sequences in each forward pass.
    """
    experiment = HeadAblationExperiment(model, config, on_progress)
    baseline = experiment.baseline
    layers = list(experiment.output_projections)
    heads_per_layer = baseline.induction_scores.shape[1]
    head_count = baseline.induction_scores.numel()

    # At least half of the heads must remain available as controls.
    max_selected = min(config.heads, head_count // 2)
    previous_token_heads = _select_heads(baseline.previous_token_scores, max_selected)
    induction_heads = _select_heads(baseline.induction_scores, max_selected)
    writer_precedes_readers = False
    if previous_token_heads and induction_heads:
        writer_precedes_readers = min(previous_token_heads) // heads_per_layer < min(induction_heads) // heads_per_layer

    accuracy = baseline.accuracies.mean().item()
    ablated_accuracy = experiment.evaluate_ablation([induction_heads] * config.sequences).mean().item()
    writer_ablated_accuracy = experiment.evaluate_ablation([previous_token_heads[:1]] * config.sequences).mean().item()
    control_accuracies = _evaluate_controls(experiment, induction_heads, config)
    effect = compute_causal_effect(accuracy, ablated_accuracy)
    control_effect = compute_causal_effect(accuracy, control_accuracies.mean().item())
    worst_effects = map(compute_causal_effect, baseline.accuracies.tolist(), control_accuracies.amin(0).tolist())
    is_causal = False
    if effect is not None and control_effect is not None:
        is_causal = effect > MIN_CAUSAL_EFFECT and control_effect < MAX_CONTROL_EFFECT

    def to_layer_and_head(heads: list[int]) -> list[list[int]]:
        return [[layers[head // heads_per_layer], head % heads_per_layer] for head in heads]

    return {
        "induction_heads": to_layer_and_head(induction_heads),
        "previous_token_heads": to_layer_and_head(previous_token_heads),
        "writer_precedes_readers": writer_precedes_readers,
        "accuracy": accuracy,
        "ablated_accuracy": ablated_accuracy,
        "effect": effect,
        "control_effect": control_effect,
        "worst_control_effect": max(filter(None, worst_effects), default=0.0),
        "writer_effect": compute_causal_effect(accuracy, writer_ablated_accuracy),
        "causal": is_causal,
        "scores": {
            "layers": layers,
            "previous_token": baseline.previous_token_scores.tolist(),
            "induction": baseline.induction_scores.tolist(),
        },
    }


class HeadAblationExperiment:
    """Measures next-token accuracy on the second copy of repeated sequences. The constructor measures `baseline`.

    Heads are identified by their index in a flattened [layers, heads] array.
    """

    def __init__(self, model: Any, config: CircuitsConfig, on_progress: Callable[[int], None]) -> None:
        self.model = model
        self.config = config
        self.on_progress = on_progress
        self.output_projections = find_output_projections(model, config.model)
        self.tokens = generate_repeated_tokens(model, config).to(model.device)
        self.batch_size = max(1, BATCH_TOKENS // self.tokens.shape[1])
        self.baseline = self._measure_baseline()

    def evaluate_ablation(self, heads_by_sequence: Sequence[Sequence[int]]) -> Tensor:
        """Return the accuracy of each sequence, [sequences], with that sequence's listed heads zeroed."""
        head_mask = torch.zeros(len(heads_by_sequence), *self.baseline.induction_scores.shape, dtype=torch.bool)
        head_mask.flatten(1).scatter_(1, torch.tensor(heads_by_sequence, dtype=torch.int64), True)
        accuracies = []
        for tokens, batch_mask in zip(
            self.tokens.split(self.batch_size), head_mask.split(self.batch_size), strict=True
        ):
            with ablate_heads(self.output_projections.values(), batch_mask):
                logits = self.model(tokens, use_cache=False).logits
            accuracies.append(self._compute_accuracies(tokens, logits))
            self.on_progress(len(tokens))
        return torch.cat(accuracies)

    def _measure_baseline(self) -> Baseline:
        model_name = self.config.model
        batch_scores = []
        accuracies = []
        for tokens in self.tokens.split(self.batch_size):
            patterns, logits = compute_attention_patterns(self.model, model_name, len(self.output_projections), tokens)
            layer_scores = [torch.stack(compute_head_scores(pattern, self.config.length)).cpu() for pattern in patterns]
            batch_scores.append(torch.stack(layer_scores, 2))  # [2, sequences, layers, heads]
            accuracies.append(self._compute_accuracies(tokens, logits))
            self.on_progress(len(tokens))
        scores = torch.cat(batch_scores, 1).mean(1)
        if not scores.isfinite().all():
            raise UserError(
                f"The attention patterns of {model_name} are not finite.", "Check its weights, or pass --device cpu."
            )
        return Baseline(previous_token_scores=scores[0], induction_scores=scores[1], accuracies=torch.cat(accuracies))

    def _compute_accuracies(self, tokens: Tensor, logits: Tensor) -> Tensor:
        # The first token of the second copy cannot be predicted by induction, and is excluded.
        length = self.config.length
        predictions = logits[:, -length:-1].argmax(2)
        return (predictions == tokens[:, 1 - length :]).cpu().double().mean(1)


def _evaluate_controls(
    experiment: HeadAblationExperiment, induction_heads: list[int], config: CircuitsConfig
) -> Tensor:
    """Return the accuracies, [controls, sequences], without as many random other heads as `induction_heads`."""
    head_count = experiment.baseline.induction_scores.numel()
    other_heads = np.setdiff1d(np.arange(head_count), induction_heads)
    rng = np.random.default_rng([config.seed, 1])
    # Ablating some first-layer heads breaks every task. A separate draw per sequence reduces the resulting variance.
    draws = [
        rng.choice(other_heads, len(induction_heads), replace=False).tolist()
        for _ in range(config.controls * config.sequences)
    ]
    accuracies = [experiment.evaluate_ablation(draws[index :: config.controls]) for index in range(config.controls)]
    return torch.stack(accuracies)


def _select_heads(scores: Tensor, max_count: int) -> list[int]:
    """Return the flat indices of at most `max_count` heads that reach MIN_HEAD_SCORE, best first."""
    top_scores, heads = scores.flatten().topk(max_count)
    return heads[top_scores >= MIN_HEAD_SCORE].tolist()


def _get_special_token_ids(text_config: Any) -> list[int]:
    special_ids: list[int] = []
    for attribute in ("bos_token_id", "eos_token_id", "pad_token_id"):
        token_ids = getattr(text_config, attribute, None)
        if token_ids is not None:
            special_ids += np.ravel(token_ids).tolist()
    return [token_id for token_id in special_ids if 0 <= token_id < text_config.vocab_size]
