"""The Python code in a model card, which loads the export in its target framework."""

import json

from sae.formats.circuit_tracer import writer as circuit_tracer_writer
from sae.formats.saelens.hook_names import resolve_hook_names
from sae.formats.sparsify.writer import find_hookpoint
from sae.models import SAE

NATIVE_LOADING = """\
import sae

model = sae.load({repository})
"""
SAELENS_LOADING = """\
from huggingface_hub import snapshot_download
from sae_lens import SAE

sae = SAE.load_from_disk(snapshot_download({repository}))  # or a local directory
"""
SAELENS_SPLICING = """
from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge

metadata = sae.cfg.metadata
model = SAETransformerBridge.boot_transformers(metadata.model_name, **metadata.model_from_pretrained_kwargs)
sae.to(model.cfg.device)
tokens = model.to_tokens("Some text", prepend_bos=metadata.prepend_bos)
logits = model.run_with_saes(tokens, saes=[sae])
"""
SAELENS_MODULE_HOOKS = """
from sae_lens.load_model import load_model

# hook_name is a module path. TransformerLens has no such hook, so run_with_saes would skip this SAE.
metadata = sae.cfg.metadata
model = load_model(metadata.model_class_name, metadata.model_name, "cpu", metadata.model_from_pretrained_kwargs)
_, cache = model.run_with_cache(model.tokenizer("Some text", return_tensors="pt").input_ids)
latents = sae.encode(cache[metadata.hook_name].to(sae.dtype))
"""
SPARSIFY_LOADING = """\
from sparsify import SparseCoder

sae = SparseCoder.load_from_hub({repository})  # or load_from_disk(directory)
"""
SPARSIFY_HOOKPOINT = "hookpoint = {hookpoint}  # a module of model.base_model\n"
CIRCUIT_TRACER_LOADING = """\
from circuit_tracer import ReplacementModel, attribute

model = ReplacementModel.from_pretrained({model_name}, {repository})  # or a directory's absolute path
graph = attribute("Some text", model)
"""


def build_usage_example(model: SAE, format_name: str, quoted_repository: str) -> str:
    """Return the code that loads the export and, if the origin names them, reaches its model and site."""
    if format_name == "saelens":
        return SAELENS_LOADING.format(repository=quoted_repository) + _build_saelens_model_example(model)
    if format_name == "sparsify":
        hookpoint = find_hookpoint(model.origin_record)
        hookpoint_line = SPARSIFY_HOOKPOINT.format(hookpoint=json.dumps(hookpoint)) if hookpoint else ""
        return SPARSIFY_LOADING.format(repository=quoted_repository) + hookpoint_line
    if format_name == circuit_tracer_writer.FORMAT_NAME:
        model_name = json.dumps(circuit_tracer_writer.get_model_name(model.origin_record) or "MODEL")
        return CIRCUIT_TRACER_LOADING.format(model_name=model_name, repository=quoted_repository)
    return NATIVE_LOADING.format(repository=quoted_repository)


def _build_saelens_model_example(model: SAE) -> str:
    site = model.origin_record.inputs[0]
    if site.model is None or site.site is None or site.tokens is False:
        return ""
    is_module_path = resolve_hook_names(model.origin_record).model_class_name is not None
    return SAELENS_MODULE_HOOKS if is_module_path else SAELENS_SPLICING
