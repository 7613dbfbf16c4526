"""Loading of Hugging Face models and tokenizers. `transformers` is imported lazily, because the import is slow.

Every `name` is a hub id or a model directory, and every `revision` is a branch, tag or commit of a hub id.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from sae.errors import UserError, summarize_error
from sae.utils.device import is_out_of_memory

POOLER_PREFIX = "pooler."
"""Many checkpoints omit the pooler, which is then initialized randomly. It runs after every per-token site."""


def load_meta_model(name: str, revision: str | None = None) -> Any:
    """Return the text encoder on the meta device, to validate settings before a download."""
    import transformers

    config = load_config(name, revision)
    with translate_load_errors(name), torch.device("meta"):
        model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    if model.main_input_name != "input_ids":
        raise UserError(f"{name} is not a text model.", "Pass a text model, or save its activations as an array.")
    return _get_text_encoder(model)


def load_meta_causal_lm(name: str, revision: str | None = None) -> Any:
    """Return the causal language model, with its head, on the meta device."""
    config = load_config(name, revision)
    model_class = _get_causal_lm_class(config)
    if model_class is None:
        raise UserError(
            f"{name} is a {config.model_type}, not a causal language model.", "Pass a decoder such as GPT-2."
        )
    with translate_load_errors(name), torch.device("meta"):
        return model_class.from_config(config, trust_remote_code=False)


def load_config(name: str, revision: str | None = None) -> Any:
    """Return the model's config."""
    import transformers

    if revision is not None and Path(name).is_dir():
        raise UserError(f"{name} is a directory, so it has no revision {revision!r}.", "Omit --revision.")
    with translate_load_errors(name):
        return transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    """Return the model's tokenizer, or raise UserError if it has none."""
    import transformers

    remedy = "Save a tokenizer with the model, or pass a table of token ids."
    with translate_load_errors(name, "tokenizer of", remedy):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    # Without tokenizer files, transformers may return a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer.", remedy)
    return tokenizer


def is_causal_lm(name: str, revision: str | None = None) -> bool:
    """Return whether the checkpoint was saved with a next-token prediction head."""
    config = load_config(name, revision)
    suffixes = ("CausalLM", "LMHeadModel", "ForConditionalGeneration")
    has_head = any(architecture.endswith(suffixes) for architecture in config.architectures or ())
    return has_head and _get_causal_lm_class(config) is not None


def load_model(
    name: str,
    device: torch.device,
    *,
    causal: bool = False,
    revision: str | None = None,
    dtype: str | None = None,
    device_map: str | None = None,
    **options: Any,
) -> Any:
    """Load a model in evaluation mode, with its key-value cache disabled.

    Args:
        name: A hub id or a model directory.
        device: Receives the model, unless `device_map` is set.
        causal: Include the next-token prediction head. Otherwise only the text encoder is returned.
        revision: A branch, tag or commit.
        dtype: A dtype name, or "auto" for the checkpoint's. The default is float32 on a CPU, and otherwise "auto".
        device_map: How `from_pretrained` distributes the model over devices.
        options: Passed to `from_pretrained`.
    """
    import transformers

    config = load_config(name, revision)
    model_class = transformers.AutoModel
    if causal:
        model_class = _get_causal_lm_class(config) or transformers.AutoModelForCausalLM
    if dtype is None:
        # Most CPUs are slow at 16-bit matrix multiplication.
        dtype = "float32" if device.type == "cpu" else "auto"
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        # SDPA has no soft-cap, yet some versions of transformers select it for Gemma 2.
        options = {"attn_implementation": "eager"} | options
    with translate_load_errors(name):
        full_model, loading_info = model_class.from_pretrained(
            name,
            revision=revision,
            dtype=dtype,
            device_map=device_map,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )

    # transformers initializes missing weights randomly, and the resulting activations would look valid.
    unused_prefix = "decoder." if full_model.config.is_encoder_decoder else POOLER_PREFIX
    missing_keys = sorted(key for key in loading_info["missing_keys"] if not key.startswith(unused_prefix))
    if missing_keys:
        raise UserError(
            f"{name} is missing {len(missing_keys)} of its weights, such as {missing_keys[0]}.",
            "Save the complete model.",
        )

    model = _get_text_encoder(full_model).eval()
    _fuse_gelu_activations(model)
    model.config.use_cache = False
    model.config.get_text_config().use_cache = False
    with translate_load_errors(name):
        return model if device_map else model.to(device)


@contextmanager
def translate_load_errors(
    name: str, component: str = "model", remedy: str = "Pass a Hugging Face model id or a model directory."
) -> Iterator[None]:
    """Convert a failure to load the `component` of `name` to UserError. `remedy` applies if the cause is unknown."""
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    try:
        yield
    except (OSError, ValueError, RuntimeError, ImportError, MemoryError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise UserError(
                f"The model {name} does not fit in memory.",
                "Free memory, or pass --model-dtype bfloat16, --device-map auto or a smaller model.",
            ) from error
        # transformers wraps the errors of the Hub in OSError.
        cause = error.__cause__ or error
        if isinstance(cause, GatedRepoError):
            raise UserError(
                f"{name} is a gated repository.",
                f"Accept its terms at https://huggingface.co/{name}, then log in with `hf auth login` or set HF_TOKEN.",
            ) from error
        if isinstance(cause, RevisionNotFoundError):
            remedy = "Set --revision to a branch, tag or commit of that repository."
        raise UserError(f"Cannot load the {component} {name}: {summarize_error(error)}.", remedy) from error


def _get_causal_lm_class(config: Any) -> Any:
    """Return the Auto class that loads a decoder with its head, or None if there is none.

    A multimodal model is loaded whole, so that its base model has the module paths that `AutoModel` gives.
    """
    import transformers

    if config.is_encoder_decoder:
        return None
    is_multimodal = config.get_text_config() is not config
    if is_multimodal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None


def _get_text_encoder(model: Any) -> Any:
    """Return the encoder of an encoder-decoder model, and any other model unchanged."""
    return model.get_encoder() if model.config.is_encoder_decoder else model


def _fuse_gelu_activations(model: nn.Module) -> None:
    """Replace composite tanh GELUs with torch's kernel: the same formula in one pass over memory instead of eight."""
    from transformers.activations import AccurateGELUActivation, FastGELUActivation, NewGELUActivation

    for path, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation | FastGELUActivation | AccurateGELUActivation):
            model.set_submodule(path, nn.GELU(approximate="tanh"))
