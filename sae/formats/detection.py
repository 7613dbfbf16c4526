"""Identify the format of a weights file, and call that format's reader.

To add a format, write its reader, select it in `read_weights_file`, and add its file names to the constants here.
"""

import re
from collections.abc import Callable
from pathlib import Path, PurePath

from safetensors import safe_open

from sae.formats import (
    circuit_tracer,
    dictionary_learning,
    gemma_scope,
    gemma_scope_2,
    llama_scope,
    native,
    openai,
    qwen_scope,
    saelens,
    sparsify,
    state_dicts,
)
from sae.formats.conversion import read_optional_json
from sae.formats.layer_files import count_layer_files, list_layer_globs
from sae.formats.releases import reject_unsupported_release
from sae.formats.validation import build_unsupported_error, format_names
from sae.models import SAE, SAESet
from sae.utils.tensor_io import SAFETENSORS_LENGTH_PREFIX_BYTES

WEIGHTS_FILE_NAMES = (
    saelens.WEIGHTS_FILE_NAME,
    native.FILE_NAME,  # sparsify uses the same name.
    dictionary_learning.WEIGHTS_FILE_NAME,
    gemma_scope.WEIGHTS_FILE_NAME,
    gemma_scope_2.WEIGHTS_FILE_NAME,
    llama_scope.WEIGHTS_RELATIVE_PATH,
)
"""The files that identify a directory as one SAE, in order of precedence."""
CONFIG_FILE_NAMES = (
    saelens.CONFIG_FILE_NAME,  # sparsify uses the same name.
    saelens.SCALER_FILE_NAME,
    dictionary_learning.CONFIG_FILE_NAME,  # Several formats use this name.
    llama_scope.CONFIG_FILE_NAME,
    circuit_tracer.CONFIG_FILE_NAME,
    *circuit_tracer.TRAINING_CONFIG_FILE_NAMES,
)
"""Every small file that a reader may open."""
READER_BY_LAYER_FILE_TEMPLATE: dict[str, Callable[[Path], SAE | SAESet]] = {
    circuit_tracer.WEIGHTS_FILE_TEMPLATE: circuit_tracer.read_set,
    circuit_tracer.ENCODER_FILE_TEMPLATE: circuit_tracer.read_cross_layer_transcoder,
    gemma_scope_2.LAYER_FILE_TEMPLATE: gemma_scope_2.read_cross_layer_transcoder,
}
"""The files that identify a directory as the transcoders of a whole model, and the reader of that directory."""
LAYER_FILE_GLOBS = tuple(
    pattern
    for template in (*READER_BY_LAYER_FILE_TEMPLATE, circuit_tracer.DECODER_FILE_TEMPLATE)
    for pattern in list_layer_globs(template)
)
"""Every weights file that those readers may open."""
TORCH_SUFFIXES = (".pt", ".pth")
UNSUPPORTED_SUFFIXES = (".bin", ".ckpt", ".h5", ".msgpack", ".pickle", ".pkl")


def read_weights_file(path: Path) -> SAE:
    """Read the SAE whose weights are in the file `path`."""
    if _has_safetensors_header(path):
        return _read_safetensors_file(path)
    suffix = path.suffix.lower()
    if suffix in TORCH_SUFFIXES:
        return _read_torch_file(path)
    if suffix == ".npz":
        return gemma_scope.read_sae(path)
    if suffix in UNSUPPORTED_SUFFIXES:
        raise build_unsupported_error(path, f"a {suffix} file")
    # Probably a corrupt file, for which safetensors gives the most specific error.
    return _read_safetensors_file(path)


def find_directory_reader(directory: Path) -> Callable[[Path], SAE | SAESet] | None:
    """Return the reader for `directory` if it holds the transcoders of a whole model, in one file per layer."""
    readers = READER_BY_LAYER_FILE_TEMPLATE.items()
    return next((reader for template, reader in readers if count_layer_files(directory, template) > 0), None)


