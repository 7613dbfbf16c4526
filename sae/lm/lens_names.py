"""The TransformerLens names of the tensors within a block, for each model family.

A table maps a name to module paths that are relative to the block, with ":input" or ":normalised" appended unless the
tensor is the module's output. The paths of one name hold the same tensor, and the first that exists is hooked. The
tables are per family because one module name can have different roles: post_attention_layernorm precedes the MLP in
Llama, but is the attention output in Gemma 2. To support another family, add its table to `_TABLES_BY_MODEL_TYPE`.
"""

LensTable = dict[str, tuple[str, ...]]

EMBEDDING_HOOK = "hook_embed"

_COMMON_TABLE: LensTable = {
    "hook_resid_pre": (":input",),
    "hook_resid_post": ("",),
    "mlp.hook_in": ("mlp:input",),
}
# TransformerBridge hooks these modules themselves, whatever a family does between them and the residual stream.
_FALLBACK_TABLE: LensTable = {
    "mlp.hook_out": ("mlp",),
    "attn.hook_out": ("attn", "self_attn", "attention", "self_attention"),
    "attn.hook_z": ("self_attn.o_proj:input", "self_attention.dense:input"),
    "ln1.hook_out": ("input_layernorm", "ln_1"),
}
_GPT2_TABLE = _COMMON_TABLE | {
    "mlp.hook_in": ("mlp:input", "ln_2", "mlp.c_fc:input"),
    "hook_resid_mid": ("ln_2:input",),
    "hook_mlp_in": ("ln_2:input",),
    "ln1.hook_normalized": ("ln_1:normalised",),
    "ln2.hook_normalized": ("ln_2:normalised",),
    "hook_attn_out": ("attn", "attn.c_proj"),
    "hook_mlp_out": ("mlp", "mlp.c_proj"),
    "attn.hook_z": ("attn.c_proj:input",),
    "mlp.hook_post": ("mlp.c_proj:input", "mlp.act"),
}
_NEOX_TABLE = _COMMON_TABLE | {
    "mlp.hook_in": ("mlp:input", "post_attention_layernorm", "mlp.dense_h_to_4h:input"),
    "hook_mlp_in": ("post_attention_layernorm:input",),
    "ln1.hook_normalized": ("input_layernorm:normalised",),
    "ln2.hook_normalized": ("post_attention_layernorm:normalised",),
    "hook_attn_out": ("attention", "attention.dense"),
    "hook_mlp_out": ("mlp", "mlp.dense_4h_to_h"),
    "attn.hook_z": ("attention.dense:input",),
    "mlp.hook_post": ("mlp.dense_4h_to_h:input", "mlp.act"),
}
_LLAMA_TABLE = _COMMON_TABLE | {
    "mlp.hook_in": ("mlp:input", "post_attention_layernorm"),
    "hook_resid_mid": ("post_attention_layernorm:input",),
    "hook_mlp_in": ("post_attention_layernorm:input",),
    "ln1.hook_normalized": ("input_layernorm:normalised",),
    "ln2.hook_normalized": ("post_attention_layernorm:normalised",),
    "hook_attn_out": ("self_attn", "self_attn.o_proj", "linear_attn"),
    "hook_mlp_out": ("mlp", "mlp.down_proj"),
    "attn.hook_z": ("self_attn.o_proj:input",),
    "mlp.hook_post": ("mlp.down_proj:input",),
}
_GEMMA2_TABLE = _LLAMA_TABLE | {
    "mlp.hook_in": ("mlp:input", "pre_feedforward_layernorm"),
    "hook_resid_mid": ("pre_feedforward_layernorm:input",),
    "hook_mlp_in": ("pre_feedforward_layernorm:input",),
    "ln2.hook_normalized": ("pre_feedforward_layernorm:normalised",),
    "hook_attn_out": ("post_attention_layernorm",),
    "hook_mlp_out": ("post_feedforward_layernorm",),
}
# OLMo 2 normalizes only the outputs of its sublayers, so its MLP reads the residual stream itself.
_OLMO2_TABLE = _COMMON_TABLE | {
    "hook_resid_mid": ("mlp:input",),
    "hook_mlp_in": ("mlp:input",),
    "hook_attn_out": ("post_attention_layernorm",),
    "hook_mlp_out": ("post_feedforward_layernorm",),
    "attn.hook_z": ("self_attn.o_proj:input",),
    "mlp.hook_post": ("mlp.down_proj:input",),
}
_LLAMA_LAYOUT_MODEL_TYPES = (
    "gemma",
    "llama",
    "ministral",
    "ministral3",
    "mistral",
    "mixtral",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "smollm3",
)
_TABLES_BY_MODEL_TYPE = {
    "gpt2": _GPT2_TABLE,
    "gpt_neox": _NEOX_TABLE,
    **dict.fromkeys(_LLAMA_LAYOUT_MODEL_TYPES, _LLAMA_TABLE),
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA2_TABLE),
    **dict.fromkeys(("olmo2", "olmo3"), _OLMO2_TABLE),
}


def get_lens_table(model_type: str | None) -> LensTable:
    """Return the table of a text model's `model_type`. An unknown family has only the names that all models share."""
    table = _TABLES_BY_MODEL_TYPE.get(model_type or "", _COMMON_TABLE)
    # These come last, because the first name of a module is the one that an export uses.
    return table | {name: paths for name, paths in _FALLBACK_TABLE.items() if name not in table}


def list_candidate_tables(model_type: str | None) -> list[LensTable]:
    """Return the table of `model_type`, or every table if it is None."""
    return [get_lens_table(model_type)] if model_type else list(_TABLES_BY_MODEL_TYPE.values())
