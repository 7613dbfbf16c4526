"""The settings that the user set explicitly, by argument or in a config file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sae.config.fields import StrPath, check_setting_names
from sae.config.recipes import BASELINE_KEYS
from sae.config.schemas import DATA_KEYS, CaptureConfig, TrainConfig
from sae.config.toml_io import RUN_KEYS, read_run_config

CAPTURE_KEYS = tuple(CaptureConfig.get_field_names())
DATASET_KEYS = ("dataset", "subset", "split")

CONFLICTING_KEYS: dict[tuple[str, ...], tuple[str, ...]] = {
    ("l0",): ("coefficient",),
    ("coefficient",): ("l0",),
    ("data",): ("target",),
    DATA_KEYS: (*CAPTURE_KEYS, "stream", "buffer_rows"),
    tuple(key for key in CAPTURE_KEYS if key != "column"): DATA_KEYS,
    ("text",): DATASET_KEYS,
    DATASET_KEYS: ("text",),
}
"""An override of any setting on the left discards the config file's settings on the right."""


@dataclass(frozen=True, kw_only=True)
class UserSettings:
    """The explicit settings of `sae.train` or `sae.sweep`, before defaults are applied and values are validated."""

    data: Any = None
    """Anything that `sae.train` accepts as data, or None if it is not set."""
    target: Any = None
    """A transcoder's target, or None if it is not set."""
    data_column: str | None = None
    """The `column` setting if `data` is set: the column of a saved dataset that holds the activations."""
    training: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `TrainConfig`. In a sweep, values may be lists. `init` may be an `SAE` or a `Run`."""
    capture: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `CaptureConfig`."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The options of a custom architecture."""
    requires_target: bool = False
    """Whether `data` overrides the data of a transcoder's config file, and so must come with a new target."""

    @property
    def has_explicit_samples(self) -> bool:
        """Whether the user set the number of training samples."""
        return "samples" in self.training

    def to_dict(self) -> dict[str, Any]:
        """Return the settings under the keys of a config file."""
        settings = {
            "data": self.data,
            "target": self.target,
            "column": self.data_column,
            **self.capture,
            **self.training,
        }
        if self.options:
            settings["options"] = self.options
        return {key: value for key, value in settings.items() if value is not None}


def load_user_settings(config_path: StrPath | None, overrides: Mapping[str, Any] | None = None) -> UserSettings:
    """Merge the config file `config_path`, if any, with `overrides`. An override of None is ignored."""
    overrides = overrides or {}
    check_setting_names(overrides, RUN_KEYS)
    overrides = {key: value for key, value in overrides.items() if value is not None}
    file_settings = {} if config_path is None else read_run_config(Path(config_path))

    settings = _discard_conflicts(file_settings, overrides) | overrides
    file_describes_transcoder = bool(file_settings.get("target") or file_settings.get("target_site"))
    data_column = None if settings.get("data") is None else settings.pop("column", None)
    return UserSettings(
        data=settings.get("data"),
        target=settings.get("target"),
        data_column=data_column,
        training={key: settings[key] for key in TrainConfig.get_field_names() if key in settings},
        capture={key: settings[key] for key in CAPTURE_KEYS if key in settings},
        options=settings.get("options", {}),
        requires_target="data" in overrides and file_describes_transcoder,
    )


def _discard_conflicts(file_settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `file_settings` without those that conflict with `overrides`."""
    discarded_keys: set[str] = set()
    for override_keys, file_keys in CONFLICTING_KEYS.items():
        if any(key in overrides for key in override_keys):
            discarded_keys.update(file_keys)
    if "baseline" in overrides and overrides["baseline"] != file_settings.get("baseline", False):
        # A run's config.toml has a value for each of these, which would leave the override without effect.
        discarded_keys.update(BASELINE_KEYS - {"coefficient"})
    if "data" in discarded_keys and "data" in file_settings:
        discarded_keys.add("column")  # It names a column of the discarded activations.
    if "text" in overrides and "dataset" in file_settings:
        discarded_keys.add("column")  # It names a column of the discarded dataset.
    return {key: value for key, value in file_settings.items() if key not in discarded_keys}