def check_configs(directory: Path) -> None:
    """Raise UserError if a config in `directory` describes an unsupported architecture. No weights are needed."""
    config = read_optional_json(directory / saelens.CONFIG_FILE_NAME)
    if "architecture" in config or "d_sae" in config:
        saelens.check_config(config, directory)
    elif "k" in config:
        sparsify.check_config(config, directory)

    config = read_optional_json(directory / dictionary_learning.CONFIG_FILE_NAME)
    config |= read_optional_json(directory / llama_scope.CONFIG_FILE_NAME)
    if "trainer" in config:
        dictionary_learning.check_config(config, directory)
    elif "hf_hook_point_in" in config:
        gemma_scope_2.check_config(config, directory)
    elif "hook_point_in" in config:
        llama_scope.check_config(config, directory)

    yaml_path = directory / circuit_tracer.CONFIG_FILE_NAME
    config = circuit_tracer.read_yaml(yaml_path) if yaml_path.exists() else {}
    if "model_kind" in config:
        circuit_tracer.check_config(config, directory)


def is_per_layer_file(file_name: str) -> bool:
    """Return whether `file_name` is that of an SAE in a format that stores all layers in one directory."""
    patterns = (qwen_scope.WEIGHTS_FILE_PATTERN, circuit_tracer.WEIGHTS_FILE_PATTERN)
    return any(re.fullmatch(pattern, file_name) for pattern in patterns)


def is_sae_file(path: PurePath) -> bool:
    """Return whether the name of `path` identifies it as the weights of an SAE."""
    if is_per_layer_file(path.name) or state_dicts.find_release(path.name) is not None:
        return True
    return any(path.match(name) for name in WEIGHTS_FILE_NAMES)


def has_weights_suffix(path: PurePath) -> bool:
    """Return whether the suffix of `path` is that of a weights file, in a supported format or not."""
    return path.suffix.lower() in (".safetensors", ".npz", *TORCH_SUFFIXES, *UNSUPPORTED_SUFFIXES)


def get_sae_location(weights_path: PurePath) -> PurePath:
    """Return the shortest path that selects the SAE in `weights_path`: its directory, or else the file."""
    for name in WEIGHTS_FILE_NAMES:
        if weights_path.match(name):
            return weights_path.parents[name.count("/")]
    return weights_path


def _read_torch_file(path: Path) -> SAE:
    if re.fullmatch(qwen_scope.WEIGHTS_FILE_PATTERN, path.name):
        return qwen_scope.read_sae(path)
    if path.stem.startswith("ae"):
        return dictionary_learning.read_sae(path)
    release = state_dicts.find_release(path.name)
    if release is not None:
        return state_dicts.read_sae(path, release)
    return openai.read_sae(path)


def _read_safetensors_file(path: Path) -> SAE:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        tensor_names = file.keys()
    # The header comes before the name, because `save` accepts any name.
    if native.HEADER_KEY in metadata:
        return native.read_sae(path)
    if path.name == saelens.WEIGHTS_FILE_NAME:
        is_llama_scope = "log_jumprelu_threshold" in tensor_names
        return llama_scope.read_r1_sae(path) if is_llama_scope else saelens.read_sae(path.parent)
    if path.name == sparsify.WEIGHTS_FILE_NAME:
        return sparsify.read_sae(path.parent)
    if path.name == llama_scope.WEIGHTS_FILE_NAME and path.absolute().match(llama_scope.WEIGHTS_RELATIVE_PATH):
        return llama_scope.read_sae(path)
    if re.fullmatch(circuit_tracer.WEIGHTS_FILE_PATTERN, path.name):
        return circuit_tracer.read_sae(path)
    reject_unsupported_release(path.absolute().as_posix())
    if path.name == gemma_scope_2.WEIGHTS_FILE_NAME:
        return gemma_scope_2.read_sae(path)
    raise build_unsupported_error(path, f"a safetensors file with the tensors {format_names(tensor_names)}")


def _has_safetensors_header(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(SAFETENSORS_LENGTH_PREFIX_BYTES)
        return file.read(2) == b'{"'
