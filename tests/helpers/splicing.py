"""Tiny causal models whose loss depends on an SAE's output, and SAELens' side of a splicing comparison."""

import json

import torch
from torch.nn.functional import cross_entropy

from tests.helpers.language_models import make_byte_tokenizer

CONTEXT_LENGTH = 64
BOS_ID = 0
EOS_ID = 1
SIZES = {
    "vocab_size": 258,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": CONTEXT_LENGTH,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "bos_token_id": BOS_ID,
    "eos_token_id": EOS_ID,
    "pad_token_id": None,
}
CONFIG_OVERRIDES = {
    "gemma2": {"head_dim": 16},
    "qwen3": {"head_dim": 16},
    "olmo2": {"initializer_range": 0.6},
    "granite": {"residual_multiplier": 0.5},
}
SINK_MAGNITUDE = 100.0


def save_causal_model(model_type, directory, has_bos=True):
    """Save a random model and its tokenizer, and return the model.

    As in a trained model, position 0 has a massive activation, unless neither BOS nor a position embedding marks it.
    """
    import transformers as hf

    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type, **SIZES | CONFIG_OVERRIDES.get(model_type, {}))
    lm = hf.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    if has_bos:
        lm.get_input_embeddings().weight[BOS_ID, 0] = SINK_MAGNITUDE
    elif model_type == "gpt2":
        lm.transformer.wpe.weight[0, 0] = SINK_MAGNITUDE
    lm.save_pretrained(directory)
    bos_options = {"template": "<s> $A", "bos_token": "<s>"} if has_bos else {}
    make_byte_tokenizer(eos_token="</s>", **bos_options).save_pretrained(directory)
    return lm


def sample_token_ids(lm, sequence_count, has_bos=True):
    """Return the model's own samples, [sequences, CONTEXT_LENGTH], on which a wrong activation raises the loss."""
    torch.manual_seed(0)
    prompts = torch.randint(EOS_ID + 1, SIZES["vocab_size"], (sequence_count, 1))
    if has_bos:
        prompts.fill_(BOS_ID)
    options = {"do_sample": True, "top_k": 0, "suppress_tokens": [BOS_ID, EOS_ID], "pad_token_id": EOS_ID}
    return lm.generate(prompts, attention_mask=torch.ones_like(prompts), max_length=CONTEXT_LENGTH, **options)


def write_token_table(token_ids, path):
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in token_ids.tolist()))
    return path


@torch.no_grad()
def run_with_export(bridge, export_directory, token_ids):
    """Return the logits of SAELens' `run_with_saes`, after checking that it ran the SAE exactly once."""
    import sae_lens

    saelens_sae = sae_lens.SAE.load_from_disk(export_directory)
    calls = []
    saelens_sae.register_forward_hook(lambda *_: calls.append(True))
    logits = bridge.run_with_saes(token_ids, saes=[saelens_sae])
    assert len(calls) == 1
    return logits


def compute_loss(logits, token_ids):
    """Return the cross-entropy at the positions that `sae.downstream` scores: all but the first and the last."""
    return cross_entropy(logits[:, 1:-1].flatten(0, 1), token_ids[:, 2:].flatten()).item()
