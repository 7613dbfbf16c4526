"""Tiny random causal language models of several attention families."""

import torch
import transformers

TINY_MODEL_SIZE = {"vocab_size": 60, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
_TOKEN_IDS = {"bos_token_id": 0, "eos_token_id": 0}
CAUSAL_LM_CONFIG_FACTORIES = {
    "gpt2": lambda: transformers.GPT2Config(**TINY_MODEL_SIZE, **_TOKEN_IDS, n_positions=41),
    "grouped_query": lambda: transformers.LlamaConfig(
        **TINY_MODEL_SIZE, intermediate_size=8, num_key_value_heads=2, head_dim=8
    ),
    "neox": lambda: transformers.GPTNeoXConfig(**TINY_MODEL_SIZE, intermediate_size=8, rotary_pct=1.0),
    "opt": lambda: transformers.OPTConfig(**TINY_MODEL_SIZE, ffn_dim=8, word_embed_proj_dim=24),
    "neo": lambda: transformers.GPTNeoConfig(
        **TINY_MODEL_SIZE, **_TOKEN_IDS, attention_types=[[["global", "local"], 1]]
    ),
}


def make_causal_lm(config):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)
