"""What differs between the runs of a comparison report: their settings and their data."""

from collections.abc import Sequence
from typing import Any

from sae.config.schemas import DATA_KEYS, TrainConfig
from sae.config.user_settings import CAPTURE_KEYS
from sae.runs.resume_signature import CHANGEABLE_SETTINGS, read_resume_record
from sae.runs.run_directory import RunDirectory
from sae.utils.json_io import JsonDict

LEADING_SETTINGS = ("init",)
"""Settings that determine the defaults of others, but follow them in `TrainConfig`."""
SEED_SETTINGS = ("seed", "data_seed")
MIN_LOG_SCALE_RATIO = 8
"""A numeric setting gets a logarithmic axis if its largest value is at least this many times its smallest."""
DESCRIBED_DATA_KEYS = (*DATA_KEYS, "model", "site", "target_site", "text", "dataset", "subset")


def describe_differences(directories: Sequence[RunDirectory], configs: Sequence[JsonDict]) -> JsonDict:
    """Return the input of comparison.js, for the runs in `directories` and their stored `configs`.

    Returns:
        axes: For each varied setting, its `name`, `scale` ("linear", "log" or "category") and one value per run. The
            first is the default x axis. If the data differs, the last axis is "data", whose values count from 1.
        dependent_settings: The settings that differ only together with those of `axes`.
        datasets: The description of each value of the "data" axis.
    """
    varied_settings, dependent_settings = find_varied_settings(configs)
    axes = [_build_axis(name, values) for name, values in varied_settings.items()]
    axes.sort(key=lambda axis: (axis["name"] in SEED_SETTINGS, axis["scale"] == "category", -len(set(axis["values"]))))

    identities = [_get_data_identity(directory, config) for directory, config in zip(directories, configs, strict=True)]
    distinct_identities = list(dict.fromkeys(identities))
    datasets = []
    if len(distinct_identities) > 1:
        data_numbers = [distinct_identities.index(identity) + 1 for identity in identities]
        axes.append({"name": "data", "scale": "category", "values": data_numbers})
        for identity in distinct_identities:
            run_index = identities.index(identity)
            datasets.append(_describe_data(directories[run_index], configs[run_index]))
    return {"axes": axes, "dependent_settings": dependent_settings, "datasets": datasets}


def find_varied_settings(configs: Sequence[JsonDict]) -> tuple[dict[str, list[Any]], list[str]]:
    """Return each run's value of the settings that tell the runs apart, and the names of the others that differ.

    A stored config has every default resolved, so a sweep of `latents` also has several values of `dead_after`. A
    setting therefore counts as varied only if it separates runs that agree on all varied settings before it.
    """
    names = dict.fromkeys([*LEADING_SETTINGS, *TrainConfig.get_field_names(), "options"])
    varied_settings = {}
    dependent_settings = []
    group_keys: list[tuple[str, ...]] = [()] * len(configs)
    for name in names:
        values = [config.get(name) for config in configs]
        if name in CHANGEABLE_SETTINGS or all(value == values[0] for value in values):
            continue
        refined_keys = [(*key, repr(value)) for key, value in zip(group_keys, values, strict=True)]
        if len(set(refined_keys)) > len(set(group_keys)):
            varied_settings[name] = values
            group_keys = refined_keys
        else:
            dependent_settings.append(name)
    return varied_settings, dependent_settings


def _build_axis(name: str, values: list[Any]) -> JsonDict:
    is_numeric = all(type(value) in (int, float) for value in values)
    if name in SEED_SETTINGS or not is_numeric:
        # A seed is a string on the page too, because a JavaScript number cannot hold 63 bits.
        return {"name": name, "scale": "category", "values": [_format_value(value) for value in values]}
    is_logarithmic = min(values) > 0 and (name == "lr" or max(values) >= MIN_LOG_SCALE_RATIO * min(values))
    return {"name": name, "scale": "log" if is_logarithmic else "linear", "values": values}


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(str(item) for item in value)
    return "not set" if value is None else str(value)


def _get_data_identity(directory: RunDirectory, config: JsonDict) -> str:
    """Return a string that is equal for runs on the same data, even if that was moved or was only in memory."""
    fingerprint = _read_data_fingerprint(directory)
    if fingerprint is None or config.get("stream"):
        return repr([config.get(key) for key in (*DATA_KEYS, *CAPTURE_KEYS)])
    return fingerprint


def _read_data_fingerprint(directory: RunDirectory) -> str | None:
    """Return the data's entry in the resume record, which the runs of a sweep or a set keep in their parent."""
    parent = RunDirectory(directory.path.resolve().parent)
    record = read_resume_record(directory.record_path) or read_resume_record(parent.record_path)
    if record is None:
        return None
    fingerprint = record.signature["the data"]
    return f"{fingerprint}, site {directory.path.resolve().name}" if parent.is_set else fingerprint


def _describe_data(directory: RunDirectory, config: JsonDict) -> str:
    parts = [f"{key} {_format_value(config[key])}" for key in DESCRIBED_DATA_KEYS if key in config]
    parts.append(_read_data_fingerprint(directory) or "no stored checksum")
    return "; ".join(parts)
