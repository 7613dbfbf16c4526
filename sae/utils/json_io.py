"""JSON parsing and serialization."""

import json
from pathlib import Path
from typing import Any

JsonDict = dict[str, Any]
"""A dictionary that can be serialized as a JSON object."""


def read_json(path: Path) -> JsonDict:
    """Parse the JSON object in the UTF-8 file `path`, which may start with a byte order mark."""
    return dict(json.loads(path.read_text(encoding="utf-8-sig")))


def to_strict_json(value: Any, **options: Any) -> str:
    """Serialize `value` as standard JSON, with null for NaN and infinity. `options` are passed to `json.dumps`."""
    finite_value = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite_value, **options)


def strip_absolute_paths(value: Any) -> Any:
    """Return a copy of the JSON `value` with each absolute path reduced to its last component, for publication."""
    if isinstance(value, dict):
        return {key: strip_absolute_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strip_absolute_paths(item) for item in value]
    if isinstance(value, str) and Path(value).is_absolute():
        return Path(value).name
    return value
