"""Reading and writing of config files."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sae.config.fields import Settings, check_setting_names
from sae.config.paths import is_path_or_path_list, resolve_paths
from sae.config.schemas import DATA_KEYS, CaptureConfig, TrainConfig, WorldConfig
from sae.errors import UserError, check_format_version, summarize_error, translate_read_errors

FORMAT_VERSION = 2
WORLD_FORMAT_VERSION = 1
VERSION_1_SETTINGS = {"optimizer": "adam"}
"""The defaults of a file that states `format = 1`. A file without `format` has the current defaults."""
RUN_KEYS = (*DATA_KEYS, "options", *TrainConfig.get_field_names(), *CaptureConfig.get_field_names())
JSON_OPTIONS_KEY = "json_options"
"""The table of the options that contain None. TOML has no null, so each value is a JSON string."""
WORLD_KEYS = tuple(WorldConfig.get_field_names())


def read_run_config(path: Path) -> dict[str, Any]:
    """Return the settings in a run's config file, with paths resolved against the file's directory."""
    settings, version = _read_toml(path)
    if JSON_OPTIONS_KEY in settings:
        with translate_read_errors(f"Cannot read {JSON_OPTIONS_KEY} in {path}", "Make each value a JSON string."):
            decoded_options = {name: json.loads(text) for name, text in settings.pop(JSON_OPTIONS_KEY).items()}
            settings["options"] = settings.get("options", {}) | decoded_options
    unknown_keys = settings.keys() - RUN_KEYS
    if unknown_keys and unknown_keys.issubset(WORLD_KEYS):
        raise UserError(f"{path} describes a synthetic dataset, not a run.", "Pass it after --data.")
    check_setting_names(settings, RUN_KEYS, f" in {path}")
    if version == 1:
        settings = VERSION_1_SETTINGS | settings
    return resolve_paths(settings, path.parent)


def read_world_config(path: Path) -> dict[str, Any]:
    """Return the settings in a synthetic dataset's config file."""
    settings, _ = _read_toml(path)
    unknown_keys = settings.keys() - WORLD_KEYS
    if unknown_keys and unknown_keys.issubset(RUN_KEYS):
        raise UserError(f"{path} holds a run's settings, not a synthetic dataset.", "Pass it before --data.")
    check_setting_names(settings, WORLD_KEYS, f" in {path}")
    return settings


def format_config(
    *configs: Settings,
    data: Any = None,
    target: Any = None,
    column: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> str:
    """Return the TOML text of a config file. Paths are absolute, so that it works from any directory.

    Args:
        configs: The dataclasses to write. Fields that are None are omitted.
        data: The training data. It and `target` are written only if neither is an in-memory object.
        target: A transcoder's target.
        column: The column of `data`, if that is a saved dataset.
        options: The options of a custom architecture.
    """
    import tomli_w

    is_world = any(isinstance(config, WorldConfig) for config in configs)
    settings: dict[str, Any] = {"format": WORLD_FORMAT_VERSION if is_world else FORMAT_VERSION}
    sources = _drop_none({"data": data, "target": target})
    if all(is_path_or_path_list(source) for source in sources.values()):
        settings.update(sources, column=column)
    for config in configs:
        settings.update(asdict(config))
    if options:
        settings.update(_encode_options(options))
    return tomli_w.dumps(_drop_none(resolve_paths(settings, Path())))


def _encode_options(options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the TOML tables that hold `options`, by table name."""
    tables: dict[str, dict[str, Any]] = {}
    # Use the values that the SAE's JSON header holds, in which every key is a string.
    for name, value in json.loads(json.dumps(dict(options))).items():
        if _contains_none(value):
            tables.setdefault(JSON_OPTIONS_KEY, {})[name] = json.dumps(value)
        else:
            tables.setdefault("options", {})[name] = value
    return tables


def _read_toml(path: Path) -> tuple[dict[str, Any], int]:
    """Return the settings in the file, and its format version."""
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(
            f"Cannot read the config {path}: {summarize_error(error)}.",
            "Pass a UTF-8 TOML file; activations go after --data.",
        ) from error
    version = settings.pop("format", FORMAT_VERSION)
    check_format_version(path, version, FORMAT_VERSION)
    return settings, version


def _drop_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _contains_none(value: Any) -> bool:
    if isinstance(value, dict):
        return any(_contains_none(item) for item in value.values())
    if isinstance(value, list):
        return any(_contains_none(item) for item in value)
    return value is None
