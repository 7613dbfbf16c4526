"""Settings whose values are local paths or Hugging Face Hub ids."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sae.config.schemas import DATA_KEYS

PATH_KEYS = (*DATA_KEYS, "text", "init", "model", "dataset")
HUB_ID_PATTERN = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+(/[\w.=:+,@-]+)*/?")
COMMON_DIRECTORY_NAMES = frozenset(
    {"runs", "run", "out", "output", "outputs", "checkpoints", "results", "models", "saes", "data", "tmp"}
)


def is_hub_id(name: object, base_directory: Path = Path()) -> bool:
    """Return whether `name` is a Hub id of the form `owner/repository[/subdirectory]`.

    A mistyped local path must not be sent to the Hub, so `owner` may be neither a common directory name nor an entry
    of `base_directory`.
    """
    match = HUB_ID_PATTERN.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        return False
    owner = match["owner"]
    return owner.lower() not in COMMON_DIRECTORY_NAMES and not (base_directory / owner).exists()


def is_path_or_path_list(value: object) -> bool:
    """Return whether `value` is a path, or a non-empty list or tuple of paths."""
    items = value if isinstance(value, list | tuple) else [value]
    return bool(items) and all(isinstance(item, str | os.PathLike) for item in items)


def resolve_paths(settings: Mapping[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return `settings` with local paths made absolute, relative to `base_directory`. Hub ids are unchanged."""
    return {
        key: _resolve_path(key, value, base_directory) if key in PATH_KEYS else value for key, value in settings.items()
    }


def _resolve_path(key: str, value: Any, base_directory: Path) -> Any:
    if isinstance(value, list | tuple):
        return [_resolve_path(key, item, base_directory) for item in value]
    if not isinstance(value, str | os.PathLike):
        return value
    path = base_directory / Path(value).expanduser()
    if key == "init" and is_hub_id(value, base_directory):
        return value
    if key in ("model", "dataset") and not path.exists():
        return value
    return str(path.resolve())
