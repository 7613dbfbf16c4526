"""The language model's next-token loss when the SAE's output, zeros or the mean replaces the value at the site."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sae.analysis.hooked_model import HookedModel, OutputFunction
from sae.analysis.spliced_forward import SplicedForward
from sae.errors import UserError
from sae.evaluation.reconstruction import compute_reconstruction_metrics
from sae.lm.documents import Document
from sae.lm.hooks import eval_mode
from sae.lm.sequences import PADDING_ID, PaddedSequences, TokenSequence, count_rows
from sae.utils.console import ConsoleOutput

DEFAULT_TOKEN_COUNT = 2**13
BATCH_TOKENS = 2**10
"""The token budget of one forward pass."""


@torch.no_grad()
def compute_downstream_metrics(
    hooked_model: HookedModel, documents: Iterable[Document], max_tokens: int | None, console: ConsoleOutput
) -> dict[str, Any]:
    """Return the reconstruction metrics on `documents`, and `compute_loss_metrics` for zero and mean ablation."""
    with eval_mode(hooked_model.lm):
        forward = SplicedForward(hooked_model)
        sequences = list(hooked_model.chunker.iterate_sequences(documents, max_tokens))
        metrics, target_mean = _compute_reconstruction_and_mean(hooked_model, sequences)
        baselines = {"zero": torch.zeros_like(target_mean), "mean": target_mean}
        return metrics | compute_loss_metrics(forward, sequences, baselines, console)


@torch.no_grad()
def compute_loss_metrics(
    forward: SplicedForward, sequences: Sequence[TokenSequence], baselines: Mapping[str, Tensor], console: ConsoleOutput
) -> dict[str, Any]:
    """Return the next-token losses at the kept positions of `sequences` that another token follows.

    `baselines` maps a name to the constant, [out_width], that ablation writes to the output sites. With `b` for such
    a name and `r` for a replacement (sae or `b`), the metrics are:

        ce_clean, ce_r       mean cross-entropy, in nats
        kl_r                 mean KL(clean || r), in nats
        ce_increase          ce_sae - ce_clean
        ce_increase_stderr   its standard error over the sequences, or None if there is only one
        loss_recovered_b     1 - (ce_sae - ce_clean) / (ce_b - ce_clean)
        kl_recovered_b       1 - kl_sae / kl_b
        downstream_tokens    the number of positions

    With a set or a cross-layer transcoder, each replacement applies to all layers at once.
    """
    output_widths = forward.hooked_model.sae.layout.outputs
    replacements: dict[str, list[OutputFunction] | None] = {"sae": None}
    for name, constant in baselines.items():
        replacements[name] = [_build_constant_function(site_value) for site_value in constant.split(output_widths)]

    batch_sums = []
    with console.progress_bar("Splicing", count_rows(sequences)) as progress_bar:
        for batch in forward.iterate_batches(sequences, BATCH_TOKENS):
            if _get_scored_mask(batch).any():
                batch_sums.append(_sum_losses_by_sequence(forward, batch, replacements))
            progress_bar.advance(int(batch.kept_mask.sum()))
    if not batch_sums:
        raise UserError("The text has no token that follows another.", "Pass a longer text.")

    sums = {name: torch.cat([batch[name] for batch in batch_sums]) for name in batch_sums[0]}
    token_counts = sums.pop("tokens")
    token_count = int(token_counts.sum())
    metrics: dict[str, Any] = {name: sums[name].sum().item() / token_count for name in sums}
    metrics["ce_increase"] = metrics["ce_sae"] - metrics["ce_clean"]
    metrics["ce_increase_stderr"] = _compute_standard_error(sums["ce_sae"] - sums["ce_clean"], token_counts)
    for baseline in baselines:
        baseline_increase = metrics[f"ce_{baseline}"] - metrics["ce_clean"]
        metrics[f"loss_recovered_{baseline}"] = _compute_recovered_fraction(metrics["ce_increase"], baseline_increase)
        metrics[f"kl_recovered_{baseline}"] = _compute_recovered_fraction(metrics["kl_sae"], metrics[f"kl_{baseline}"])
    metrics["downstream_tokens"] = token_count
    return metrics


def _build_constant_function(value: Tensor) -> OutputFunction:
    return lambda _: value


def _compute_reconstruction_and_mean(
    hooked_model: HookedModel, sequences: Sequence[TokenSequence]
) -> tuple[dict[str, Any], Tensor]:
    """Return the reconstruction metrics and the mean of the output sites, [out_width], from one pass."""
    model = hooked_model.sae
    target_sum = torch.zeros(sum(model.layout.outputs), dtype=torch.float64)

    def iterate_activations() -> Iterator[Tensor]:
        for sequence in sequences:
            activations = hooked_model.capture_sequence(sequence)
            _, target = model.layout.split(activations)
            target_sum.add_(target.sum(0).cpu().double())
            yield activations

    metrics = compute_reconstruction_metrics(model, iterate_activations(), model.origin_record)
    return metrics, (target_sum / metrics["rows"]).float()


def _get_scored_mask(batch: PaddedSequences) -> Tensor:
    """Return the positions that the SAE reads and that another token follows, [sequences, positions - 1]."""
    return batch.kept_mask[:, :-1] & (batch.token_ids[:, 1:] != PADDING_ID)


def _sum_losses_by_sequence(
    forward: SplicedForward, batch: PaddedSequences, replacements: Mapping[str, Sequence[OutputFunction] | None]
) -> dict[str, Tensor]:
    """Return "tokens", "ce_clean", and "ce_<name>" and "kl_<name>" for each replacement. Each is [sequences]."""
    scored_mask = _get_scored_mask(batch)
    labels = batch.token_ids[:, 1:][scored_mask, None]
    clean_states = forward.run_clean(batch)[:, :-1][scored_mask]
    spliced_states = {
        name: forward.run_spliced(batch, replacement)[:, :-1][scored_mask] for name, replacement in replacements.items()
    }

    loss_names = ["ce_clean", *(f"{loss}_{name}" for loss in ("ce", "kl") for name in replacements)]
    losses = {name: torch.empty(len(labels), device=labels.device) for name in loss_names}
    for start in range(0, len(labels), forward.chunk_tokens):
        chunk = slice(start, start + forward.chunk_tokens)
        clean_log_probs = forward.head.compute_log_probs(clean_states[chunk])
        clean_probs = clean_log_probs.exp()
        losses["ce_clean"][chunk] = -clean_log_probs.gather(1, labels[chunk])[:, 0]
        for name, states in spliced_states.items():
            log_probs = forward.head.compute_log_probs(states[chunk])
            losses[f"ce_{name}"][chunk] = -log_probs.gather(1, labels[chunk])[:, 0]
            # In place, to avoid another [tokens, vocabulary] tensor.
            losses[f"kl_{name}"][chunk] = log_probs.neg_().add_(clean_log_probs).mul_(clean_probs).sum(1)

    token_counts = scored_mask.sum(1).cpu()
    sums = {
        name: torch.segment_reduce(loss.cpu().double(), "sum", lengths=token_counts) for name, loss in losses.items()
    }
    return sums | {"tokens": token_counts}


def _compute_standard_error(sums: Tensor, token_counts: Tensor) -> float | None:
    """Return the standard error of `mean = sum(sums) / sum(token_counts)`. Both arguments are [sequences].

    The tokens of a sequence are correlated, so the n sequences are the independent samples:

        sqrt(n / (n - 1) * sum((sums - mean * token_counts)^2)) / sum(token_counts)
    """
    sequence_count = int(token_counts.count_nonzero())
    if sequence_count < 2:
        return None
    token_count = int(token_counts.sum())
    residuals = sums - sums.sum() / token_count * token_counts
    return math.sqrt(sequence_count / (sequence_count - 1)) * residuals.norm().item() / token_count


def _compute_recovered_fraction(sae_loss: float, baseline_loss: float) -> float | None:
    return 1 - sae_loss / baseline_loss if baseline_loss else None
