from types import SimpleNamespace

import numpy as np
import torch
import transformers

from sae.lm.forward_passes import MAX_FORWARD_PASS_TOKENS, compute_forward_pass_tokens, plan_forward_passes


def test_plan_forward_passes_bounds_size_and_padding():
    lengths = np.random.default_rng(0).integers(2, 129, 200)

    passes = list(plan_forward_passes(lengths, 1024))

    assert sorted(np.concatenate(passes)) == list(range(200))
    for indices in passes:
        padded_tokens = len(indices) * lengths[indices].max()
        assert padded_tokens <= 1024
        assert padded_tokens - lengths[indices].sum() <= 64


def test_forward_pass_tokens_follow_total_gpu_memory(monkeypatch):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.LlamaConfig(num_hidden_layers=1), dtype=torch.bfloat16)

    def compute_tokens(total_gib):
        properties = SimpleNamespace(total_memory=total_gib * 2**30)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        return compute_forward_pass_tokens(model, [4096], 128, torch.device("cuda"))

    assert 128 == compute_tokens(0) < compute_tokens(8) < compute_tokens(24) < compute_tokens(80)
    assert compute_tokens(141) == MAX_FORWARD_PASS_TOKENS
