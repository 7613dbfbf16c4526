"""The predictions of a language model on the same tokens with and without a replacement at an SAE's sites."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from sae.analysis.hooked_model import HookedModel, OutputFunction
from sae.errors import UserError
from sae.lm.forward_passes import plan_forward_passes
from sae.lm.model_optimization import list_blocks_before
from sae.lm.partial_forward import BlockCache, LogitHead
from sae.lm.sequences import PaddedSequences, TokenSequence, pad_sequences

LOGIT_CHUNK_ELEMENTS = {"cpu": 2**23, "accelerator": 2**26}
"""The size of the largest tensor of logits, [tokens, vocabulary]."""


class SplicedForward:
    """Runs the blocks before the first site once per batch, and leaves the logits to be computed in chunks.

    The language model must be in evaluation mode.

    Attributes:
        head: Computes log-probabilities from the hidden states that the methods return.
        chunk_tokens: The number of tokens to pass to `head` at a time.
    """

    def __init__(self, hooked_model: HookedModel) -> None:
        if not hooked_model.is_causal:
            raise UserError(
                f"{hooked_model.name} does not predict the next token, so it has no loss.", "Use --data or --probe."
            )
        self.hooked_model = hooked_model
        lm = hooked_model.lm
        base_model = hooked_model.base_model
        self._block_cache = BlockCache.create_verified(
            base_model, list_blocks_before(base_model, hooked_model.hook_points)
        )
        self.head = LogitHead(lm, hooked_model.transformer)
        chunk_elements = LOGIT_CHUNK_ELEMENTS["cpu" if lm.device.type == "cpu" else "accelerator"]
        self.chunk_tokens = max(1, chunk_elements // lm.config.get_text_config().vocab_size)

    def iterate_batches(self, sequences: Sequence[TokenSequence], max_tokens: int) -> Iterator[PaddedSequences]:
        """Yield batches of sequences of similar length. Each has one sequence, or at most `max_tokens` tokens."""
        lengths = np.array([len(sequence.token_ids) for sequence in sequences])
        for indices in plan_forward_passes(lengths, max(max_tokens, lengths.max(initial=0))):
            yield pad_sequences([sequences[index] for index in indices], self.hooked_model.lm.device)

    @torch.no_grad()
    def run_clean(self, batch: PaddedSequences) -> Tensor:
        """Return the final hidden states of the unmodified model, [sequences, positions, width]."""
        with self._block_cache.recording():
            return self._run_base_model(batch)

    def run_spliced(self, batch: PaddedSequences, replacement: Sequence[OutputFunction] | None = None) -> Tensor:
        """Return the final hidden states under `HookedModel.replacing`. Call `run_clean` on `batch` first."""
        with self._block_cache.replaying(), self.hooked_model.replacing(replacement, batch.kept_mask):
            return self._run_base_model(batch)

    @torch.no_grad()
    def capture_rows(self, batch: PaddedSequences) -> Tensor:
        """Return the SAE's sites at the kept positions, [rows, columns]. Call `run_clean` on `batch` first."""
        with self._block_cache.replaying():
            activations = self.hooked_model.capture_batch(batch.to_model_inputs()["input_ids"])
        return activations[batch.kept_mask.to(activations.device)]

    @torch.enable_grad()
    def compute_kl_gradient(self, batch: PaddedSequences, clean_states: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Splice in `rows`, and return KL(clean || spliced), summed over the kept positions, and its gradient.

        Args:
            batch: The argument of the latest `run_clean`.
            clean_states: Its result.
            rows: The values of the one output site at the kept positions, [rows, d_out], like the gradient.
        """
        rows = rows.detach().requires_grad_()
        kept_mask = batch.kept_mask.flatten().to(rows.device)
        replacement = rows.new_zeros(len(kept_mask), rows.shape[1]).index_put((kept_mask,), rows)
        states = self.run_spliced(batch, [lambda _: replacement])[batch.kept_mask]

        # Each chunk is differentiated as far as the hidden states, so that its logits can be freed.
        kl_sum = rows.new_zeros(())
        state_gradients = []
        clean_chunks = clean_states[batch.kept_mask].split(self.chunk_tokens)
        for clean_chunk, chunk in zip(clean_chunks, states.split(self.chunk_tokens), strict=True):
            with torch.no_grad():
                clean_log_probs = self.head.compute_log_probs(clean_chunk)
                negative_probs = clean_log_probs.exp().neg_()
            log_probs = self.head.compute_log_probs(chunk)
            # KL = sum(p * (log p - log q)), so its gradient with respect to log q is -p.
            state_gradients += torch.autograd.grad(log_probs, chunk, negative_probs)
            kl_sum -= clean_log_probs.sub_(log_probs.detach()).mul_(negative_probs).sum().to(kl_sum)
        (gradient,) = torch.autograd.grad(states, rows, torch.cat(state_gradients))
        return kl_sum, gradient

    def _run_base_model(self, batch: PaddedSequences) -> Tensor:
        hidden_states = self.hooked_model.base_model(**batch.to_model_inputs(), use_cache=False)[0]
        return hidden_states.to(batch.token_ids.device)
