"""A sample text, and a reference implementation of activation capture."""

import safetensors.torch
import torch
import transformers
from torch.testing import assert_close

SAMPLE_TEXT = "Superposition packs more features than dimensions.\n\nDéjà vu, twice over.\n"

PREFIX_AND_SUFFIX_IDS = {"gpt2": ([0], []), "llama": ([0], []), "neox": ([], []), "bert": ([0], [1]), "t5": ([], [1])}
"""The special tokens around each sequence, for the models in `tiny_lm_directory`."""


def write_text_file(directory, text=SAMPLE_TEXT):
    path = directory / "text.txt"
    path.write_text(text, encoding="utf-8")
    return path


def read_cache_column(cache_directory, name):
    shard_paths = sorted(cache_directory.glob("shard-*"))
    return torch.cat([safetensors.torch.load_file(path)[name] for path in shard_paths])


@torch.no_grad()
def compute_reference_activations(model_directory, module_path, side, context_length):
    """Return the activations and token ids of SAMPLE_TEXT, from complete forward passes on unpadded sequences."""
    model = transformers.AutoModel.from_pretrained(model_directory).eval()
    if model.config.is_encoder_decoder:
        model = model.encoder
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    text_ids = torch.tensor(tokenizer.encode(SAMPLE_TEXT, add_special_tokens=False))
    prefix_ids, suffix_ids = PREFIX_AND_SUFFIX_IDS[model_directory.name]

    values = []

    def store_value(_module, args, output):
        value = args if side == "input" else output
        values.append(value[0] if isinstance(value, tuple) else value)

    model.get_submodule(module_path).register_forward_hook(store_value)
    activations = []
    token_ids = []
    for chunk in text_ids.split(context_length - len(prefix_ids) - len(suffix_ids)):
        sequence = prefix_ids + chunk.tolist() + suffix_ids
        model(input_ids=torch.tensor([sequence]))
        kept_positions = slice(1, len(sequence) - len(suffix_ids))
        activations.append(values[-1][0, kept_positions])
        token_ids += sequence[kept_positions]
    return torch.cat(activations), token_ids


def assert_close_in_bfloat16(actual, expected):
    assert_close(actual, expected, rtol=2**-7, atol=1e-5)
