"""`load`: resolve a path or hub id to a weights file, and read it."""

import pickle
from dataclasses import replace
from pathlib import Path

import torch

from sae.config.fields import StrPath
from sae.config.paths import is_hub_id
from sae.errors import UserError, translate_read_errors
from sae.formats import checkpoint, circuit_tracer, detection, hub, native, saelens, set_manifest
from sae.formats.releases import reject_unsupported_release
from sae.formats.validation import format_names
from sae.models import SAE, SAESet
from sae.origin import Origin
from sae.utils.device import resolve_device

MAX_SEARCH_DEPTH = 3
"""How many levels of subdirectories are searched for an SAE to suggest in an error message."""


def load(path: StrPath, device: str | torch.device | None = "cpu", *, centred: bool | None = None) -> SAE | SAESet:
    """Load an SAE of any supported framework, or the `SAESet` of a run with `per_site` or per-layer `transcoders`.

    Args:
        path: A run directory, a checkpoint, an SAE file or directory, or `owner/repository[/directory]` on the
            Hugging Face hub.
        device: The device to move the SAE to. None selects the default device.
        centred: Overrides whether the SAE was trained on TransformerLens' centred activations.

    Raises:
        UserError: `path` does not exist, is corrupt, or contains an unsupported architecture.
    """
    local_path = hub.download_sae(str(path)) if is_hub_id(path) else Path(path).expanduser()
    if not local_path.exists():
        raise UserError(
            f"{local_path} does not exist.", "Pass the directory of a finished run, an SAE file, or a hub id."
        )
    with translate_read_errors(f"Cannot load {local_path} as an SAE", "Pass complete, unmodified files."):
        try:
            model = _read_set(local_path) if set_manifest.is_set_directory(local_path) else _read_path(local_path)
        except pickle.UnpicklingError as error:
            raise UserError(
                f"{local_path} contains objects other than tensors, and code is never unpickled.",
                "Save the model's state_dict instead.",
            ) from error
    if centred is not None:
        for member in model.values() if isinstance(model, SAESet) else [model]:
            member.origin_record = _override_centring(member, centred)
    return model.to(resolve_device(device))


def load_single_sae(path: StrPath, device: str | torch.device | None = "cpu") -> SAE:
    """Like `load`, but raise UserError for a set."""
    model = load(path, device)
    if isinstance(model, SAESet):
        raise UserError(
            f"{path} holds a set of {len(model)} SAEs, but this operation takes one.",
            f"Pass one member, such as {_get_first_member_path(Path(path), model)}.",
        )
    return model


def resolve_sae(model: SAE | SAESet | StrPath) -> SAE:
    """Return `model` if it is an SAE, and otherwise load it onto the default device. Raise UserError for a set."""
    if isinstance(model, SAESet):
        raise UserError(
            f"The model is a set of {len(model)} SAEs, but this operation takes one.",
            f"Pass one member, such as sae_set[{next(iter(model))!r}].",
        )
    return model if isinstance(model, SAE) else load_single_sae(model, device=None)


def resolve_sae_or_set(model: SAE | SAESet | StrPath) -> SAE | SAESet:
    """Return `model` if it is an SAE or a set, and otherwise load it onto the default device."""
    return model if isinstance(model, SAE | SAESet) else load(model, device=None)


def _get_first_member_path(path: Path, model: SAESet) -> Path:
    is_native = set_manifest.is_set_directory(path.expanduser())
    return path / (next(iter(model)) if is_native else circuit_tracer.WEIGHTS_FILE_TEMPLATE.format(0))


def _read_set(directory: Path) -> SAESet:
    members = {}
    for name in set_manifest.read_member_names(directory):
        member_path = directory / name
        if not any((member_path / file_name).exists() for file_name in detection.WEIGHTS_FILE_NAMES):
            raise UserError(
                f"The set {directory} is incomplete: {member_path} has no weights file.",
                "Continue an unfinished run with --resume. If that member diverged, load the others individually.",
            )
        members[name] = detection.read_weights_file(_find_weights_file(member_path))
    return SAESet(members)


def _read_path(path: Path) -> SAE | SAESet:
    if path.name == saelens.CONFIG_FILE_NAME:  # sparsify uses the same name.
        path = path.parent
    if not path.is_dir():
        return detection.read_weights_file(path)
    if (path / checkpoint.STATE_FILE_NAME).exists():
        return checkpoint.read_sae(path)
    _reject_unfinished_run(path)
    read_directory = detection.find_directory_reader(path)
    if read_directory is not None and not (path / native.FILE_NAME).exists():
        reject_unsupported_release(path.absolute().as_posix())
        return read_directory(path)
    return detection.read_weights_file(_find_weights_file(path))


def _reject_unfinished_run(directory: Path) -> None:
    """Raise UserError if `directory` has a loadable checkpoint but no final SAE."""
    if (directory / native.FILE_NAME).exists():
        return
    checkpoints = checkpoint.list_checkpoints(directory)
    if checkpoints and (checkpoints[-1] / checkpoint.STATE_FILE_NAME).exists():
        raise UserError(
            f"The run {directory} has not finished.",
            f"Continue it with --resume, or pass its latest checkpoint, {checkpoints[-1]}.",
        )


def _find_weights_file(directory: Path) -> Path:
    """Return the file in `directory` that has a known name, or else its only `.pt` file."""
    for name in detection.WEIGHTS_FILE_NAMES:
        if (directory / name).exists():
            return directory / name
    reject_unsupported_release(directory.absolute().as_posix())
    files = [path for path in directory.iterdir() if path.is_file()]
    torch_files = [path for path in files if path.suffix.lower() in detection.TORCH_SUFFIXES]
    if len(torch_files) == 1:
        return torch_files[0]

    detection.check_configs(directory)
    sae_files = [path for path in files if detection.is_per_layer_file(path.name)]
    candidates = torch_files or sae_files or _find_nested_sae_directories(directory)
    weights_names = [path.name for path in files if detection.has_weights_suffix(path)]
    if weights_names and not candidates:
        raise UserError(
            f"{directory} has no {native.FILE_NAME}, and its files {format_names(weights_names)} "
            "are not the layout of any supported format.",
            "Pass the directory of a finished run, or the path of one SAE file.",
        )
    remedy = "Pass the directory of a finished run."
    if candidates:
        remedy = f"Pass one of the SAEs inside it, such as {min(candidates)}."
    raise UserError(
        f"{directory / native.FILE_NAME} does not exist, and the directory is not another framework's SAE.", remedy
    )


def _find_nested_sae_directories(directory: Path) -> list[Path]:
    depths = range(1, MAX_SEARCH_DEPTH + 1)
    patterns = ["*/" * depth + name for name in detection.WEIGHTS_FILE_NAMES for depth in depths]
    return [Path(detection.get_sae_location(path)) for pattern in patterns for path in directory.glob(pattern)]


def _override_centring(model: SAE, centred: bool) -> Origin:
    """Return the model's origin with `centred` set on each site to which TransformerLens' centring applies."""
    origin = model.origin_record.map_sites(lambda site: replace(site, centred=centred))
    if not model.layout.is_transcoder:
        return origin
    # Centring changes the residual stream and the outputs added to it, but not the input of a sublayer.
    inputs = tuple(site if "resid" in str(site.site) else replace(site, centred=False) for site in origin.inputs)
    return Origin(inputs, origin.targets)
