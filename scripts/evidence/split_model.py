"""GPT-2, split after one block, so that the activations before the split are computed once for all SAEs."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from sae.lm.loading import load_model, load_tokenizer

BATCH_TOKENS = 512


class SplitGPT2:
    """A model of GPT-2's architecture whose site is the output of the block `block_index`."""

    def __init__(self, name: str, block_index: int) -> None:
        self.tokenizer = load_tokenizer(name)
        self.lm = load_model(name, torch.device("cpu"), causal=True).requires_grad_(False)
        self.lower_blocks = self.lm.transformer.h[: block_index + 1]
        self.upper_blocks = self.lm.transformer.h[block_index + 1 :]

    def tokenize(self, text: str) -> list[int]:
        """Return BOS followed by the tokens of `text`, as in the training cache."""
        return [self.tokenizer.bos_token_id, *self.tokenizer.encode(text)]

    def capture(self, token_ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """Return the site's activations, [sequences, length, width], for `token_ids`, [sequences, length].

        Args:
            positions: The position of each token, [length]. The default is consecutive.
            mask: Whether each token attends to each other token, [1, 1, length, length]. The default is causal.
        """
        if positions is None:
            positions = torch.arange(token_ids.shape[1])
        hidden = self.lm.transformer.wte(token_ids) + self.lm.transformer.wpe(positions)
        for block in self.lower_blocks:
            hidden = block(hidden, attention_mask=mask)
        return hidden

    def capture_last_tokens(self, texts: Sequence[str]) -> Tensor:
        """Return the activation at the last token of each text, [texts, width]."""
        sequences = [self.tokenize(text) for text in texts]
        # Batches of equal length need no padding.
        indices_by_length = defaultdict(list)
        for index, sequence in enumerate(sequences):
            indices_by_length[len(sequence)].append(index)

        activations = torch.empty(len(texts), self.lm.config.n_embd)
        for length, indices in indices_by_length.items():
            for batch_indices in torch.tensor(indices).split(max(1, BATCH_TOKENS // length)):
                token_ids = torch.tensor([sequences[index] for index in batch_indices])
                activations[batch_indices] = self.capture(token_ids)[:, -1]
        return activations

    def capture_continuations(self, prefix: str, next_token_ids: Tensor) -> Tensor:
        """Return the activation of each of `next_token_ids` when it directly follows `prefix`, [tokens, width].

        A batch is one sequence, in which all continuations have the same position and attend only to the prefix and
        to themselves. The prefix is therefore computed once per batch.
        """
        prefix_ids = torch.tensor(self.tokenize(prefix))
        prefix_length = len(prefix_ids)
        batches = []
        for batch_ids in next_token_ids.split(BATCH_TOKENS):
            token_ids = torch.cat([prefix_ids, batch_ids])
            indices = torch.arange(len(token_ids))
            positions = indices.clamp_max(prefix_length)
            mask = (positions[:, None] > positions) | (indices[:, None] == indices)
            batches.append(self.capture(token_ids[None], positions, mask[None, None])[0, prefix_length:])
        return torch.cat(batches)

    def compute_losses(self, activations: Tensor, token_ids: Tensor) -> Tensor:
        """Run the rest of the model on `activations`, [sequences, length, width].

        Returns:
            The mean next-token cross-entropy of each sequence, [sequences], without the prediction at BOS.
        """
        batch_size = max(1, BATCH_TOKENS // token_ids.shape[1])
        losses = []
        for hidden, batch_ids in zip(activations.split(batch_size), token_ids.split(batch_size), strict=True):
            for block in self.upper_blocks:
                hidden = block(hidden)
            logits = self.lm.lm_head(self.lm.transformer.ln_f(hidden[:, 1:-1]))
            token_losses = cross_entropy(logits.flatten(0, 1), batch_ids[:, 2:].flatten(), reduction="none")
            losses.append(token_losses.view(len(batch_ids), -1).mean(1))
        return torch.cat(losses)
