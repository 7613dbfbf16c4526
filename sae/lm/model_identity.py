"""Whether two origins have the same language model, whatever its alias or directory."""

import re
from pathlib import Path
from typing import Any

import torch

from sae.lm.loading import POOLER_PREFIX
from sae.origin import SiteOrigin
from sae.utils.tensor_io import compute_json_checksum, compute_tensor_checksum

CHECKSUM_ELEMENTS = 256
"""The number of leading elements of each parameter that the checksum covers."""
DEFAULT_REVISION = "main"
COMMIT_PATTERN = re.compile(r"[0-9a-f]{7,40}")


def compute_weights_checksum(base_model: Any) -> str | None:
    """Identify the weights of a model without its head. Return None if a device map has offloaded some of them.

    The result is the same in float32 and bfloat16, and does not depend on the names or the order of the parameters.
    Expert weights are omitted, because their layout differs between versions of transformers.
    """
    if any(parameter.is_meta for parameter in base_model.parameters()):
        return None
    checksums = [
        compute_tensor_checksum(parameter.detach().flatten()[:CHECKSUM_ELEMENTS].to("cpu", torch.bfloat16).float())
        for name, parameter in base_model.named_parameters()
        if not name.startswith(POOLER_PREFIX) and "experts" not in name
    ]
    return compute_json_checksum(sorted(checksums))


def is_same_model(first: SiteOrigin, second: SiteOrigin) -> bool | None:
    """Return whether two origins have the same model, or None if their records do not determine that."""
    if first.weights_checksum and second.weights_checksum:
        if first.weights_checksum == second.weights_checksum:
            return True
        # Rounding to float16 first changes some bfloat16 values.
        if (first.dtype == "float16") == (second.dtype == "float16"):
            return False
    if first.model_type and second.model_type and first.model_type != second.model_type:
        return False
    if not first.model or not second.model:
        return None

    first_path = Path(first.model)
    second_path = Path(second.model)
    has_same_name = _normalize_name(first.model) == _normalize_name(second.model)
    if not first_path.is_absolute() and not second_path.is_absolute():
        return has_same_name and _is_same_revision(first.revision, second.revision)
    if first_path.is_absolute() and second_path.is_absolute() and first_path.exists() and second_path.exists():
        return first_path.samefile(second_path)
    # A directory may have been moved, or may be a copy of a hub model under any name.
    return True if has_same_name else None


def format_model(origin: SiteOrigin) -> str:
    """Return the model's name for a message, with the fields that distinguish models of one name."""
    details = {"revision": origin.revision, "type": origin.model_type, "weights": origin.weights_checksum}
    known_details = ", ".join(f"{name} {value}" for name, value in details.items() if value)
    name = origin.model or "an unnamed model"
    return f"{name} ({known_details})" if known_details else name


def _normalize_name(model_name: str) -> str:
    """Remove what differs between the aliases and mirrors of a hub model, such as gpt2 and openai-community/gpt2."""
    repository_name = Path(model_name).name.casefold().removeprefix("meta-")
    return "gpt2" if repository_name == "gpt2-small" else repository_name


def _is_same_revision(first_revision: str | None, second_revision: str | None) -> bool | None:
    shorter, longer = sorted((first_revision or DEFAULT_REVISION, second_revision or DEFAULT_REVISION), key=len)
    commit_count = sum(COMMIT_PATTERN.fullmatch(revision) is not None for revision in (shorter, longer))
    if commit_count == 1:  # The commit may be the head of the branch.
        return None
    return longer.startswith(shorter) if commit_count else shorter == longer
