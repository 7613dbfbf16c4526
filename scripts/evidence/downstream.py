"""Reconstruction and next-token loss on held-out text, with the loss of each sequence kept for paired comparisons."""

import itertools
import json
from pathlib import Path
from typing import Any

import torch
from evidence.split_model import SplitGPT2
from torch import Tensor

import sae

CONTEXT_LENGTH = 128


def prepare_sequences(lm: SplitGPT2, text_path: Path, sequence_count: int) -> dict[str, Tensor]:
    """Run the unmodified model on the start of the first documents of a JSONL file that fill the context."""
    with text_path.open(encoding="utf-8") as file:
        documents = (lm.tokenize(json.loads(line)["text"]) for line in file)
        sequences = (token_ids[:CONTEXT_LENGTH] for token_ids in documents if len(token_ids) >= CONTEXT_LENGTH)
        token_ids = torch.tensor(list(itertools.islice(sequences, sequence_count)))
    activations = lm.capture(token_ids)
    clean_losses = lm.compute_losses(activations, token_ids)
    return {"token_ids": token_ids, "activations": activations, "clean_losses": clean_losses}


@torch.no_grad()
def measure_downstream(model: sae.SAE, lm: SplitGPT2, sequences: dict[str, Tensor]) -> dict[str, Any]:
    """Return L0, explained variance, and the `ce_increase` of each sequence. The activation at BOS is not replaced."""
    activations = sequences["activations"]
    metrics = sae.evaluate(model, activations[:, 1:].flatten(0, 1))
    spliced_activations = torch.cat([activations[:, :1], model(activations[:, 1:])], dim=1)
    losses = lm.compute_losses(spliced_activations, sequences["token_ids"])
    return {
        "l0": metrics["l0"],
        "explained_variance": metrics["explained_variance"],
        "ce_increase": (losses - sequences["clean_losses"]).tolist(),
    }
