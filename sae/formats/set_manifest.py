"""`set.json`, which lists the subdirectories that hold the members of an `SAESet`. See docs/formats.md."""

import json
from collections.abc import Sequence
from pathlib import Path

from sae.errors import check_format_version, translate_read_errors
from sae.models.sae_set import is_member_name
from sae.utils.filesystem import write_bytes_atomic
from sae.utils.json_io import read_json

FILE_NAME = "set.json"
FORMAT_VERSION = 1


def is_set_directory(path: Path) -> bool:
    return (path / FILE_NAME).is_file()


def write_member_names(directory: Path, member_names: Sequence[str]) -> None:
    stored = {"format": FORMAT_VERSION, "members": list(member_names)}
    write_bytes_atomic(directory / FILE_NAME, json.dumps(stored, indent=1).encode())


def read_member_names(directory: Path) -> list[str]:
    """Return the names of the members' subdirectories, in the order of their columns."""
    path = directory / FILE_NAME
    with translate_read_errors(f"Cannot read {path}", "Restore the file, or pass one member's directory."):
        stored = read_json(path)
        check_format_version(path, stored["format"], FORMAT_VERSION)
        member_names = stored["members"]
        if not isinstance(member_names, list) or not member_names or len(set(member_names)) < len(member_names):
            raise ValueError(f"members is {member_names!r}, but must be a non-empty list of distinct names")
        for name in member_names:
            if not is_member_name(name):
                raise ValueError(f"the member {name!r} is not the name of a subdirectory")
        return member_names
