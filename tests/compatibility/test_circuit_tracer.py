"""The official circuit-tracer on exports for GPT-2.

Its requirements conflict with those of the other frameworks, so CIRCUIT_TRACER_PYTHON must name the interpreter of a
separate environment. The test downloads GPT-2.
"""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import sae
from tests.helpers import layered_models

INTERPRETER = os.environ.get("CIRCUIT_TRACER_PYTHON")
WORKER_PATH = Path(layered_models.__file__).with_name("circuit_tracer_worker.py")
PROMPT = "The capital of France is"


def concatenate_layers(tensor):
    """Convert [layers, positions, columns] to [positions - 1, layers * columns], without the BOS token."""
    return tensor[:, 1:].transpose(0, 1).flatten(1)


@pytest.mark.skipif(INTERPRETER is None, reason="CIRCUIT_TRACER_PYTHON is not set")
def test_circuit_tracer_reproduces_outputs_and_computes_graph(tmp_path):
    models = {
        kind: layered_models.make_transcoders(kind, layer_count=12, width=768, model_name="openai-community/gpt2")
        for kind in layered_models.TRANSCODER_KINDS
    }
    directories = [sae.export(model, "circuit-tracer", tmp_path / kind) for kind, model in models.items()]

    # -P keeps the worker's directory, whose module names could shadow packages, off the import path.
    subprocess.run([INTERPRETER, "-P", WORKER_PATH, "gpt2", PROMPT, *directories], check=True)

    attached = sae.attach(models["per-layer"])
    x, token_ids = attached.capture_text(PROMPT)
    for kind, model in models.items():
        result = torch.load(tmp_path / f"{kind}.pt")
        z = model.encode(x)
        assert result["token_ids"][1:].tolist() == token_ids
        assert_close(concatenate_layers(result["activations"]), z, atol=1e-3, rtol=0)
        assert_close(concatenate_layers(result["outputs"]), model(x), atol=1e-3, rtol=0)
        assert len(result["active_features"]) == z.count_nonzero() > 0
        assert result["adjacency_matrix"].isfinite().all()
        assert result["adjacency_matrix"].any()
