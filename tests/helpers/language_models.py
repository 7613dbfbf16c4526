"""Tiny, randomly initialized language models."""

import torch

MULTIMODAL_MODEL_TYPES = ("gemma3", "mistral3", "qwen3_5")


def make_byte_tokenizer(template=None, **special_tokens):
    """Return a tokenizer with one token per byte. `template` adds <s> (id 0) and </s> (id 1), as in "<s> $A"."""
    import tokenizers
    import transformers

    vocabulary = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    if template:
        special_ids = [("<s>", 0), ("</s>", 1)]
        backend.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=special_ids)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens)


def make_tiny_config(model_type):
    """Return the config of a model with two blocks of width 16, for the tokenizer of `make_byte_tokenizer`."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    text_settings = sizes | {"vocab_size": 258, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3}
    text_settings |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    if model_type == "qwen3_moe":
        text_settings |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    if model_type not in MULTIMODAL_MODEL_TYPES:
        return transformers.AutoConfig.for_model(model_type, **text_settings)

    vision_settings = sizes | {"image_size": 16, "patch_size": 8}
    if model_type == "qwen3_5":
        text_settings["layer_types"] = ["linear_attention", "full_attention"]
        text_settings |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
        vision_settings = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    return transformers.AutoConfig.for_model(model_type, text_config=text_settings, vision_config=vision_settings)


def save_tiny_models(directory):
    """Save a model of width 16 and its tokenizer for each of several families, in `directory / family`."""
    import transformers as hf

    base_sizes = {"vocab_size": 258, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes = base_sizes | {"intermediate_size": 24}
    encoder_tokens = {"template": "<s> $A </s>", "cls_token": "<s>", "sep_token": "</s>"}
    bos_tokens = {"template": "<s> $A", "bos_token": "<s>"}
    families = {
        "gpt2": (hf.GPT2Config(**base_sizes, bos_token_id=0, eos_token_id=0), {"bos_token": "<s>"}),
        "llama": (hf.LlamaConfig(**sizes), bos_tokens | {"eos_token": "</s>"}),
        "neox": (hf.GPTNeoXConfig(**sizes), {"eos_token": "</s>"}),
        "gemma2": (hf.Gemma2Config(**sizes, num_key_value_heads=1, head_dim=8), bos_tokens),
        "albert": (hf.AlbertConfig(**sizes), encoder_tokens),
        "bert": (hf.BertConfig(**sizes), encoder_tokens),
        "t5": (hf.T5Config(**base_sizes, d_ff=24), {"template": "$A </s>", "eos_token": "</s>"}),
    }
    torch.manual_seed(0)
    for family, (config, tokenizer_options) in families.items():
        hf.AutoModel.from_config(config).save_pretrained(directory / family)
        make_byte_tokenizer(**tokenizer_options).save_pretrained(directory / family)
